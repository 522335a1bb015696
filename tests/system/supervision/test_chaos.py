"""Eight clients work through seeded faults. `make soak` runs this with 900 of them, and with ordinary starts."""

import json
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy
import psutil
import pytest

from tests.support import checkpoints
from tests.support.formats import adapters
from tests.support.hardware import ISAS
from tests.support.pooling import tiny as pooling
from tests.support.server import wait_until
from tests.support.streams import Stream
from tests.system.several.config_file import ROOM_FOR_ONE, ConfigFile
from tests.system.supervision.chaos_faults import Chaos

CLIENTS = 8
DISTINCT_REQUESTS = 24
FAULTS_IN_A_BURST = 3
# The tiny model passes through its phases, and through a request, too quickly to be hit.
SLOWLY = """
def slowly(seconds):
    return lambda original, *arguments, **options: (time.sleep(seconds), original(*arguments, **options))[1]

around("shard.runner.runner:Runner.run")(slowly(0.01))
around("shard.models.mapped_files:WeightFiles.read_in")(slowly(0.004))
around("shard_kernels.self_test:self_test")(slowly(0.06))
around("shard.models.decoder:Decoder.allocate")(slowly(0.06))
if role == "helper":
    around("launcher.router.helpers.fork:_run")(slowly(0.05))
"""


class Usage(NamedTuple):
    launcher_descriptors: int  # without connections, which come and go
    router_descriptors: int
    journal_bytes: int
    launcher_bytes: int


def one_stream(server, **request):
    answer = Stream(server, **request).result()
    assert not answer.error, answer.error
    return answer


class Vectors(list):
    """An encoder's last bits depend on its batch."""

    def __ne__(self, other):
        return not (isinstance(other, Vectors) and numpy.allclose(self, other, atol=1e-4))


def embeddings(server, texts):
    response = server.post("/v1/embeddings", model="embed", input=texts)
    response.raise_for_status()
    return Vectors(entry["embedding"] for entry in response.json()["data"])


def several_choices(server, stream, pattern, **request):
    """A chat whose body is large enough for a helper. Gives the text and the finish reason of each choice."""
    if pattern:
        request["response_format"] = {"type": "regex", "regex": pattern}
    response = server.post("/v1/chat/completions", n=3, stream=stream, max_tokens=40, user="x" * 5000, **request)
    response.raise_for_status()
    if not stream:
        return response.json()["choices"]
    *events, done = [line[6:] for line in response.iter_lines() if line.startswith("data: ")]
    assert done == "[DONE]", done
    choices = [json.loads(event)["choices"][0] for event in events]
    return sorted(choices, key=lambda choice: choice["index"])


def make_requests(rng, server):
    """Each is a function that sends a request and gives its answer."""
    requests = []
    for index in range(DISTINCT_REQUESTS):
        sampling = {"temperature": 0}
        if index % 3:
            sampling = {"temperature": 1.2, "seed": index, "top_k": 50, "repetition_penalty": 1.2}
            sampling["frequency_penalty"] = 0.2
        pattern = "[a-zé ]{50,70}" if index % 4 == 0 else None
        if index >= 16:
            messages = [{"role": "user", "content": f"Question {index}"}]
            requests.append(partial(several_choices, server, index % 8 < 4, pattern, messages=messages, **sampling))
            continue
        request = {"prompt": rng.choices(range(3, 1000), k=rng.randint(1, 300)), "stop": [" the "], **sampling}
        if pattern:
            request |= {"regex": pattern, "ignore_eos": False}
        requests.append(partial(one_stream, server, protocol="http" if index % 2 else "grpc", **request))
    return requests


def requests_for_other_models(server):
    """Few are for the two on demand, or the clients would do nothing but wait for those."""
    requests = [partial(embeddings, server, [f"Text {index}" for index in range(count)]) for count in (1, 5, 200)]
    for model, protocol in (("tuned", "http"), ("tuned", "grpc"), ("a", "http"), ("b", "grpc")):
        requests.append(
            partial(one_stream, server, prompt="Once", protocol=protocol, model=model, seed=1, temperature=1)
        )
    return requests


class SeveralModels:
    """A chat model with an adapter, an embedder, two on demand that take turns, and one that reloads add and remove."""

    def __init__(self, path, chat, folder):
        other = checkpoints.make(folder / "other", "qwen3")
        self._file = ConfigFile(path)
        self._lasting = {
            "chat": {"id": chat, "adapters": {"tuned": adapters.make(chat, folder / "adapter")}},
            "embed": {"id": pooling.embedder(folder / "embedder"), "dtype": "float32"},
            "a": {"id": other, "load": "demand", "idle_timeout": 1},
            "b": {"id": other, "load": "demand", "idle_timeout": 1, "quantize": "int8"},
        }
        self._passing = {"passing": {"id": other}}
        self.has_all = False
        self.change("")

    def change(self, preamble):
        self.has_all = not self.has_all
        self._file.write(self._lasting | (self._passing if self.has_all else {}), preamble=preamble)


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
            send, expected = rng.choice(self._cases)
            try:
                answer = send()
            except Exception as error:
                answer = repr(error)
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


def wait_for_the_spare(server):
    """Until it is warm or has been used. On a busy machine, loads on demand take each one before it is warm."""
    loads = len(server.events("loading on demand"))

    def is_warm_or_used():
        is_warm = any(spare["phase"] == "waiting" for spare in server.status()["spares"])
        return is_warm or len(server.events("loading on demand")) > loads + 1

    server.wait(is_warm_or_used, "a spare to be warm, or to be taken for a load")


