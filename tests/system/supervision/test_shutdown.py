"""SIGTERM and SIGINT, at every stage of a server's life."""

import ctypes
import os
import signal

import pytest

from tests.support.server import alive
from tests.support.streams import GATE, Stream, held_stream, release

PTRACE_CONT = 7
PTRACE_SEIZE = 0x4206
PTRACE_O_TRACEEXIT = 0x40
WAIT_FOR_ANY_KIND = 0x40000000  # __WALL


def wait_until_draining(server):
    server.wait(lambda: server.get("/health").status_code == 503, "the drain")


def assert_stops_cleanly(server):
    assert server.wait_exit() == 0
    assert server.processes() == []


@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGTERM, "the launcher"),
        (signal.SIGINT, "the group"),
        (signal.SIGTERM, "every process"),
        (signal.SIGINT, "every process"),
    ],
)
def test_a_drain_lets_streams_finish(launch, number, target):
    server = launch(fault=GATE)
    expected = Stream(server, "a", "http").result()
    stream = held_stream(server, "a", "http")
    shard = server.shard()["pid"]
    if target == "the launcher":
        server.process.send_signal(number)
    elif target == "the group":
        os.killpg(server.process.pid, number)
    else:
        for process in server.processes():
            process.send_signal(number)

    wait_until_draining(server)
    assert server.status()["state"] == "draining"
    assert server.post("/v1/completions", prompt="a").status_code == 503
    assert alive(shard)
    release(server)
    assert stream.result() == expected
    assert_stops_cleanly(server)
    assert server.events("incident") == []


def test_a_shard_that_dies_during_a_drain_is_replaced_so_that_streams_finish(launch):
    server = launch(fault=GATE)
    expected = Stream(server, "a", "http").result()
    stream = held_stream(server, "a", "http")
    server.process.terminate()
    wait_until_draining(server)
    server.kill_shard()
    server.wait_restarts(1)
    release(server)
    assert stream.result() == expected
    assert_stops_cleanly(server)
    assert len(server.events("incident")) == 1


def test_a_drain_delay_keeps_accepting_and_a_second_signal_forces(launch):
    server = launch({"supervisor.drain_delay": 600}, fault=GATE)
    server.process.terminate()
    wait_until_draining(server)
    assert Stream(server, "a", max_tokens=500).result().usage == (1, 500)
    stream = held_stream(server, "a")
    server.process.terminate()
    assert stream.result().error == "UNAVAILABLE: the server was stopped"
    assert_stops_cleanly(server)


def test_a_drain_ends_at_its_deadline_although_the_shard_is_stopped(launch):
    server = launch({"supervisor.drain_timeout": 0.5}, fault=GATE)
    stream = held_stream(server, "a", "http")
    server.kill_shard(signal.SIGSTOP)
    server.process.terminate()
    assert "supervisor.drain_timeout (0.5 s) has passed" in stream.result().error
    assert_stops_cleanly(server)


@pytest.mark.parametrize(
    ("where", "unforked"),
    [("on_import('torch')", ["shard"]), ("around('shard.models.mapped_files:WeightFiles.read_in')", [])],
    ids=["importing", "loading"],
)
def test_sigterm_during_a_start_that_hangs_stops_cleanly(launch, where, unforked):
    fault = f"if role == 'shard': {where}(lambda *_: (print('stuck'), hang_holding_the_gil()))"
    server = launch(fault=fault, unforked=unforked, wait=False)
    server.wait_event("stuck")
    server.process.terminate()
    assert_stops_cleanly(server)
    assert server.events("incident") == []


def test_sigterm_while_the_launcher_is_still_importing_stops_cleanly(launch):
    fault = "if role == 'other': on_import('pydantic')(lambda: crash(signal.SIGTERM))"
    assert_stops_cleanly(launch(fault=fault, forked=False, wait=False))


def test_a_process_that_cannot_be_killed_is_reported_not_awaited(launch):
    """To its supervisor, a process that a debugger holds is like one stuck in the kernel: it is never reaped."""
    server = launch()
    pid = server.shard()["pid"]
    libc = ctypes.CDLL(None)
    if libc.ptrace(PTRACE_SEIZE, pid, None, ctypes.c_void_p(PTRACE_O_TRACEEXIT)):
        pytest.skip("ptrace is not allowed")
    try:
        server.process.terminate()
        assert server.wait_exit() == 0
        assert [each["pid"] for each in server.events() if each["event"].startswith("cannot be killed")] == [pid]
    finally:
        os.kill(pid, signal.SIGKILL)
        while os.WIFSTOPPED(os.waitpid(pid, WAIT_FOR_ANY_KIND)[1]):
            libc.ptrace(PTRACE_CONT, pid, None, None)
