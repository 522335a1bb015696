"""When a process counts as stalled, and which rank of a group is at fault."""

import signal

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import STALL_TIMEOUT, STARTUP_STALL_TIMEOUT, hang, in_phase

THREE_RANKS = {"shards.tensor_parallel": 3}


def wait_in_collective(shard, number):
    shard.progress.collectives_entered = number
    shard.progress.collectives_left = number - 1
    shard.hung = True


def pass_collective(shard, number):
    shard.progress.collectives_entered = number
    shard.progress.collectives_left = number


@pytest.mark.parametrize(
    ("role", "phase", "timeout"),
    [
        ("shard", Phase.SERVING, STALL_TIMEOUT),
        ("shard", Phase.LOADING, STARTUP_STALL_TIMEOUT),
        ("router", Phase.SERVING, STALL_TIMEOUT),
        ("preflight", Phase.PROBING, STALL_TIMEOUT),
        ("preflight", Phase.DOWNLOADING, STARTUP_STALL_TIMEOUT),
    ],
)
def test_each_phase_has_its_timeout(start, role, phase, timeout):
    server = start(faults={role: in_phase(phase, hang)})
    server.run_until(lambda: any(process.hung for process in server.started))
    assert timeout < server.run_until(server.incidents) < timeout + 0.4
    (incident,) = server.incidents()
    assert incident.items() >= {"cause": "stalled", "process": role, "phase": phase.label}.items()
    assert incident["stack"] == f"the stack of {incident['pid']}"


def test_work_that_is_slow_but_moves_is_no_stall(serve):
    server = serve()
    shard = server.shard()
    shard.hung = True
    for _ in range(5):
        server.run_for(STALL_TIMEOUT - 0.5)
        shard.progress.advance()
    assert server.incidents() == []


def test_a_process_that_gives_no_stack_is_reported_all_the_same(serve):
    server = serve()
    server.shard().hung = True
    server.shard().send_signal = lambda number: None
    assert server.run_until_incident()["stack"] == "(it did not answer the request for a stack)"


@pytest.mark.parametrize("guilty", range(3))
def test_the_rank_that_the_others_wait_for_is_blamed_and_the_group_restarts_as_one(serve, guilty):
    server = serve(THREE_RANKS)
    shards = server.shards()
    for shard in shards:
        wait_in_collective(shard, 8)
    pass_collective(server.shard(rank=guilty), 7)
    incident = server.run_until_recovered()
    assert (incident["rank"], incident["cause"]) == (guilty, "stalled")
    assert incident["stack"].startswith(f"replica 0 rank {guilty}:\n")
    assert f"replica 0 rank {guilty}: phase serving, step 0, past collective 7" in incident["evidence"]
    assert all(shard.gone for shard in shards)
    assert len(server.incidents()) == 1


@pytest.mark.parametrize("guilty", range(3))
def test_when_every_rank_has_launched_as_much_the_gpu_that_is_behind_is_blamed(serve, guilty):
    server = serve(THREE_RANKS, gpus=3)
    for shard in server.shards():
        pass_collective(shard, 8)
        shard.progress.collectives_reached = 40 if shard.assignment.rank == guilty else 41
        shard.hung = True
    incident = server.run_until_incident()
    assert incident["rank"] == guilty
    assert (
        f"replica 0 rank {guilty}: phase serving, step 0, past collective 8, its GPU's count at 40"
        in incident["evidence"]
    )


def test_a_rank_that_has_not_launched_a_replay_is_blamed_although_only_the_others_gpus_tell_their_counts(serve):
    server = serve(THREE_RANKS, gpus=3)
    for shard, launched, reached in zip(server.shards(), (9, 9, 8), (41, 42, 0), strict=True):
        pass_collective(shard, launched)
        shard.progress.collectives_reached = reached
        shard.hung = True
    assert server.run_until_incident()["rank"] == 2


def test_a_stopped_rank_is_blamed_even_if_another_is_further_behind(serve):
    server = serve(THREE_RANKS)
    for rank, collective in enumerate([7, 8, 8]):
        wait_in_collective(server.shard(rank=rank), collective)
    server.shard(rank=2).stopped = True
    incident = server.run_until_incident()
    assert incident["rank"] == 2
    assert incident["summary"].endswith("it had been stopped")
    assert incident["advice"] == Cause.STOPPED.advice


def test_waiting_for_a_rank_that_is_slow_but_busy_is_no_stall_and_for_an_idle_one_it_is(serve):
    server = serve({"shards.tensor_parallel": 2})
    wait_in_collective(server.shard(rank=0), 8)
    slow = server.shard(rank=1)
    pass_collective(slow, 7)
    slow.progress.busy = True
    server.run_for(3 * STALL_TIMEOUT)
    assert server.incidents() == []
    slow.progress.busy = False
    assert server.run_until_incident()["rank"] == 1


def test_a_peers_error_is_secondary_to_a_death_within_a_second(serve):
    server = serve(THREE_RANKS)
    server.shard(rank=0).fail(Cause.COLLECTIVE_FAILED)
    server.run_for(0.9)
    server.shard(rank=2).die(signal.SIGSEGV)
    server.run_until_recovered()
    assert server.incidents("rank") == [2]
    assert server.incidents("cause") == ["segfault"]


def test_if_collectives_fail_and_nobody_dies_the_rank_furthest_behind_is_out_of_step(serve):
    server = serve(THREE_RANKS)
    for rank, collective in enumerate([8, 7, 8]):
        pass_collective(server.shard(rank=rank), collective)
    server.shard(rank=0).fail(Cause.COLLECTIVE_FAILED)
    assert server.run_until_incident()["summary"] == "replica 0 rank 1 is out of step with its peers: it went wrong"