def settle(server):
    """Waits until all is well and quiet, then returns what the launcher and the router use."""

    def is_quiet():
        status = server.status()
        children = 3 + len(status["replicas"])  # the router, the helper, a spare and the shards
        has_reloaded = status["reload"] and status["reload"]["state"] == "done"
        is_unloading = any(model["name"] in ("a", "b") and model["state"] != "unloaded" for model in status["models"])
        has_command = any(command["state"] == "running" for command in status["commands"])
        if not has_reloaded or is_unloading or has_command:
            return False
        return len(server.processes()) == 1 + 2 * children and not server.zombies()  # with keepers

    server.wait_healthy()
    server.wait_spares()
    server.wait(is_quiet, "no orphans and no zombies")
    server.wait(lambda: not server.metric("launcher_request_memory_bytes"), "requests to give their memory back")
    launcher, router = (psutil.Process(server.status()[name]) for name in ("launcher_pid", "router_pid"))
    (journal,) = [entry for entry in os.scandir(f"/proc/{launcher.pid}/fd") if is_journal(entry)]
    wait_until(lambda: len(launcher.net_connections("tcp")) <= 3 + CLIENTS, "closed connections to be let go")
    descriptors = [each.num_fds() - len(each.net_connections("tcp")) for each in (launcher, router)]
    return Usage(*descriptors, journal.stat().st_blocks * 512, launcher.memory_info().rss)


def is_journal(entry):
    return os.path.exists(entry) and os.readlink(entry).startswith("/memfd:journal")


@pytest.mark.parametrize(
    ("replicas", "has_several_models"),
    [(1, False), (2, False), pytest.param(1, True, marks=pytest.mark.long)],
    ids=["one replica", "two replicas", "several models"],
)
def test_no_request_fails_and_nothing_leaks(launch, tiny, tmp_path, pytestconfig, capsys, replicas, has_several_models):
    rng = random.Random(pytestconfig.getoption("chaos_seed") * 10 + replicas + 2 * has_several_models)
    faults = pytestconfig.getoption("faults") // 3
    settings = {
        "shards.replicas": replicas,
        "shards.attention": "cpu",
        "shards.cpu_isa": ISAS[0],
        "server.max_request_memory": 1 << 30,
        "supervisor.spares": 1,
        "supervisor.max_restarts": 1000,
        "supervisor.stall_timeout": 2,
        "supervisor.startup_stall_timeout": 5,
    }
    model = checkpoints.copy(tiny, tmp_path / "model")
    config = tmp_path / "config.toml"
    config.touch()
    temporary_folder = tmp_path / "tmp"
    temporary_folder.mkdir()
    several = SeveralModels(config, model, tmp_path) if has_several_models else None
    options = {"model": None, "fault": SLOWLY + ROOM_FOR_ONE} if several else {"model": model, "fault": SLOWLY}
    server = launch(settings, arguments=[config], env={"TMPDIR": str(temporary_folder)}, **options)
    requests = make_requests(rng, server) + (requests_for_other_models(server) if several else [])
    with ThreadPoolExecutor(CLIENTS) as pool:
        answers = list(pool.map(lambda send: send(), requests))
    server.process.send_signal(signal.SIGHUP)  # the first reload makes a file that later ones use again
    before = settle(server)

    clients = Clients(server, list(zip(requests, answers, strict=True)))
    chaos = Chaos(server, rng, several.change if several else config.write_text, model, temporary_folder)
    hits = Counter()
    try:
        for count in range(1, faults + 1):
            hits[chaos.inject()] += 1
            if count % FAULTS_IN_A_BURST == 0:
                clients.wait_for_more(3)  # a request that ends resets the back-off
                chaos.lasting.close()
                server.wait_healthy()
                if rng.random() < 0.3:
                    wait_for_the_spare(server)
    finally:
        chaos.lasting.close()
        clients.stop()
    if several and not several.has_all:  # as at the start
        several.change("")
        server.process.send_signal(signal.SIGHUP)
        server.wait(lambda: server.status()["models"][-1]["name"] == "passing")
    after = settle(server)

    with capsys.disabled():
        print(f"\n{replicas} replicas: {faults} faults, {clients.finished} requests, {len(clients.wrong)} went wrong")
        print(f"loads on demand: {len(server.events('loading on demand'))}")
        print(f"before: {before}\nafter: {after}\n{dict(sorted(hits.items()))}")
    assert clients.wrong == []
    assert len(server.events("unloading")) > 2 or not several
    assert [each["summary"] for each in server.events("incident") if each["pid"] not in chaos.hit_pids] == []
    # With the instruction set forced, a SIGILL in a new generation's first start is meant to fail that reload.
    failed_reloads = [event["reason"] for event in server.events("reload failed; the old config stays")]
    assert [reason for reason in failed_reloads if "killed by SIGILL; gave up" not in reason] == []
    assert {replica["state"] for replica in server.status()["replicas"]} == {"ready"}
    assert after.launcher_descriptors == before.launcher_descriptors
    assert after.router_descriptors == before.router_descriptors
    assert after.journal_bytes < 100_000
    assert after.launcher_bytes - before.launcher_bytes < 12e6
