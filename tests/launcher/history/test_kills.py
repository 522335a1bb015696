"""Real processes that write the history, killed at every step and at random moments, and many at once."""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict

import pytest

from tests.launcher.history.samples import read

BOUND = 4


@pytest.fixture(scope="module")
def run(pytestconfig):
    """Runs a writer for each order at once, and gives what they have said, by its kind."""
    command = [sys.executable, "-m", "tests.launcher.history.writers"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, text=True, **pipes) as writers:

        def run(state_dir, *orders, kill_after=None):
            complete = [{"state_dir": str(state_dir), "bound": BOUND, **order} for order in orders]
            print(json.dumps(complete), file=writers.stdin, flush=True)
            said = defaultdict(list)
            while "ended" not in said:
                kind, value = json.loads(writers.stdout.readline())
                said[kind].append(value)
                if kind == "pid" and kill_after is not None:
                    time.sleep(kill_after)
                    os.kill(value, signal.SIGKILL)
            return said

        yield run


def marks(state_dir):
    return list(state_dir.glob("history/run-*"))


def unclean_exits(state_dir):
    return [each["pid"] for each in read(state_dir) if each["cause"] == "unclean_exit"]


def assert_whole(state_dir, stored):
    """`stored` has the summaries of all that was ever said to be on the disk, in order."""
    found = read(state_dir)
    assert all(each["stack"] == each["summary"] * 2000 for each in found if each["cause"] == "killed")
    assert len(list(state_dir.glob("history/[0-9]*"))) <= BOUND
    # One may have been stored without a word of it, and room may have been made for another.
    assert set(stored[-(BOUND - 2) :]) <= {each["summary"] for each in found}


@pytest.mark.parametrize("history", [pytest.param("none", marks=pytest.mark.long), "full, after a kill"])
def test_a_kill_at_each_step_of_a_start_a_write_a_rotation_and_a_stop(run, tmp_path, history):
    template = tmp_path / "template"
    template.mkdir()
    earlier = []
    if history != "none":
        earlier = run(template, {"name": "old", "count": BOUND, "is_killed_at_last": True})["stored"]
        assert len(marks(template)) == 1

    for cut in itertools.count():
        state_dir = shutil.copytree(template, tmp_path / str(cut))
        victim = run(state_dir, {"name": "victim", "count": 2, "cut": cut})
        if victim["ended"] == [[0]]:
            break
        assert victim["ended"] == [[-signal.SIGKILL]]
        assert_whole(state_dir, earlier + victim["stored"])
        left = len(marks(state_dir))
        shown = unclean_exits(state_dir)
        assert len(shown) == len(set(shown)) >= left

        successor = run(state_dir, {"name": "next", "count": 1, "bound": 100})
        assert len(successor["told"]) == left
        assert unclean_exits(state_dir) == shown
        assert read(state_dir)[-1]["summary"] == "next 0"
        assert all(path.name[0].isdigit() for path in state_dir.glob("history/*"))
    assert cut > 20


@pytest.mark.parametrize("kills", [15, pytest.param(500, marks=pytest.mark.long)])
def test_kills_at_random_moments(run, tmp_path, kills):
    moments = random.Random(1)
    for number in range(kills):
        said = run(tmp_path, {"name": f"run{number}", "count": 10**6}, kill_after=moments.uniform(0, 0.04))
        assert said["ended"] == [[-signal.SIGKILL]]
        assert_whole(tmp_path, said["stored"])
    run(tmp_path, {"name": "last", "count": BOUND})
    assert [each["summary"] for each in read(tmp_path)] == [f"last {number}" for number in range(BOUND)]
    assert len(list(tmp_path.glob("history/*"))) == BOUND


def test_launchers_that_start_together_lose_nothing_and_tell_of_a_kill_once(run, tmp_path):
    killed = run(tmp_path, {"name": "killed", "count": 1, "is_killed_at_last": True})
    assert len(marks(tmp_path)) == 1
    said = run(tmp_path, *({"name": name, "count": 15, "bound": 1000} for name in "abcdef"))
    (told,) = said["told"]
    assert told.startswith("the last run ended uncleanly")
    assert unclean_exits(tmp_path) == killed["pid"]
    found = [each["summary"] for each in read(tmp_path)]
    for name in "abcdef":
        assert [each for each in found if each.startswith(f"{name} ")] == [f"{name} {number}" for number in range(15)]
