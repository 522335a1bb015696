"""Eight clients stream through seeded faults. `make soak` runs this with 200 of them."""

import os
import random
import signal
import threading
import time
from collections import Counter

import psutil
import pytest

from tests.kernels.test_backends import ISAS
from tests.support.server import wait_until
from tests.support.streams import Stream

FAULTS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGILL, signal.SIGSTOP)
# The tiny model passes through its phases, and through a request, too quickly to be hit.
SLOWLY = """
def slowly(seconds):
    return lambda original, *arguments, **options: (time.sleep(seconds), original(*arguments, **options))[1]

around("shard.runner.runner:Runner.run")(slowly(0.02))
around("shard.models.mapped_files:WeightFiles.read_in")(slowly(0.004))
around("shard_kernels.self_test:self_test")(slowly(0.06))
around("shard.models.decoder:Decoder.allocate")(slowly(0.06))
"""


def requests(rng):
    for index in range(16):
        sampled = {"temperature": 1.2, "seed": index, "top_k": 50, "repetition_penalty": 1.2, "frequency_penalty": 0.2}
        prompt = rng.choices(range(3, 1000), k=rng.randint(1, 300))
        yield {
            "prompt": prompt,
            "protocol": ("grpc", "http")[index % 2],
            "stop": [" the "],
            **(sampled if index % 3 else {}),
        }


class Clients:
    def __init__(self, server, cases):
        self.finished, self.wrong, self._stop = 0, [], threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(server, cases, seed), daemon=True) for seed in range(8)
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, server, cases, seed):
        rng = random.Random(seed)
        while not self._stop.is_set():
            asked, expected = rng.choice(cases)
            try:
                answer = Stream(server, **asked).result()
            except AssertionError as hung:
                answer = hung
            self.wrong += [answer] * (answer != expected)
            self.finished += 1

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join()


def settle(server):
    """Waits until all is well, then returns memory and descriptors of the launcher and the router."""
    server.wait_healthy()
    server.wait_spares()
    status = server.status()
    expected = 1 + 2 * (2 + len(status["replicas"]))  # each of router, spare and shards has a keeper
    wait_until(lambda: len(server.processes()) == expected and not server.zombies(), "no orphans and no zombies")
    watched = [psutil.Process(status[name]) for name in ("launcher_pid", "router_pid")]
    return [(each.memory_info().rss, each.num_fds() - len(each.net_connections("tcp"))) for each in watched]


def inject(server, rng):
    """Hits a process, in half of the cases one that is starting if there is any. Returns what it hit."""
    patience, wants_starting = time.monotonic() + 1, rng.random() < 0.5
    phase = rng.choice(["importing", "self_test", "loading", "warming_up"])
    while True:
        status = server.status()
        targets = [("spare", each) for each in status["spares"]]
        targets += [("shard", each) for replica in status["replicas"] for each in replica["shards"]] * 3
        doomed = {each["pid"] for each in server.events("incident")}  # the status can lag behind the log
        targets = [(role, each) for role, each in targets if each["pid"] not in doomed]
        starting = [(role, each) for role, each in targets if (role, each["phase"]) == ("shard", phase)]
        if targets and (starting or not wants_starting or time.monotonic() > patience or status["state"] == "ready"):
            break
        time.sleep(0.005)
    role, target = rng.choice(starting if wants_starting and starting else targets)
    os.kill(target["pid"], number := rng.choice(FAULTS))
    server.wait(lambda: any(each["pid"] == target["pid"] for each in server.events("incident")), "the fault's incident")
    return role, target["phase"], number.name


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_request_fails_and_nothing_leaks(launch, pytestconfig, replicas):
    rng, count = (
        random.Random(pytestconfig.getoption("chaos_seed") * 10 + replicas),
        pytestconfig.getoption("faults") // 2,
    )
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
    asked = list(requests(rng))
    cases = [(each, stream.result()) for each, stream in [(each, Stream(server, **each)) for each in asked]]
    assert not any(expected.error for _, expected in cases)
    before, clients, hits = settle(server), Clients(server, cases), []
    try:
        for index in range(count):
            hits.append(inject(server, rng))
            if index % 3 == 2:  # faults come in bursts; between them a request ends, which resets the back-off
                server.wait_healthy()
                server.wait(lambda mark=clients.finished: clients.finished > mark + 2, "requests to finish")
                if rng.random() < 0.7:
                    server.wait_spares()
    finally:
        clients.stop()
    after = settle(server)
    print(f"\n{replicas} replicas: {count} faults, {clients.finished} requests, {len(clients.wrong)} failed or wrong")
    print(f"(bytes, descriptors) of launcher and router: {before} before, {after} after")
    print(*(dict(Counter(column)) for column in zip(*hits, strict=True)), sep="\n")
    assert clients.wrong == []
    assert server.metric("launcher_incidents_total") == count
    for (memory, descriptors), (memory_after, descriptors_after) in zip(before, after, strict=True):
        assert descriptors_after == descriptors
        assert memory_after - memory < 12e6
