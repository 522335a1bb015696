"""A real `launcher run`, seen from outside."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from launcher import Client
from tests.support.forkserver import MARK, ForkedLauncher

LAUNCHER = [str(Path(sys.executable).with_name("launcher"))]
_DEFAULTS = {"server.http_port": 0, "supervisor.spares": 0, "shards.device": "cpu", "shards.threads": 1}
_ORDINARY_STARTS = bool(os.environ.get("ORDINARY_STARTS"))


def wait_until(condition, what=None, timeout=90):
    """Asks less often as time passes, since asking a server takes CPU time from whatever it is waiting for."""
    began = time.monotonic()
    while True:
        if result := condition():
            return result
        waited = time.monotonic() - began
        assert waited < timeout, f"gave up waiting for {what or condition}"
        time.sleep(min(0.01 + waited / 10, 0.05))


def command(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 200, **options}
    return subprocess.run([*LAUNCHER, *map(str, arguments)], check=False, **options)


def forked_command(*arguments, env=None):
    """Like `command`, but from the fork server, which is quicker. `Server` says what that cannot show."""
    if _ORDINARY_STARTS:
        return command(*arguments, env=env)
    words = [*LAUNCHER, *map(str, arguments)]
    unforked = ["preflight"] if env else []
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        process = ForkedLauncher(words, env or os.environ, stdout=stdout.name, stderr=stderr.name, unforked=unforked)
        try:
            process.wait()
        finally:
            process.kill()
        return subprocess.CompletedProcess(words, process.returncode, stdout.read(), stderr.read())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _fault_environment(script, folder, environment):
    (folder / "fault.py").write_text(textwrap.dedent(script))
    paths = [str(Path(__file__).with_name("site"))]
    if inherited := environment.get("PYTHONPATH"):
        paths.append(inherited)
    return {"FAULT_DIR": str(folder), "PYTHONPATH": os.pathsep.join(paths)}


def _run_command(subcommand, model, settings, arguments):
    command = [*LAUNCHER, subcommand]
    if model:
        command += ["--model", str(model)]
    values = {**_DEFAULTS, **(settings or {})}
    command += [f"--set={name}={value}" for name, value in values.items() if value is not None]
    return [*command, *map(str, arguments)]


class Server:
    """`fault` is a script for tests/support/site/sitecustomize.py. A setting of None is left at its default.

    Its history of incidents is its own, in `folder`, unless `env` or `supervisor.state_dir` names another place.

    With `forked=True`, the launcher, preflight, the router and the shards are forked from a process that has imported
    them, so a start or a restart takes a fraction of a second. Leave it out, for an ordinary start, if the test

    - is about imports, command lines, memory use or inherited descriptors;
    - reads the `arguments` or `variables` of `processes()`;
    - needs the launcher, the router or a shard to see a variable that is read at start-up, such as PYTHONPATH;
    - has a fault for the launcher itself, or one that uses `on_import`;
    - passes `prefix`, or any option for `Popen` but a descriptor as `stderr`.

    If that concerns only some roles, name them, as in `forked=True, unforked=["shard"]`. Workers and the GPU monitor
    always start in the ordinary way, and so does preflight if `env` is given.
    `preload` names more modules to import before the fork.
    With ORDINARY_STARTS=1 in the environment of pytest, no server is forked.
    """

    def __init__(
        self,
        model,
        folder,
        settings=None,
        *,
        fault=None,
        env=None,
        prefix=(),
        arguments=(),
        subcommand="run",
        quiet=False,
        forked=False,
        unforked=(),
        preload=(),
        **popen,
    ):
        self.folder = folder
        self.log_path = folder / "log"
        self.http = httpx.Client(timeout=120, trust_env=False)
        self._mark = uuid.uuid4().hex
        self._quiet = quiet
        self._client = None
        self._events = []
        self._bytes_read = 0
        self._reading = threading.Lock()  # streams ask for the address from their own threads

        own_history = {"STATE_DIRECTORY": "", "XDG_STATE_HOME": str(folder.absolute() / "state")}
        variables = {**os.environ, MARK: self._mark, **own_history, **(env or {})}
        if fault:
            variables |= _fault_environment(fault, folder, variables)
        command = _run_command(subcommand, model, settings, arguments)
        with self.log_path.open("wb") as log:
            if forked and not _ORDINARY_STARTS:
                stderr = f"/proc/{os.getpid()}/fd/{popen.pop('stderr', log.fileno())}"
                assert not (prefix or popen), "these need a server that is not forked"
                if env:
                    unforked = [*unforked, "preflight"]
                self.process = ForkedLauncher(command, variables, stderr=stderr, unforked=unforked, preload=preload)
            else:
                options = {"stderr": log, "stdin": subprocess.DEVNULL, "start_new_session": True, **popen}
                self.process = subprocess.Popen([*prefix, *command], env=variables, **options)

    def events(self, name=None):
        with self._reading, self.log_path.open("rb") as log:
            log.seek(self._bytes_read)
            complete, newline, _ = log.read().rpartition(b"\n")
            self._bytes_read += len(complete) + len(newline)
            self._events += map(json.loads, complete.splitlines())
        return [event for event in self._events if name in (None, event["event"])]

    def wait(self, condition, what=None):
        def check():
            ended = self.process.poll() is not None
            with suppress(httpx.TransportError):
                if result := condition():
                    return result
            assert not ended, f"the server ended:\n{self.log_path.read_text()[-6000:]}"
            return None

        return wait_until(check, what)

    def wait_event(self, name, count=1):
        return self.wait(lambda: self.events(name)[count - 1 :], f"log event {name}")[0]

    def wait_ready(self):
        self.wait_event("ready")
        self.wait_healthy()
        return self

    def wait_healthy(self):
        self.wait(lambda: self.get("/health").json()["state"] == "ready", "health")

    def wait_restarts(self, count, replica=0):
        def restarted():
            status = self.status()["replicas"][replica]
            return status["restarts"] >= count and status["state"] == "ready"

        self.wait(restarted, f"restart {count}")

    def wait_spares(self, count=1):
        def warm():
            pids = [spare["pid"] for spare in self.status()["spares"] if spare["phase"] == "waiting"]
            return len(pids) >= count and pids

        return self.wait(warm, "warm spares")

    def wait_exit(self):
        return self.process.wait(90)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.wait_event('starting')['http_port']}"

    @property
    def grpc(self):
        return f"127.0.0.1:{self.wait_event('starting')['grpc_port']}"

    @property
    def client(self):
        self._client = self._client or Client(self.grpc)
        return self._client

    def get(self, route, **options):
        return self.http.get(self.url + route, **options)

    def post(self, route, **body):
        return self.http.post(self.url + route, json=body)

    def status(self):
        return self.get("/status").json()

    def shard(self, replica=0, rank=0):
        return self.status()["replicas"][replica]["shards"][rank]

    def incidents(self, *fields):
        """Those in /status, oldest first. Given the names of fields, each is a tuple of their values."""
        incidents = self.status()["incidents"]
        if not fields:
            return incidents
        return [tuple(incident[field] for field in fields) for incident in incidents]

    def kill_shard(self, number=signal.SIGKILL, replica=0, rank=0):
        pid = self.shard(replica, rank)["pid"]
        os.kill(pid, number)
        return pid

    def trigger(self, name="go"):
        (self.folder / name).touch()

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        lines = [line for line in self.get("/metrics").text.splitlines() if line.startswith(name)]  # parsing is slow
        samples = [sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def processes(self):
        """All that this server started and that still run, whoever their parent is by now.

        Each has its `arguments` and `variables`, read at once because it may end at any time.
        """
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                variables = process.environ()
                if variables.get(MARK) == self._mark:
                    process.arguments = process.cmdline()
                    process.variables = variables
                    found.append(process)
        return found

    def zombies(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child.status() == psutil.STATUS_ZOMBIE:
                    found.append(child.pid)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def assert_untroubled(self):
        assert self.status()["incidents"] == []
        assert [event for event in self.events() if event["level"] == "error"] == []
        names = ("launcher_requests_live", "launcher_requests_running", "launcher_cache_usage_ratio")
        self.wait(lambda: not any(map(self.metric, names)), "work and cache to be freed")

    def close(self):
        self.http.close()
        if self._client:
            self._client.close()
        self.process.kill()
        self.process.wait()
        try:
            wait_until(lambda: not self.processes(), "the server's processes to end", timeout=10)
        finally:
            for process in self.processes():
                process.kill()
            if not self._quiet:
                print(self.log_path.read_text(errors="replace")[-8000:])  # shown if the test failed
