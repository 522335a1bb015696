"""Processes that are slow to die or to start, and a supervisor that was not there to look."""

import math
import signal

import pytest

from tests.launcher.supervisor.fake_server import STALL_TIMEOUT


def test_a_successor_waits_until_the_killed_shard_has_let_go_of_its_memory(serve):
    server = serve()
    old = server.shard()
    old.hung = True
    old.seconds_to_die = 3
    server.run_until_recovered()
    assert server.shard().started_at - old.killed_at == pytest.approx(3, abs=0.1)


def test_a_process_that_never_dies_is_reported_and_passed_over_after_five_seconds(serve):
    server = serve()
    old = server.shard()
    old.hung = True
    old.seconds_to_die = math.inf
    server.run_until_recovered()
    assert server.started[-1].started_at - old.killed_at == pytest.approx(5, abs=0.1)


def test_a_machine_that_cannot_start_a_process_is_an_incident_and_is_retried(serve):
    server = serve()
    server.can_spawn = False
    server.shard().die(signal.SIGKILL)
    server.run_until(lambda: len(server.incidents()) == 3)
    server.can_spawn = True
    server.run_until_ready()
    assert server.incidents("cause") == ["killed", "spawn_failed", "spawn_failed"]


def test_a_pause_of_the_whole_machine_makes_nobody_look_stalled(serve):
    server = serve()
    for process in server.started:
        process.stopped = True
    server.reactor.real_time += 100 * STALL_TIMEOUT
    server.run_for(0.6)  # the supervisor wakes first
    for process in server.started:
        process.stopped = False
    server.run_for(2 * STALL_TIMEOUT)
    assert server.incidents() == []


def test_children_do_not_inherit_what_is_the_launchers_alone(serve, monkeypatch):
    secrets = {"LAUNCHER_SERVER__API_KEY": "secret", "WATCHDOG_USEC": "1000", "WATCHDOG_PID": "1"}
    for name, value in {**secrets, "ORDINARY": "yes"}.items():
        monkeypatch.setenv(name, value)
    server = serve({"model.id": "some/model"}, workers=[{"name": "w", "command": ["serve"]}])
    assert {process.role for process in server.started} == {"preflight", "router", "shard", "worker"}
    for process in server.started:
        assert process.environment["ORDINARY"] == "yes"
        assert not process.environment.keys() & secrets.keys()
