"""Several ranks over gloo, which runs the same code as NCCL."""

import signal

import psutil
import pytest

from tests.support import oracle
from tests.support.server import alive
from tests.support.streams import GATE, Stream, assert_answers, held_stream, release

LOGPROB_TOLERANCE = 0.002
MISBEHAVE = """
@around("torch.distributed:all_reduce")
def collective(all_reduce, *arguments, **options):
    if rank() == 2 and triggered("hang"):
        hang_holding_the_gil()
    if not triggered(f"skip {rank()}"):
        return all_reduce(*arguments, **options)
"""


def listening_addresses(server):
    addresses = set()
    for process in server.processes():
        addresses |= {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in addresses}


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_rank_count_gives_the_tokens_of_one(launch, tiny, real_model, ranks):
    """One rank matches transformers too, so these agree with it up to near-ties."""
    settings = {"shards.tensor_parallel": ranks, **oracle.UNROUNDED}
    prompts = [*oracle.random_prompts([300, 1]), [0, 1030, 515, 516, 1029]]
    oracle.assert_served(launch(settings), tiny, prompts, 20, LOGPROB_TOLERANCE)
    prompts = oracle.text_prompts(real_model, [40, 7])
    oracle.assert_served(launch(settings, model=real_model), real_model, prompts, 8, LOGPROB_TOLERANCE)


def test_whichever_rank_fails_is_blamed_once_and_streams_resume(launch):
    settings = {"shards.tensor_parallel": 3, "supervisor.stall_timeout": 2, "supervisor.max_restarts": 9}
    server = launch(settings, fault=GATE + MISBEHAVE)
    expected = Stream(server, "a", max_tokens=12).result()
    assert listening_addresses(server) <= {"127.0.0.1", "::1"}
    faults = [
        (signal.SIGKILL, 0, "killed"),
        (signal.SIGKILL, 2, "killed"),
        (signal.SIGSTOP, 1, "stalled"),
        ("hang", 2, "stalled"),
        ("skip 1", 1, "desynchronized"),
        ("skip 0", 0, "desynchronized"),
    ]
    for count, (fault, rank, cause) in enumerate(faults, 1):
        pids = [shard["pid"] for shard in server.status()["replicas"][0]["shards"]]
        stream = held_stream(server, "a", max_tokens=12)
        if isinstance(fault, str):
            server.trigger(fault)
        else:
            server.kill_shard(fault, rank=rank)
        release(server)
        assert stream.result().tokens == expected.tokens
        server.wait_restarts(count)
        (incident,) = server.incidents()[count - 1 :]
        assert (incident["rank"], incident["cause"]) == (rank, cause)
        assert not any(map(alive, pids)), "the group restarts as one"
        if cause == "stalled":
            assert all(f"replica 0 rank {each}:\n" in incident["stack"] for each in range(3))


def test_a_peers_error_is_secondary_even_when_it_comes_first(launch):
    fault = """
    @around("shard.parallel.distributed:DistributedGroup.all_reduce")
    def die_slowly(all_reduce, *arguments):
        if rank() == 1 and triggered():
            import psutil, socket
            for connection in psutil.Process().net_connections("tcp"):
                if connection.raddr:
                    socket.fromfd(connection.fd, connection.family, connection.type).shutdown(socket.SHUT_RDWR)
            while not (folder / "reported").exists():
                time.sleep(0.005)
            time.sleep(0.1)  # for the supervisor to see the peer's error alone
            crash(signal.SIGSEGV)
        return all_reduce(*arguments)

    @around("shard_proto.child:SupervisorLink.report_failure")
    def tell_the_peer(report, *arguments):
        report(*arguments)
        once("reported")
    """
    server = launch({"shards.tensor_parallel": 2}, fault=fault)
    server.trigger()
    assert_answers(server)
    assert server.incidents("rank", "cause") == [(1, "segfault")]


def test_rank_1_dies_then_stops_during_its_load_and_then_is_merely_slow(launch):
    fault = """
    has_misbehaved = False

    @around("shard.models.mapped_files:WeightFiles.read_in")
    def load(read, *arguments):
        global has_misbehaved
        if rank() == 1 and progress().fraction > 0.5 and not has_misbehaved:
            has_misbehaved = True
            if once("kill"):
                crash(signal.SIGKILL)
            if once("stop"):
                crash(signal.SIGSTOP)
                time.sleep(600)
            for _ in range(30):
                time.sleep(0.1)
                progress().advance()
        read(*arguments)
    """
    server = launch({"shards.tensor_parallel": 2, "supervisor.startup_stall_timeout": 2}, fault=fault)
    assert server.incidents("rank", "cause", "phase") == [(1, "killed", "loading"), (1, "stalled", "loading")]
    assert "rank 0: phase loading, step 0, waiting in collective 2" in server.incidents()[1]["evidence"][0]
