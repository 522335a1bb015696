"""Several ranks over gloo, which runs the same code as NCCL."""

import signal

import psutil
import pytest

from tests.support import oracle
from tests.support.server import alive
from tests.support.streams import GATE, Stream, held_stream, release

MISBEHAVE = """
@around("torch.distributed:all_reduce")
def collective(all_reduce, *arguments, **options):
    if rank() == 2 and triggered("hang"):
        hang_holding_the_gil()
    if not triggered(f"skip {rank()}"):
        return all_reduce(*arguments, **options)
"""


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_any_rank_count_gives_the_tokens_of_one(launch, tiny, smol, ranks):
    """One rank matches transformers too, so these agree with it up to near-ties."""
    prompts = [*oracle.random_prompts([300, 1]), [0, 1030, 515, 516, 1029]]
    oracle.assert_served(launch({"shards.tensor_parallel": ranks}), tiny, prompts, 20, 0.002)
    oracle.assert_served(
        launch({"shards.tensor_parallel": ranks}, model=smol), smol, oracle.text_prompts(smol, [40, 7]), 8, 0.002
    )


def test_whichever_rank_fails_is_blamed_once_and_streams_resume(launch):
    settings = {"shards.tensor_parallel": 3, "supervisor.stall_timeout": 2, "supervisor.max_restarts": 9}
    server = launch(settings, fault=GATE + MISBEHAVE)
    expected = Stream(server, "a").result()
    addresses = {
        each.laddr.ip
        for process in server.processes()
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    assert {address.removeprefix("::ffff:") for address in addresses} <= {"127.0.0.1", "::1"}
    faults = [
        (signal.SIGKILL, 0, "killed"),
        (signal.SIGKILL, 2, "killed"),
        (signal.SIGSTOP, 1, "stalled"),
        ("hang", 2, "stalled"),
        ("skip 1", 1, "desynchronized"),
        ("skip 0", 0, "desynchronized"),
    ]
    for count, (fault, rank, cause) in enumerate(faults, 1):
        pids, stream = [each["pid"] for each in server.status()["replicas"][0]["shards"]], held_stream(server, "a")
        if isinstance(fault, str):
            server.trigger(fault)
        else:
            server.kill_shard(fault, rank=rank)
        release(server)
        assert stream.result().tokens == expected.tokens
        server.wait_restarts(count)
        incidents = server.status()["incidents"]
        assert (len(incidents), incidents[-1]["rank"], incidents[-1]["cause"]) == (count, rank, cause)
        assert not any(map(alive, pids)), "the group restarts as one"
        if cause == "stalled":
            assert all(f"replica 0 rank {each}:\n" in incidents[-1]["stack"] for each in range(3))


def test_a_peers_error_is_secondary_even_when_it_comes_first(launch):
    fault = """
    @around("shard.parallel.distributed:DistributedGroup.all_reduce")
    def die_slowly(all_reduce, *arguments):
        if rank() == 1 and triggered():
            import psutil, socket
            for connection in psutil.Process().net_connections("tcp"):
                if connection.raddr:
                    socket.fromfd(connection.fd, connection.family, connection.type).shutdown(socket.SHUT_RDWR)
            time.sleep(0.4)
            crash(signal.SIGSEGV)
        return all_reduce(*arguments)
    """
    server = launch({"shards.tensor_parallel": 2}, fault=fault)
    server.trigger()
    assert Stream(server, "a").result().usage == (1, 60)
    assert [(each["rank"], each["cause"]) for each in server.status()["incidents"]] == [(1, "segfault")]


def test_rank_1_dies_then_stops_during_its_load_and_then_is_merely_slow(launch):
    fault = """
    @around("shard.models.mapped_files:WeightFiles.read_in")
    def load(read, *arguments):
        if rank() == 1 and progress().fraction > 0.5 and not (folder / f"{os.getpid()}").exists():
            once(f"{os.getpid()}")
            if once("kill"):
                crash(signal.SIGKILL)
            if once("stop"):
                crash(signal.SIGSTOP)
                time.sleep(600)
            for _ in range(60):
                time.sleep(0.1)
                progress().advance()
        read(*arguments)
    """
    server = launch({"shards.tensor_parallel": 2, "supervisor.startup_stall_timeout": 4}, fault=fault)
    killed, stopped = server.status()["incidents"]
    assert [(each["rank"], each["cause"], each["phase"]) for each in (killed, stopped)] == [
        (1, "killed", "loading"),
        (1, "stalled", "loading"),
    ]
    assert "rank 0: phase loading, step 0, waiting in collective 2" in stopped["evidence"][0]
