"""Where every child starts: this module is run, from the launcher's snapshot, with `module:function`.

Crash and stall reporting are in place before anything but the standard library is imported.
"""

import faulthandler
import os
import signal
import sys
import tempfile
import threading
from enum import IntEnum

from shard_proto.imports import import_for_good
from shard_proto.progress import Phase, Progress

DUMP_SIGNAL = signal.SIGUSR1


class Descriptor(IntEnum):
    """What a child inherits, besides its output."""

    CONTROL = 3
    PROGRESS = 4
    STACKS = 5
    SOCKET = 6  # for the router, the one that brings its connections; for the helper, the one that it listens on


class _ImportWatcher:
    """Counts each import as progress, and leaves finding it to the others."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def find_spec(self, *_: object, **__: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._progress.advance()


def _ignore_stop_signal(number: int, _: object) -> None:
    # An init system may signal every process of the service at once, and the drain needs this one.
    name = signal.Signals(number).name
    os.write(2, f"{name} ignored: signal the launcher, or replace this one with SIGKILL\n".encode())


def _tolerate_full_disks() -> None:
    """`gettempdir` raises if it can write nowhere. dill calls it on import, and torch imports any dill it finds."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = os.environ.get("TMPDIR") or "/tmp"
    else:
        tempfile.tempdir = None  # whoever needs a folder looks again, since this one may be gone by then


def _exit_status(stop: SystemExit) -> int:
    if stop.code is None:
        return 0
    return stop.code if isinstance(stop.code, int) else 1


def main(entry: str) -> None:
    # These handlers are written in C and take no lock, so they answer while the GIL is held.
    faulthandler.enable(Descriptor.STACKS, all_threads=True)
    faulthandler.register(DUMP_SIGNAL, Descriptor.STACKS, all_threads=True)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, _ignore_stop_signal)
    progress = Progress.map(Descriptor.PROGRESS)
    progress.enter(Phase.IMPORTING)
    sys.meta_path.insert(0, _ImportWatcher(progress))
    for descriptor in (Descriptor.CONTROL, Descriptor.PROGRESS, Descriptor.STACKS):
        os.set_inheritable(descriptor, False)
    _tolerate_full_disks()

    from shard_proto.child import SupervisorLink

    supervisor = SupervisorLink(Descriptor.CONTROL, progress)
    status = 0
    try:
        import_for_good(entry)(supervisor)
    except SystemExit as stop:
        status = _exit_status(stop)
    except BaseException as error:
        supervisor.report_failure(error)
        status = 1
    os._exit(status)  # interpreter shutdown would wait for threads and devices that may never answer


if __name__ == "__main__":
    main(sys.argv[1])
