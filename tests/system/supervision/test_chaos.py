"""Eight clients stream through seeded faults. `make soak` runs this with 200 of them, and with ordinary starts."""

import os
import random
import signal
import threading
import time
from collections import Counter
from typing import NamedTuple

import psutil
import pytest

from tests.support.hardware import ISAS
from tests.support.server import wait_until
from tests.support.streams import Stream

CLIENTS = 8
DISTINCT_REQUESTS = 16
FAULTS_IN_A_BURST = 3
SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGILL, signal.SIGSTOP)
STARTING_PHASES = ("importing", "self_test", "loading", "warming_up")
# The tiny model passes through its phases, and through a request, too quickly to be hit.
SLOWLY = """
def slowly(seconds):
    return lambda original, *arguments, **options: (time.sleep(seconds), original(*arguments, **options))[1]

around("shard.runner.runner:Runner.run")(slowly(0.02))
around("shard.models.mapped_files:WeightFiles.read_in")(slowly(0.004))
around("shard_kernels.self_test:self_test")(slowly(0.06))
around("shard.models.decoder:Decoder.allocate")(slowly(0.06))
"""


class Target(NamedTuple):
    role: str
    phase: str
    pid: int


class Usage(NamedTuple):
    memory: int
    descriptors: int  # without connections, which come and go


def make_requests(rng):
    requests = []
    for index in range(DISTINCT_REQUESTS):
        request = {
            "prompt": rng.choices(range(3, 1000), k=rng.randint(1, 300)),
            "protocol": "http" if index % 2 else "grpc",
            "stop": [" the "],
        }
        if index % 3:
            request |= {"temperature": 1.2, "seed": index, "top_k": 50}
            request |= {"repetition_penalty": 1.2, "frequency_penalty": 0.2}
        requests.append(request)
    return requests


class Clients:
    """Each keeps sending one of the cases, which are pairs of a request and the answer that it must get."""

    def __init__(self, server, cases):
        self.finished = 0
        self.wrong = []
        self._server = server
        self._cases = cases
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(seed,), daemon=True) for seed in range(CLIENTS)]
        for thread in self._threads:
            thread.start()

    def _run(self, seed):
        rng = random.Random(seed)
        while not self._stop.is_set():
            asked, expected = rng.choice(self._cases)
            try:
                answer = Stream(self._server, **asked).result()
            except AssertionError as hung:
                answer = hung
            if answer != expected:
                self.wrong.append(answer)
            self.finished += 1

    def wait_for_more(self, count):
        goal = self.finished + count
        self._server.wait(lambda: self.finished >= goal, "requests to finish")

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()


def settle(server):
    """Waits until all is well, then returns what the launcher and the router use."""
    server.wait_healthy()
    server.wait_spares()
    status = server.status()
    children = 2 + len(status["replicas"])  # the router, a spare and the shards
    expected = 1 + 2 * children  # each child has a keeper
    wait_until(lambda: len(server.processes()) == expected and not server.zombies(), "no orphans and no zombies")
    watched = [psutil.Process(status[name]) for name in ("launcher_pid", "router_pid")]
    return [Usage(each.memory_info().rss, each.num_fds() - len(each.net_connections("tcp"))) for each in watched]


def find_targets(server, status):
    """A shard is listed three times, so that it is likelier to be hit than a spare."""
    targets = [Target("spare", spare["phase"], spare["pid"]) for spare in status["spares"]]
    for replica in status["replicas"]:
        targets += [Target("shard", shard["phase"], shard["pid"]) for shard in replica["shards"]] * 3
    doomed = {incident["pid"] for incident in server.events("incident")}  # the status can lag behind the log
    return [target for target in targets if target.pid not in doomed]


def choose_target(server, rng):
    """In half of the cases, it looks for up to a second for a shard in a certain phase of its start."""
    wants_starting = rng.random() < 0.5
    phase = rng.choice(STARTING_PHASES)
    deadline = time.monotonic() + 1
    while True:
        status = server.status()
        targets = find_targets(server, status)
        starting = [target for target in targets if target.role == "shard" and target.phase == phase]
        if wants_starting and starting:
            return rng.choice(starting)
        keeps_looking = wants_starting and status["state"] != "ready" and time.monotonic() < deadline
        if targets and not keeps_looking:
            return rng.choice(targets)
        time.sleep(0.005)


def inject(server, rng):
    """Returns the role and the phase of what it hit, and the name of the signal."""
    target = choose_target(server, rng)
    number = rng.choice(SIGNALS)
    os.kill(target.pid, number)
    server.wait(lambda: any(each["pid"] == target.pid for each in server.events("incident")), "the fault's incident")
    return target.role, target.phase, number.name


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_request_fails_and_nothing_leaks(launch, pytestconfig, capsys, replicas):
    rng = random.Random(pytestconfig.getoption("chaos_seed") * 10 + replicas)
    faults = pytestconfig.getoption("faults") // 2
    settings = {
        "shards.replicas": replicas,
        "shards.attention": "cpu",
        "shards.cpu_isa": ISAS[0],
        "supervisor.spares": 1,
        "supervisor.max_restarts": 1000,
        "supervisor.stall_timeout": 1.5,
        "supervisor.startup_stall_timeout": 4,
    }
    server = launch(settings, fault=SLOWLY)
    requests = make_requests(rng)
    streams = [Stream(server, **request) for request in requests]
    answers = [stream.result() for stream in streams]
    assert not any(answer.error for answer in answers)
    before = settle(server)

    clients = Clients(server, list(zip(requests, answers, strict=True)))
    hits = []
    try:
        for count in range(1, faults + 1):
            hits.append(inject(server, rng))
            if count % FAULTS_IN_A_BURST == 0:
                server.wait_healthy()
                clients.wait_for_more(3)  # a request that ends resets the back-off
                if rng.random() < 0.7:
                    server.wait_spares()
    finally:
        clients.stop()
    after = settle(server)

    with capsys.disabled():
        print(f"\n{replicas} replicas: {faults} faults, {clients.finished} requests, {len(clients.wrong)} went wrong")
        print(f"launcher and router: {before} before, {after} after")
        for column in zip(*hits, strict=True):
            print(dict(Counter(column)))
    assert clients.wrong == []
    assert server.metric("launcher_incidents_total") == faults
    for usage_before, usage_after in zip(before, after, strict=True):
        assert usage_after.descriptors == usage_before.descriptors
        assert usage_after.memory - usage_before.memory < 12e6
