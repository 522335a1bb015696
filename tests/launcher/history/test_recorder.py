"""The launcher's thread: what it says of earlier runs, and of a folder that fails."""

import os
import shutil
import socket
import threading

import pytest
from structlog.testing import capture_logs

from launcher.history import format, recorder, runs
from launcher.history.recorder import recording
from tests.launcher.history.samples import fill, incident, read, small_disk, summaries
from tests.support.server import wait_until

CANNOT = "incidents cannot be stored"
AGAIN = "incidents are being stored again"


@pytest.fixture(autouse=True)
def log(monkeypatch):
    monkeypatch.setattr(recorder, "_RETRY_EVERY", 0.01)
    with capture_logs() as log:
        yield log


def events(log):
    return [each["event"].partition(",")[0] for each in log]


def leave_mark(state_dir, **fields):
    """As a launcher does that is killed."""
    run = runs.this_run(8000, ["chat"]).model_copy(update=fields)
    mark = state_dir / f"history/run-{run.id}.json"
    mark.parent.mkdir(parents=True, exist_ok=True)
    mark.write_bytes(format.encode(run))
    os.utime(mark, (0, 1_770_000_000))


def start_and_stop(state_dir, port=8000, models=("chat",)):
    with recording(state_dir and str(state_dir), port, models):
        pass


def wait_for_mark(state_dir):
    return wait_until(lambda: next(state_dir.glob("history/run-*"), None))


@pytest.mark.parametrize(
    ("fields", "machine", "advice"),
    [
        ({}, "the machine has not rebooted since", "kill for memory"),
        ({"boot_id": "earlier"}, "the machine has rebooted since", "loss of power"),
        ({"boot_id": "earlier", "host": f"not-{socket.gethostname()}"}, "it ran on another machine", "loss of power"),
    ],
)
def test_an_unclean_exit_is_told_once_and_kept(tmp_path, log, fields, machine, advice):
    leave_mark(tmp_path, **fields)
    before = read(tmp_path)
    start_and_stop(tmp_path)
    start_and_stop(tmp_path)
    (told,) = log
    assert f"last known to be alive at 2026-02-02T02:40:00Z, and {machine}" in told["event"]
    assert advice in told["advice"]
    assert len(before) == 1
    assert read(tmp_path) == before


def test_a_live_run_with_the_same_pid_is_no_unclean_exit_and_its_mark_stays_fresh(tmp_path, log, monkeypatch):
    monkeypatch.setattr(recorder, "_RENEW_EVERY", 0.01)
    with recording(str(tmp_path), 8000, []):
        mark = wait_for_mark(tmp_path)
        start_and_stop(tmp_path)
        assert read(tmp_path) == []
        os.utime(mark, (0, 0))
        wait_until(lambda: mark.stat().st_mtime > 0)
    assert log == []
    assert list(tmp_path.glob("history/*")) == []


def test_in_the_default_folder_each_server_tells_of_its_own_exit(tmp_path, log, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    leave_mark(tmp_path / "shardkeeper")
    start_and_stop(None, 9000, ["embed"])
    assert log == []
    start_and_stop(None)
    assert len(log) == 1

    for port in range(20):  # servers that never come back
        leave_mark(tmp_path / "shardkeeper", http_port=port, models=["once"])
    start_and_stop(None)
    assert len(list(tmp_path.glob("shardkeeper/history/run-*"))) == 16
    assert len(read(tmp_path / "shardkeeper")) == 21


def test_a_bug_in_the_launcher_is_its_last_incident(tmp_path):
    with pytest.raises(KeyError), recording(str(tmp_path), 8000, []):
        raise KeyError("\udcff")
    (found,) = read(tmp_path)
    assert (found["cause"], found["process"]) == ("exception", "launcher")
    assert "test_a_bug_in_the_launcher" in found["stack"]


@pytest.mark.parametrize("room", [0, 4096, 8192])
def test_a_full_disk_costs_nothing_that_was_stored_and_the_rest_follows_when_there_is_room(tmp_path, log, room):
    with small_disk(tmp_path / "disk") as disk:
        with recording(str(disk), 8000, []) as first:
            first.add(incident("before"))
        fill(disk, leaving=room)
        with recording(str(disk), 8000, []) as second:
            second.add(incident("large", stack="x" * 20_000))
            wait_until(lambda: log)
            second.add(incident("small"))
            assert "No space left on device" in log[0]["reason"]
            assert summaries(disk) == ["before"]
            (disk / "ballast").unlink()
            wait_until(lambda: summaries(disk) == ["before", "large", "small"] and AGAIN in events(log))
        assert events(log)[-2:] == [CANNOT, AGAIN]
        assert len(log) == 2
        assert len(list(disk.glob("history/*"))) == 3


def test_an_unclean_exit_is_told_on_a_full_disk_and_a_clean_one_stays_clean(tmp_path, log):
    with small_disk(tmp_path / "disk") as disk:
        with recording(str(disk), 8000, []):
            wait_for_mark(disk)
            fill(disk)
        assert read(disk) == []
        leave_mark(disk)
        start_and_stop(disk)
        assert events(log) == [
            "the last run ended uncleanly: it was last known to be alive at 2026-02-02T02:40:00Z",
            CANNOT,
        ]
        assert [each["cause"] for each in read(disk)] == ["unclean_exit"]


def test_while_nothing_can_be_stored_the_first_and_the_last_incidents_wait(tmp_path, log):
    state_dir = tmp_path / "state"
    state_dir.write_text("a file")
    with recording(str(state_dir), 8000, []) as writing:
        for number in range(250):
            writing.add(incident(number))
        wait_until(lambda: log)
        state_dir.unlink()
        wait_until(lambda: AGAIN in events(log))
    assert events(log) == [CANNOT, AGAIN]
    assert log[1]["lost"] == 50
    assert summaries(state_dir) == [str(number) for number in (*range(100), *range(150, 250))]


def test_a_folder_that_is_removed_begins_again(tmp_path, log):
    state_dir = tmp_path / "state"
    with recording(str(state_dir), 8000, []) as writing:
        wait_for_mark(state_dir)
        shutil.rmtree(state_dir)
        writing.add(incident("after"))
        wait_until(lambda: summaries(state_dir) == ["after"])
        wait_for_mark(state_dir)
    assert events(log) == ["the history of incidents was removed; it begins again"]


def test_a_write_that_hangs_is_warned_of_once_and_holds_up_nothing(tmp_path, log, monkeypatch):
    has_begun = threading.Event()
    may_end = threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (has_begun.set(), may_end.wait()))
    with recording(str(tmp_path), 8000, []) as writing:
        has_begun.wait()
        writing.add(incident("during"))
        for now in range(11):
            writing.observe(now)
        assert log == []
        for now in range(11, 100):
            writing.observe(now)
    assert events(log) == [CANNOT]
    assert "has not answered for 10 s" in log[0]["reason"]
    may_end.set()
    wait_until(lambda: "history" not in [thread.name for thread in threading.enumerate()])
    assert summaries(tmp_path) == ["during"]


def test_without_a_home_there_is_one_warning_and_with_no_history_wanted_none(tmp_path, log, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    start_and_stop(os.devnull)
    assert log == []
    with recording(None, 8000, []) as writing:
        writing.add(incident())
    assert events(log) == [CANNOT]
    assert "no home folder" in log[0]["reason"]
    assert list(tmp_path.iterdir()) == []
