"""Starts servers by forking a process that has already imported them, which saves seconds on every start and restart.

The launcher, the keepers and their children are still real processes that run their real code, and have the usual
parents. Only `exec` and the imports after it are skipped. `Server`, in server.py, says which tests cannot do with that.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from launcher.supervisor import keeper
from launcher.supervisor.processes.children import child_environment
from shard_proto.imports import import_for_good

MARK = "SERVER_UNDER_TEST"  # the variable by which a test finds its server's processes
_UNMARKED = "0" * 32  # as long as a real mark
_ENTRIES = {
    "shard": "shard.main:main",
    "router": "launcher.router.main:main",
    "preflight": "launcher.preflight.main:main",
    "helper": "launcher.router.helpers.main:main",
}
_PRELOADED = (
    "shard.main",
    "launcher.router.main",
    "launcher.router.helpers.main",
    "launcher.preflight.main",
    "launcher.__main__",
    "launcher.cli",
    "launcher.supervisor.main",
)
WITH_TRANSFORMERS = ("shard.vision.tower", "shard.via_transformers.loading")  # a `preload`
_FAULT_INJECTOR = Path(__file__).parent / "site/sitecustomize.py"
_real_posix_spawn = os.posix_spawn
_real_execvp = os.execvp
_starting = threading.Lock()  # the fork server takes one request at a time


class ForkedLauncher:
    """A `launcher` command that is a child of this process, with the parts of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, environment, *, stdout=os.devnull, stderr, unforked=(), preload=()):
        """`stdout` and `stderr` are the paths of files that exist. `unforked` has roles that start as usual."""
        self.returncode = None
        self._reaping = threading.Lock()
        request = {
            "arguments": arguments,
            "environment": {MARK: _UNMARKED, **environment},
            "folder": os.getcwd(),
            "stdout": str(stdout),
            "stderr": str(stderr),
            "forked_entries": [entry for role, entry in _ENTRIES.items() if role not in unforked],
        }
        with _starting:
            forkserver = _forkserver(*preload)
            with _adopting_orphans():
                print(json.dumps(request), file=forkserver.stdin, flush=True)
                self.pid = int(forkserver.stdout.readline())
                assert forkserver.stdout.readline() == "orphaned\n"

    def poll(self):
        with self._reaping:
            if self.returncode is None:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                if pid:
                    self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout=90):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("launcher", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        with self._reaping:
            if self.returncode is None:
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def _adopting_orphans():
    keeper.prctl(keeper.PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        keeper.prctl(keeper.PR_SET_CHILD_SUBREAPER, 0)


@functools.cache
def _forkserver(*more_modules):
    """Each list of modules gets its own, so that no test depends on what another has imported."""
    command = [sys.executable, "-P", __file__, *more_modules]
    environment = child_environment({MARK: _UNMARKED})
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)
    atexit.register(process.communicate)  # it ends with its input
    assert process.stdout.readline() == "ready\n", "the fork server could not import the product"
    return process


# All that follows runs in the fork server and its descendants.


def _serve():
    for module in (*_PRELOADED, *sys.argv[1:]):
        import_for_good(module)
    print("ready", flush=True)
    for line in sys.stdin:
        os.waitpid(_fork(_leave_a_launcher, json.loads(line)), 0)
        print("orphaned", flush=True)


def _fork(function, *arguments):
    """The new process exits when the function ends, and never returns to its caller's code."""
    pid = os.fork()
    if pid:
        return pid
    code = 1
    try:
        gc.freeze()  # or collecting the parent's garbage could close descriptors whose numbers have been reused
        function(*arguments)
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _leave_a_launcher(request):
    """Its process ends at once, so that the test's process becomes the launcher's parent."""
    # Opened before the test hears of the launcher, since a path may name a descriptor that the test then closes.
    streams = [
        os.open(os.devnull, os.O_RDONLY),
        os.open(request["stdout"], os.O_WRONLY | os.O_APPEND),
        os.open(request["stderr"], os.O_WRONLY | os.O_APPEND | os.O_NOCTTY),
    ]
    print(_fork(_run_launcher, request, streams), flush=True)


def _run_launcher(request, streams):
    from launcher.__main__ import main

    os.setsid()
    os.chdir(request["folder"])
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    _show_mark(request["environment"][MARK])
    _set_environment(request["environment"])
    os.posix_spawn = functools.partial(_spawn, request["forked_entries"])
    sys.argv = request["arguments"]
    main()


def _show_mark(mark):
    """/proc shows the environment that a process was executed with, so this overwrites that memory."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), mark.encode(), len(_UNMARKED))


def _set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None  # it remembers TMPDIR


def _spawn(forked_entries, path, arguments, environment, *, file_actions, setsid):
    if arguments[-1] not in forked_entries:
        return _real_posix_spawn(path, arguments, environment, file_actions=file_actions, setsid=setsid)
    return _fork(_run_keeper, arguments, environment, file_actions)


def _run_keeper(arguments, environment, file_actions):
    """Does by hand what `posix_spawn` would."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    os.closerange(3, keeper.LAUNCHER_SOCKET + 1)  # the keeper closes those above
    for action, *operands in file_actions:
        if action == os.POSIX_SPAWN_DUP2:
            os.dup2(*operands)
    _set_environment(environment)
    os.posix_spawn = _real_posix_spawn
    os.execvp = _run_child
    keeper.main(arguments[arguments.index("-S") + 2 :])


def _run_child(_program, command):
    from shard_proto import boot

    os.execvp = _real_execvp
    sys.orig_argv = command
    try:
        exec(compile(_FAULT_INJECTOR.read_text(), _FAULT_INJECTOR, "exec"), {})
    except BaseException:
        traceback.print_exc()  # the keeper would not
        raise
    boot.main(command[-1])


if __name__ == "__main__":
    _serve()
