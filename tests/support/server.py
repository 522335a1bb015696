"""A real `launcher run`, seen from outside."""

import json
import os
import signal
import socket
import subprocess
import sys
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

LAUNCHER = [str(Path(sys.executable).with_name("launcher"))]
_DEFAULTS = {"server.http_port": 0, "supervisor.spares": 0, "shards.device": "cpu", "shards.threads": 1}


def wait_until(condition, what=None, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.01)
    return result


def command(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": 200, **options}
    return subprocess.run([*LAUNCHER, *map(str, arguments)], check=False, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """`fault` is a script for tests/support/site/sitecustomize.py. A setting of None is left at its default."""

    def __init__(
        self, model, folder, settings=None, *, fault=None, env=None, prefix=(), arguments=(), quiet=False, **popen
    ):
        self.folder, self._mark, self._quiet = folder, uuid.uuid4().hex, quiet
        env = {**os.environ, "SERVER_UNDER_TEST": self._mark, **(env or {})}
        if fault:
            (folder / "fault.py").write_text(textwrap.dedent(fault))
            paths = [str(Path(__file__).with_name("site")), *filter(None, [env.get("PYTHONPATH")])]
            env |= {"FAULT_DIR": str(folder), "PYTHONPATH": os.pathsep.join(paths)}
        values = {**_DEFAULTS, **(settings or {})}
        flags = [f"--set={name}={value}" for name, value in values.items() if value is not None]
        self.log_path = folder / "log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, *LAUNCHER, "run", *(["--model", str(model)] if model else []), *flags, *map(str, arguments)],
                **{"stderr": log, "stdin": subprocess.DEVNULL, "start_new_session": True, "env": env, **popen},
            )
        self.http = httpx.Client(timeout=120, trust_env=False)
        self._events, self._read, self._client = [], 0, None
        self._reading = threading.Lock()  # streams ask for the address from their own threads

    def events(self, name=None):
        with self._reading, self.log_path.open("rb") as log:
            log.seek(self._read)
            complete = log.read().rpartition(b"\n")[0]
            self._read += len(complete) + bool(complete)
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

    def kill_shard(self, number=signal.SIGKILL, replica=0, rank=0):
        os.kill(pid := self.shard(replica, rank)["pid"], number)
        return pid

    def trigger(self, name="go"):
        (self.folder / name).touch()

    def metric(self, name, **labels):
        samples = [
            sample for family in text_string_to_metric_families(self.get("/metrics").text) for sample in family.samples
        ]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def processes(self):
        """All that this server started and that still run, whoever their parent is by now.

        Each has its `arguments` and `variables`, read at once because it may end at any time.
        """
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (variables := process.environ()).get("SERVER_UNDER_TEST") == self._mark:
                    process.arguments, process.variables = process.cmdline(), variables
                    found.append(process)
        return found

    def zombies(self):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child.pid] * (child.status() == psutil.STATUS_ZOMBIE)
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
