"""A program that forks a launcher's history for each order on its input, so that hundreds can be killed in seconds."""

import itertools
import json
import os
import signal
import sys
import time

import structlog

from launcher.history import store
from launcher.history.recorder import recording
from tests.launcher.history.samples import incident

_CALLS_THAT_CHANGE_THE_DISK = ("mkdir", "open", "write", "fsync", "rename", "unlink", "utime")


def say(*words):
    sys.stdout.buffer.write(json.dumps(words).encode() + b"\n")
    sys.stdout.buffer.flush()


def die_at(cut):
    """Before the call of that number, but half-way through a write."""
    calls = itertools.count()

    def cutting(name, call):
        def counted(*arguments, **options):
            if next(calls) == cut:
                if name == "write":
                    call(arguments[0], arguments[1][: len(arguments[1]) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)

        return counted

    for name in _CALLS_THAT_CHANGE_THE_DISK:
        setattr(os, name, cutting(name, getattr(os, name)))


def write(state_dir, name, count, bound, cut=None, is_killed_at_last=False):
    """Says "stored" with each incident's summary, once that is on the disk, and "told" for each line of the log."""
    store.MAX_INCIDENTS = bound
    if cut is not None:
        die_at(cut)
    add = store.Store.add

    def add_and_say(self, writer, run, added):
        add(self, writer, run, added)
        say("stored", added["summary"])
        stored.append(added["summary"])

    def tell(_logger, _level, event):
        say("told", event["event"])
        raise structlog.DropEvent

    stored = []
    store.Store.add = add_and_say
    structlog.configure(processors=[tell])
    say("pid", os.getpid())
    with recording(state_dir, 8000, []) as recorder:
        for number in range(count):
            summary = f"{name} {number}"
            recorder.add(incident(summary, stack=summary * 2000, time="2100-01-01T00:00:00Z"))
            while summary not in stored:
                time.sleep(0.001)
        if is_killed_at_last:
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    for line in sys.stdin:
        pids = []
        for order in json.loads(line):
            pid = os.fork()
            if not pid:
                write(**order)
                os._exit(0)
            pids.append(pid)
        say("ended", [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids])


if __name__ == "__main__":
    main()
