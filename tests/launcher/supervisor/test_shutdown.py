"""The order of a stop, and its deadlines."""

import signal

import pytest

from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import hang, in_phase, worker


def about(seconds):
    """To within the longest tick of the loop."""
    return pytest.approx(seconds, abs=0.3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT])
def test_a_drain_accepts_for_its_delay_then_refuses_and_keeps_the_shards_until_the_router_leaves(serve, number):
    server = serve({"supervisor.drain_delay": 3})
    shard = server.shard()
    server.router.requests.add(1)
    server.signal(number)
    assert server.run_until(lambda: server.status.state == "draining") == about(0.2)
    assert server.run_until(lambda: server.view.refuse_requests) == about(3)
    server.run_for(2)
    assert not server.view.abort_reason
    server.router.requests.clear()
    assert server.run_until(lambda: server.stopped) == about(0)
    assert server.run_until_stopped() is None
    assert shard.killed_at is None
    assert server.incidents() == []


def test_requests_are_aborted_at_the_deadline_and_a_deaf_router_gets_three_seconds_more(serve):
    server = serve({"supervisor.drain_delay": 1, "supervisor.drain_timeout": 2, "supervisor.stall_timeout": 30})
    server.router.requests.add(1)
    server.router.exit_with = lambda code: None
    server.signal(signal.SIGTERM)
    server.run_until(lambda: server.status.state == "draining")
    assert server.run_until(lambda: server.view.abort_reason) == about(3)
    assert "supervisor.drain_timeout (2 s) has passed" in server.view.abort_reason
    assert server.run_until(lambda: server.stopped) == about(3)
    assert server.run_until_stopped() is None


def test_one_signal_that_arrives_twice_is_one_and_a_later_one_forces(serve):
    server = serve()
    server.router.requests.add(1)
    server.signal(signal.SIGINT)
    server.signal(signal.SIGINT)
    server.run_for(1)
    assert not server.view.abort_reason
    server.signal(signal.SIGINT)
    assert server.run_until_stopped() is None
    assert server.view.abort_reason == "the server was stopped"


def test_a_server_that_has_never_served_stops_without_the_delay(start):
    server = start({"supervisor.drain_delay": 30}, faults={"shard": in_phase(Phase.LOADING, hang)})
    server.run_for(1)
    server.signal(signal.SIGTERM)
    assert server.run_until(lambda: server.stopped) == about(0)
    assert server.incidents() == []


def test_a_shard_is_restarted_during_a_drain_but_no_spare_is(serve):
    server = serve({"supervisor.spares": 1})
    server.run_until(server.spares)
    server.router.requests.add(1)
    server.signal(signal.SIGTERM)
    server.run_for(0.5)
    server.shard().die(signal.SIGKILL)
    assert server.run_until_event("replica ready")["restarts"] == 1
    server.run_for(2)
    assert server.spares() == []


def test_a_router_that_dies_during_a_drain_is_a_failure_and_is_not_replaced(serve):
    server = serve()
    server.router.requests.add(1)
    server.signal(signal.SIGTERM)
    server.run_for(0.5)
    server.router.die(signal.SIGSEGV)
    error = server.run_until_stopped()
    assert error.exit_code == 75
    assert str(error) == "router was killed by SIGSEGV during the drain"
    assert server.living("router") == []


def test_workers_get_sigterm_after_the_delay_and_are_killed_after_the_timeout(serve):
    server = serve({"supervisor.drain_delay": 2, "supervisor.drain_timeout": 1}, workers=[worker("w")])
    (process,) = server.living("worker")
    process.obeys_sigterm = False
    server.signal(signal.SIGTERM)
    assert server.run_until(lambda: process.signals) == about(2.2)
    assert server.run_until(lambda: process.killed_at is not None) == about(1)
    assert process.signals == [signal.SIGTERM]
    assert server.run_until_stopped() is None
    assert server.incidents() == []


def test_a_second_signal_is_no_failure_although_a_worker_is_still_draining(serve):
    server = serve(workers=[worker("w")])
    (process,) = server.living("worker")
    process.obeys_sigterm = False
    server.signal(signal.SIGTERM)
    server.run_for(1)
    server.signal(signal.SIGTERM)
    server.run_until_event("stopping at once")
    assert server.run_until(lambda: server.stopped) == about(3)
    assert server.run_until_stopped() is None
    assert server.incidents() == []
