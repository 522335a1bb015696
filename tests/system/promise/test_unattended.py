"""Nothing hangs in silence: a request that nothing works on is an incident, and /health tells the truth."""

import os
import signal

import pytest

from tests.support.streams import Stream, assert_answers

QUICK = {"supervisor.stall_timeout": 1}
FAULTS = {
    "unattended": """
        @around("shard.engine.engine:Engine.add")
        def add(add, engine, sequence):
            return None if once() else add(engine, sequence)
        """,
    "stalled": """
        @around("shard.engine.scheduler:Scheduler._admit")
        def admit(admit, scheduler, sequence):
            scheduler.is_broken = getattr(scheduler, "is_broken", False) or once()
            return None if scheduler.is_broken else admit(scheduler, sequence)
        """,
    "unattended, and deaf": """
        @around("shard.engine.loop:EngineLoop._handle_command")
        def handle(handle, loop, *arguments):
            loop.is_deaf = getattr(loop, "is_deaf", False) or once()
            return None if loop.is_deaf else handle(loop, *arguments)
        """,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_request_that_a_shard_does_not_work_on_is_an_incident_and_is_answered(launch, fault):
    server = launch(QUICK, fault=FAULTS[fault])
    assert_answers(server)
    assert server.incidents("cause") == [(fault.partition(",")[0],)]


def test_a_shard_that_a_new_router_cannot_reach_is_replaced(launch):
    fault = """
    @around("shard.engine.loop:EngineLoop._wait_for_work")
    def wait(wait, loop):
        if triggered():
            loop._socket.unbind(loop._socket.last_endpoint)
            (folder / "unbound").touch()
        return wait(loop)
    """
    server = launch({"supervisor.stall_timeout": 2}, fault=fault)
    server.trigger()
    server.wait((server.folder / "unbound").exists)
    os.kill(server.status()["router_pid"], signal.SIGKILL)
    server.wait_event("incident")
    health = server.get("/health")
    assert (health.status_code, health.json()["detail"]) == (503, "the router has no link to a replica")
    assert Stream(server, "a", "http").result().usage == (1, 60)
    assert server.incidents("cause") == [("killed",), ("unreachable",)]


def test_health_fails_when_the_shard_dies_while_the_launcher_is_stopped(launch):
    server = launch()
    shard = server.shard()["pid"]
    server.process.send_signal(signal.SIGSTOP)
    os.kill(shard, signal.SIGKILL)
    server.wait(lambda: server.get("/health", headers={"connection": "close"}).status_code == 503)
    assert server.get("/health").status_code == 503, "on a new connection too"
    server.process.send_signal(signal.SIGCONT)
    assert_answers(server)


def test_a_request_that_crashes_every_back_end_leaves_no_remedy_and_is_refused_from_then_on(launch):
    fault = """
    crashing = {}
    exec(compile("def kernel(): crash(signal.SIGSEGV)", "shard_kernels/any.py", "exec"), globals(), crashing)

    @around("shard.runner.runner:Runner.run")
    def run(run, runner, batch, *rest):
        return crashing["kernel"]() if batch.tokens[-2:] == [7, 7] else run(runner, batch, *rest)
    """
    server = launch(fault=fault)
    backend = server.shard()["attention"]
    expected = Stream(server, "a").result()
    assert "do not resend it" in Stream(server, [7, 7]).result().error
    crashes = len(server.incidents())
    assert server.events("remedy in force; the server may be slower"), "another back end got its chance"
    server.wait_event("remedy ended: a request was at fault")
    server.wait(lambda: server.status()["state"] == "ready" and server.shard()["attention"] == backend)
    assert (Stream(server, "a").result(), server.status()["remedies"]) == (expected, [])

    os.kill(server.status()["router_pid"], signal.SIGKILL)
    assert "do not resend it" in Stream(server, [7, 7]).result().error
    assert len(server.incidents()) == crashes + 1
