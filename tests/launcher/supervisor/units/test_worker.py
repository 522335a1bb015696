"""What counts as a worker's progress and as its failure, and what a reload does to it."""

import signal

import pytest

from tests.launcher.supervisor.fake_server import STALL_TIMEOUT, STARTUP_STALL_TIMEOUT, make_config, worker

NO_RESTARTS = {"supervisor.max_restarts": 0}
RELOAD_FAILED = "reload failed; the old config stays"


def states(server):
    return {each.name: each.state for each in server.status.workers}


def test_a_clean_exit_is_final_unless_the_worker_is_always_restarted(start):
    once = worker("once", "true", ready_log=None)
    again = worker("again", "true", ready_log=None, restart="always")
    server = start(NO_RESTARTS, workers=[once, again])
    server.run_for(2.5)
    assert {each.name: each.restarts for each in server.status.workers} == {"once": 0, "again": 2}
    assert states(server)["once"] == "exited"
    assert server.incidents() == []


def test_a_clean_exit_before_it_is_ready_is_a_failure(start):
    server = start(NO_RESTARTS, workers=[worker("w", "true")])
    assert str(server.run_until_stopped()).startswith("worker w exited with code 0; gave up")


@pytest.mark.parametrize(
    ("line", "bytes_per_second", "stalls"),
    [
        ("layer {step}", 0, False),
        ("12:00:{step:02} waiting", 0, True),
        ("waited {step} s", 0, True),
        (None, 1_000_000, False),
        (None, 10_000, True),
    ],
)
def test_a_start_makes_progress_by_new_output_or_by_more_reading_than_polling_takes(
    start, line, bytes_per_second, stalls
):
    server = start(workers=[worker("w", "mute")])
    server.run_until(lambda: server.living("worker"))
    (process,) = server.living("worker")
    for step in range(STARTUP_STALL_TIMEOUT + 1):
        for _ in range(10):
            process.bytes_read += bytes_per_second // 10
            server.run_for(0.1)
        if line:
            process.print(line.format(step=step))
    server.run_for(0.5)
    assert bool(server.incidents()) == stalls


def test_after_its_ready_line_a_worker_may_be_idle_but_not_stopped(serve):
    server = serve(workers=[worker("w")])
    server.run_for(3 * STALL_TIMEOUT)
    assert server.incidents() == []
    server.living("worker")[0].stopped = True
    assert server.run_until_recovered().items() >= {"cause": "stalled", "action": "restarted"}.items()


def test_without_a_ready_check_each_silence_is_reported_once_and_the_worker_is_left_running(serve):
    server = serve(workers=[worker("w", "mute", ready_log=None)])
    (process,) = server.living("worker")
    server.run_for(4 * STALL_TIMEOUT)
    assert server.incidents("action") == ["left running"]
    process.wake_ups += 1
    server.run_for(4 * STALL_TIMEOUT)
    assert server.incidents("action") == ["left running"] * 2
    assert process.killed_at is None


def test_a_changed_worker_is_gone_before_its_successor_starts(serve):
    server = serve(workers=[worker("kept"), worker("changed")])
    kept, old = server.living("worker")
    old.obeys_sigterm = False
    server.reload(make_config(workers=[worker("kept"), worker("changed", "newer")]))
    server.run_for(3)
    assert server.living("worker") == [kept, old]
    assert old.signals == [signal.SIGTERM]
    old.exit_with(3)
    server.run_until_event("reloaded")
    assert [process.program for process in server.living("worker")] == ["serve", "newer"]
    assert kept.signals == []
    assert server.incidents() == []


@pytest.mark.parametrize("program", ["false", "true"])
def test_the_only_worker_comes_back_if_its_successor_never_gets_ready(serve, program):
    server = serve(NO_RESTARTS, workers=[worker("w")])
    server.reload(make_config(NO_RESTARTS, workers=[worker("w", program, restart="always")]))
    server.run_until_event(RELOAD_FAILED)
    server.run_until_event("worker ready")
    assert [process.program for process in server.living("worker")] == ["serve"]


def test_a_broken_worker_does_not_veto_a_reload_that_leaves_it_unchanged(start):
    workers = [worker("bad", "false"), worker("good")]
    server = start(NO_RESTARTS, workers=workers)
    server.run_until_event("ready")
    server.reload(make_config(NO_RESTARTS, workers))
    server.run_until_event("reloaded")
    server.run_for(1)
    assert states(server) == {"bad": "failed", "good": "ready"}
    assert server.incidents("worker") == ["bad"] * 2, "the reload gave it another try"
