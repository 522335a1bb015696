"""Which failures are retried, how often, and which may be a request's doing."""

import signal

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Blame, ReplicaId
from tests.launcher.supervisor.fake_server import hang, in_phase

ONE_RESTART = {"supervisor.max_restarts": 1}


def segfault(process):
    process.die(signal.SIGSEGV)


def kill(process):
    process.die(signal.SIGKILL)


def stop(process):
    process.stopped = True


def test_a_start_that_always_fails_backs_off_and_then_exits_75(start):
    server = start({"supervisor.max_restarts": 4}, faults={"shard": in_phase(Phase.OPENING_DEVICE, segfault)})
    error = server.run_until_stopped()
    assert server.incidents("action") == [
        "restarted",
        "restarted after 0.25 s",
        "restarted after 0.5 s",
        "restarted after 1 s",
        "gave up: failure 5 in a row",
    ]
    *_, fourth, fifth = [process for process in server.started if process.role == "shard"]
    assert fifth.started_at - fourth.killed_at == pytest.approx(1, abs=0.05)
    assert error.exit_code == 75
    assert str(error).startswith("replica 0 rank 0 was killed by SIGSEGV; gave up")


def test_a_shard_that_dies_just_after_ready_uses_up_the_restarts_too(serve):
    server = serve(ONE_RESTART)
    server.shard().exit_with(0)
    server.run_until_recovered()
    server.shard().exit_with(0)
    assert server.run_until_stopped().exit_code == 75
    assert len(server.events("replica ready")) == 2


@pytest.mark.parametrize("role", ["shard", "router"])
def test_a_finished_request_renews_the_restarts(serve, role):
    server = serve(ONE_RESTART)
    for _ in range(3):
        kill(*server.living(role))
        assert server.run_until_incident()["action"] == "restarted"
        server.run_for(1)
        server.finish_a_request()


def test_a_replica_that_gives_up_leaves_the_other_serving_and_the_last_ends_the_server(serve):
    server = serve({"shards.replicas": 2, "supervisor.max_restarts": 0})
    kill(server.shard(replica=1))
    server.run_for(1)
    assert server.status.state == "degraded"
    assert [bool(route.endpoint) for route in server.view.routes] == [True, False]
    segfault(server.shard(replica=0))
    assert str(server.run_until_stopped()).startswith("replica 0 rank 0 was killed by SIGSEGV")
    assert server.view.abort_reason.startswith("the server failed: replica 0")


@pytest.mark.parametrize(
    ("failure", "has_requests", "suspected"),
    [(segfault, True, True), (hang, True, True), (segfault, False, False), (kill, True, False), (stop, True, False)],
)
def test_requests_are_suspected_only_of_what_they_can_have_done(serve, failure, has_requests, suspected):
    server = serve()
    server.shard().progress.busy = has_requests
    failure(server.shard())
    server.run_until_incident()
    assert server.view.routes[0].requests_suspected == suspected


def test_a_failed_restart_does_not_clear_the_suspicion(serve):
    server = serve()
    server.faults["shard"] = in_phase(Phase.LOADING, kill, times=1)
    server.shard().progress.busy = True
    segfault(server.shard())
    server.run_until(lambda: len(server.incidents()) == 2)
    assert server.view.routes[0].requests_suspected


@pytest.mark.parametrize("failure", [segfault, hang])
def test_crashes_that_a_request_is_blamed_for_use_up_no_restarts(serve, failure):
    server = serve(ONE_RESTART)
    for _ in range(4):
        server.shard().progress.busy = True
        failure(server.shard())
        server.run_until_recovered()
    server.router.report(blame=Blame(replicas=[ReplicaId(generation=1, index=0)] * 4))
    server.run_for(0.1)
    kill(server.shard())
    assert server.run_until_incident()["action"] == "restarted"


def test_suspicion_without_blame_only_puts_off_giving_up(start):
    def crash_under_load(shard):
        if server.status.state == "ready":
            shard.progress.busy = True
            segfault(shard)

    server = start(ONE_RESTART, faults={"shard": crash_under_load})
    assert "gave up: failure 6 in a row" in str(server.run_until_stopped())


def test_a_failure_that_comes_with_an_exit_code_is_not_retried(serve):
    server = serve()
    server.shard().fail(Cause.VERSION_MISMATCH, exit_code=75)
    assert server.run_until_stopped().exit_code == 75
    assert server.incidents("action") == ["gave up: a restart cannot help"]


@pytest.mark.parametrize(
    ("phase", "failure"),
    [(Phase.DOWNLOADING, hang), (Phase.DOWNLOADING, kill), (Phase.PROBING, stop)],
)
def test_preflight_is_retried_after_bad_luck(serve, phase, failure):
    server = serve(faults={"preflight": in_phase(phase, failure, times=1)})
    assert server.incidents("action") == ["restarted"]


@pytest.mark.parametrize(
    ("phase", "failure"),
    [(Phase.PROBING, hang), (Phase.DOWNLOADING, lambda process: process.fail(Cause.EXCEPTION))],
    ids=["a driver that hangs", "a bug"],
)
def test_preflight_is_not_retried_after_what_would_happen_again(start, phase, failure):
    server = start(faults={"preflight": in_phase(phase, failure)})
    assert server.run_until_stopped().exit_code == 75
    assert server.incidents("action") == ["gave up: a restart cannot help"]
