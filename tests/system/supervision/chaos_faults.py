"""The faults of the chaos test. Each method does one thing to a server, and returns its name."""

import os
import shutil
import signal
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from tests.support import harm
from tests.support.server import alive

_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGILL, signal.SIGSTOP)
_KILL_OR_STOP = (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)
_STARTING_PHASES = ("importing", "self_test", "loading", "warming_up")


class _Target(NamedTuple):
    role: str
    phase: str
    pid: int


class Chaos:
    def __init__(self, server, rng, change_config, model, temporary_folder):
        self.hit_pids = set()
        # Harmful clients, busy cores and drained replicas, which go on beside later faults until it is closed.
        self.lasting = ExitStack()
        self._server = server
        self._rng = rng
        self._change_config = change_config
        self._model = model
        self._temporary_folder = temporary_folder
        self._kinds = []

    def inject(self):
        """The kinds come in shuffled rounds, so that even a short run has nearly all."""
        if not self._kinds:
            self._kinds = [self._shard, self._shard, self._shard, self._router, self._router, self._helper]
            self._kinds += [self._reload, self._chore, self._harmful_client, self._busy_cores, self._command]
            self._rng.shuffle(self._kinds)
        return self._kinds.pop()()

    def _hit(self, role, pid, signals):
        number = self._rng.choice(signals)
        self.hit_pids.add(pid)
        with suppress(ProcessLookupError):  # a reload has just ended it
            os.kill(pid, number)
        self._server.wait(lambda: not alive(pid), f"the end of {role} {pid}")
        return f"{role} {number.name}"

    def _shard(self):
        """In half of the cases, it looks for up to a second for a shard in a certain phase of its start."""
        wants_starting = self._rng.random() < 0.5
        phase = self._rng.choice(_STARTING_PHASES)
        deadline = time.monotonic() + 1
        while True:
            status = self._server.status()
            targets = self._shards_and_spares(status)
            starting = [target for target in targets if target.role == "shard" and target.phase == phase]
            if wants_starting and starting:
                targets = starting
                break
            keeps_looking = wants_starting and status["state"] != "ready" and time.monotonic() < deadline
            if targets and not keeps_looking:
                break
            time.sleep(0.005)
        target = self._rng.choice(targets)
        return self._hit(target.role, target.pid, _SIGNALS)

    def _shards_and_spares(self, status):
        """A shard is listed three times, so that it is likelier to be hit than a spare."""
        targets = [_Target("spare", spare["phase"], spare["pid"]) for spare in status["spares"]]
        for replica in status["replicas"] + (status["reload"] or {}).get("replicas", []):
            targets += [_Target("shard", shard["phase"], shard["pid"]) for shard in replica["shards"]] * 3
        return [target for target in targets if target.pid not in self.hit_pids]

    def _pid_of(self, role):
        """The status can lag behind a death."""
        return self._server.wait(lambda: {self._server.status()[f"{role}_pid"]} - self.hit_pids - {None}).pop()

    def _router(self):
        return self._hit("router", self._pid_of("router"), _KILL_OR_STOP)

    def _helper(self):
        helper = self._pid_of("helper")
        forks = psutil.Process(helper).children()
        if forks and self._rng.random() < 0.5:
            return self._hit("helper's fork", self._rng.choice(forks).pid, _KILL_OR_STOP)
        return self._hit("helper", helper, _KILL_OR_STOP)

    def _reload(self):
        is_changed = self._rng.random() < 0.5
        if is_changed:
            self._change_config(f"[server]\nmax_queue = {self._rng.randrange(2000, 10**9)}\n")
        if self._rng.random() < 0.5:
            self._server.process.send_signal(signal.SIGHUP)
        else:
            self._give("/admin/reload")
        return "reload, changed" if is_changed else "reload, unchanged"

    def _command(self):
        """It does not wait for the outcome, so later faults hit in the middle of the command."""
        replica = self._rng.choice(self._server.status()["replicas"])["id"]
        action = self._rng.choice(("drain", "restart"))
        is_taken = self._give(f"/admin/replicas/{replica}/{action}")
        if is_taken and action == "drain":
            self.lasting.callback(self._give, f"/admin/replicas/{replica}/resume")
        return f"command: {action}" if is_taken else f"command: {action}, refused"

    def _give(self, path):
        """A drain of the last replica that serves is refused, and a reload may just have removed the replica."""
        response = self._server.post(path)
        assert response.status_code in (202, 404, 409), response.text
        return response.status_code == 202

    def _chore(self):
        weights = self._model / "model.safetensors"
        chore = self._rng.choice(("touch", "restore", "clean"))
        if chore == "touch":
            weights.touch()
        elif chore == "restore":
            shutil.copy(weights, weights.with_suffix(".new"))
            weights.with_suffix(".new").replace(weights)
        else:
            for folder in self._temporary_folder.iterdir():
                shutil.rmtree(folder, ignore_errors=True)
        return f"chore: {chore}"

    def _harmful_client(self):
        kind = self._rng.choice(harm.ALL)
        self.lasting.enter_context(kind(self._server))
        return f"client: {kind.__name__}"

    def _busy_cores(self):
        self.lasting.enter_context(harm.busy_cores())
        return "busy cores"
