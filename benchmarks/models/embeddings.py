"""Embedding through HTTP beside sentence-transformers in this process: python -m benchmarks.models.embeddings

The texts have from 4 to 160 words, and most are short. The library gets all of them in one call, which lets it sort
them by length, with whichever batch size it is fastest at. Our side includes the `openai` client's own work.
"""

import argparse
import math
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy
import openai
import psutil
from numpy.typing import NDArray
from sentence_transformers import SentenceTransformer

from benchmarks.pairs import Pairs
from benchmarks.serving import serving
from tests.support.server import Server

Vectors = NDArray[numpy.float32]

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SOURCE = Path(__file__).parents[2] / "tests" / "support" / "acts.txt"
_FEWEST_WORDS = 4
_MOST_WORDS = 160
_BATCH_SIZES = (8, 16, 32, 64)
_TEXTS_OF_A_REQUEST = 32
_CLIENTS = 4


def _cut_texts(count: int) -> list[str]:
    words = _SOURCE.read_text().split()
    chance = random.Random(0)
    texts = []
    for _ in range(count):
        length = round(math.exp(chance.uniform(math.log(_FEWEST_WORDS), math.log(_MOST_WORDS))))
        start = chance.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def _in_one_request(client: openai.OpenAI, model: str, texts: Sequence[str]) -> Vectors:
    response = client.embeddings.create(model=model, input=list(texts), extra_body={"truncate": True})
    return numpy.array([each.embedding for each in response.data], numpy.float32)


def _in_small_requests(client: openai.OpenAI, model: str, texts: Sequence[str]) -> Vectors:
    batches = [texts[start : start + _TEXTS_OF_A_REQUEST] for start in range(0, len(texts), _TEXTS_OF_A_REQUEST)]
    with ThreadPoolExecutor(_CLIENTS) as pool:
        return numpy.concatenate(list(pool.map(partial(_in_one_request, client, model), batches)))


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _cpu_seconds(server: Server) -> dict[str, float]:
    """By role. The helper's include those of its forks, living or ended."""
    status = server.status()
    pids = {"router": status["router_pid"], "helper": status["helper_pid"], "shard": server.shard()["pid"]}
    seconds = {}
    for role, pid in pids.items():
        process = psutil.Process(pid)
        all_times = [each.cpu_times() for each in (process, *process.children())]
        seconds[role] = sum(each.user + each.system + each.children_user + each.children_system for each in all_times)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.embeddings", description=__doc__)
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--dtypes", nargs="+", default=["auto", "float32"], help="values of model.dtype")
    given = parser.parse_args()
    texts = _cut_texts(given.texts)

    library = SentenceTransformer(given.model, device="cpu")
    expected = library.encode(texts)  # which also warms it up
    batch_size = min(_BATCH_SIZES, key=lambda size: _seconds(partial(library.encode, texts, batch_size=size)))
    tokens = int(library.preprocess(texts)["attention_mask"].sum())
    print(f"{len(texts)} texts with {tokens} tokens; the library is fastest in batches of {batch_size}", flush=True)

    with ExitStack() as stack:
        servers: dict[str, Server] = {}
        runs: dict[str, Callable[[], Vectors]] = {}
        for dtype in given.dtypes:
            settings = {"model.dtype": dtype, "shards.device": "cpu", "supervisor.spares": 0}
            server = stack.enter_context(serving(given.model, settings))
            servers[dtype] = server
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            one = partial(_in_one_request, client, given.model, texts)
            runs[f"dtype = {dtype}, one request"] = one
            small = f"dtype = {dtype}, requests of {_TEXTS_OF_A_REQUEST} from {_CLIENTS} clients"
            runs[small] = partial(_in_small_requests, client, given.model, texts)
            print(f"dtype = {dtype}: a number differs by at most {abs(one() - expected).max():.1e}", flush=True)

        cpu_before = {dtype: _cpu_seconds(server) for dtype, server in servers.items()}
        pairs = {name: Pairs() for name in runs}
        for index in range(given.pairs):  # the library runs in the middle of each round, and ours change sides
            order = list(runs)
            if index % 2:
                order.reverse()
            ours = {name: _seconds(runs[name]) for name in order[: len(order) // 2]}
            theirs = _seconds(partial(library.encode, texts, batch_size=batch_size))
            ours |= {name: _seconds(runs[name]) for name in order[len(order) // 2 :]}
            for name, seconds in ours.items():
                pairs[name].add(len(texts) / seconds, len(texts) / theirs)

        for name, each in pairs.items():
            print(
                f"{name}: {each.median_ratio():.2f} of the library's speed ({each.ratio_range()}), "
                f"{median(each.ours):.0f} against {median(each.theirs):.0f} texts/s"
            )
        for dtype, server in servers.items():
            used = {role: seconds - cpu_before[dtype][role] for role, seconds in _cpu_seconds(server).items()}
            shares = ", ".join(f"{role} {seconds / sum(used.values()):.1%}" for role, seconds in used.items())
            print(f"dtype = {dtype}, shares of the server's processor time: {shares}")


if __name__ == "__main__":
    main()
