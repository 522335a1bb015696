"""A deployed server as its clients see it, and the checks that it must pass however it was deployed."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

import httpx

from tests.deploy.tools import attempt, run
from tests.support.server import wait_until

KEY = "a-test-key"
PATIENCE = 300


class Service:
    """`enter` is the command that runs another one beside the server."""

    def __init__(self, url, enter, key=KEY):
        self.url = url
        self.enter = enter
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def request(self, method, route, **options):
        options = {"headers": self.headers, "timeout": PATIENCE, "trust_env": False, "verify": False, **options}
        return httpx.request(method, self.url + route, **options)

    def get(self, route):
        return self.request("GET", route).raise_for_status()

    def status(self):
        return self.get("/status").json()

    def run(self, *words):
        return run(*self.enter, *words)

    def attempt(self, *words):
        return attempt(*self.enter, *words)

    def wait(self, condition, what):
        def check():
            with suppress(httpx.HTTPError):
                return condition()

        return wait_until(check, what, PATIENCE)

    def wait_ready(self):
        self.wait(lambda: self.get("/health").json()["state"] == "ready", "the server to be ready")
        return self

    def shard_pid(self):
        return self.status()["replicas"][0]["shards"][0]["pid"]

    def _has_replaced(self, pid):
        replicas = self.status()["replicas"]
        pids = [shard["pid"] for replica in replicas for shard in replica["shards"]]
        return pid not in pids and [replica["state"] for replica in replicas] == ["ready"]

    def signal(self, name, pid):
        self.run("sh", "-c", f"kill -{name} {pid}")

    def complete(self):
        body = {"prompt": "Once", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        answer = self.request("POST", "/v1/completions", json=body).raise_for_status().json()
        assert answer["usage"]["completion_tokens"] == 8
        return answer["choices"][0]["text"]

    @contextmanager
    def answering_throughout(self):
        """Keeps asking during the block. Every answer must be the same."""
        expected = self.complete()
        ended = Event()

        def keep_asking():
            while not ended.wait(0.2):
                assert self.complete() == expected

        with ThreadPoolExecutor() as pool:
            asking = pool.submit(keep_asking)
            try:
                yield
            finally:
                ended.set()
            asking.result()
        assert self.complete() == expected

    def assert_unprivileged(self, uid):
        """A shard has that user, no capability and no way to gain one, and a root that is mounted read-only."""
        pid = self.shard_pid()
        status = dict(line.split(":", 1) for line in self.run("cat", f"/proc/{pid}/status").splitlines())
        assert status["Uid"].split() == [str(uid)] * 4
        assert int(status["CapBnd"], 16) == 0
        assert status["NoNewPrivs"].strip() == "1"
        mounts = [line.split() for line in self.run("cat", f"/proc/{pid}/mounts").splitlines()]
        root_options = [options for _, point, _, options, *_ in mounts if point == "/"][-1]
        assert "ro" in root_options.split(",")

    def assert_survives_a_shard_kill(self):
        """Returns the incident."""
        pid = self.shard_pid()
        with self.answering_throughout():
            self.signal("KILL", pid)
            self.wait(lambda: self._has_replaced(pid), "another shard")
        incident = self.status()["incidents"][-1]
        assert incident["cause"] == "killed"
        self.wait(lambda: incident in self._history(), "the incident to be stored")
        return incident

    def assert_reloads(self, ask):
        """The config is unchanged, so the reload replaces the shard."""
        pid = self.shard_pid()
        with self.answering_throughout():
            ask()
            self.wait(lambda: self._has_replaced(pid) and self.status()["reload"]["state"] == "done", "the reload")

    def assert_drains(self, stop):
        """A request that is under way when `stop` is called gets its answer. A paused shard keeps it under way."""
        expected = self.complete()
        pid = self.shard_pid()
        # Started beforehand, since nothing can be run in a container that is stopping.
        pause = [*self.enter, "sh", "-c", f"kill -STOP {pid}; echo; read _; kill -CONT {pid}"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with ThreadPoolExecutor() as pool:
            with subprocess.Popen(pause, **pipes) as pausing:
                assert pausing.stdout.readline()
                answer = pool.submit(self.complete)
                self.wait(self._has_a_request, "the request to arrive")
                stopping = pool.submit(stop)
                self.wait(lambda: self.request("GET", "/health").json()["state"] == "draining", "the drain")
                assert not answer.done()
            assert answer.result() == expected
            stopping.result()

    def _has_a_request(self):
        return re.search(r"^launcher_requests_live\S* 1", self.get("/metrics").text, re.MULTILINE)

    def assert_remembers(self, incident, *command):
        """The incident is of an earlier run. `command` is the way to `launcher incidents` here."""
        assert incident not in self.status()["incidents"]
        assert incident in self._history()
        assert incident in _without_runs(json.loads(self.run(*command, "--json")))

    def _history(self):
        return _without_runs(self.get("/incidents").json())

    def assert_serves_the_page(self):
        page = self.request("GET", "/ui", headers={}, follow_redirects=True).raise_for_status()
        files = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', page.text)
        assert files
        for file in files:
            assert self.request("GET", page.url.join(file).path, headers={}).raise_for_status().content


def _without_runs(stored):
    """Stored incidents in the form that /status gives them."""
    return [{name: value for name, value in incident.items() if name != "run"} for incident in stored]


def in_container(name, url, key=KEY):
    return Service(url, ["podman", "exec", "--interactive", name], key)
