"""Prefix reuse, speculation and scaling, on the real model: python -m benchmarks.features [SECTION ...]"""

import random
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

from launcher.bench.load import Target, Workload
from tests.support.checkpoints import SMOL
from tests.support.server import Server

_CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order.status != "paid":
            continue
        customer = order.customer.name
        totals[customer] = totals.get(customer, 0) + order.amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    lines = []
    for position, (customer, amount) in enumerate(ranked, start=1):
        lines.append(f"{position:3}. {customer:30} {amount:10.2f}")
    return "\\n".join(lines)
"""
_TASKS = {
    "copy and edit": {"content": f"Rename the function to report. Reply with the whole code.\n\n```python\n{_CODE}```"},
    "essay, greedy": {"content": "Explain how the tides work."},
    "story, sampled": {"content": "Write a story about a lighthouse.", "temperature": 0.8},
}


@contextmanager
def _serving(settings: dict[str, object]) -> Iterator[Server]:
    settings = {"shards.threads": None, **settings}
    with tempfile.TemporaryDirectory() as folder, closing(Server(SMOL, Path(folder), settings, quiet=True)) as server:
        yield server.wait_ready()


def _timed(server: Server, prompt: object, **parameters: object) -> tuple[float, list[int]]:
    began = time.perf_counter()
    tokens = server.client.generate(prompt, **parameters).token_ids
    return time.perf_counter() - began, tokens


def prefix() -> None:
    pairs = []
    with _serving({}) as server:
        for _ in range(5):
            history, question = random.choices(range(300, 1000), k=1000), random.choices(range(300, 1000), k=20)
            cold, answer = _timed(server, history, max_tokens=1)
            pairs.append((cold, _timed(server, history + answer + question, max_tokens=1)[0]))
    cold, warm = map(median, zip(*pairs, strict=True))
    print(f"first token after 1,000 tokens: {cold:.2f} s; in the next turn {warm:.3f} s, {cold / warm:.0f}x sooner")


def speculation() -> None:
    uncached = {"shards.prefix_cache_tokens": 0}
    with _serving({**uncached, "shards.speculate": 0}) as plain, _serving(uncached) as drafting:
        for name, task in _TASKS.items():
            ratios = []
            for index in range(8):
                asked = {"max_tokens": 160, "temperature": task.get("temperature", 0), "seed": index}
                order = (plain, drafting)[:: -1 if index % 2 else 1]
                results = {
                    each: _timed(each, [{"role": "user", "content": task["content"]}], **asked) for each in order
                }
                if results[plain][1] != results[drafting][1]:
                    raise SystemExit("speculation changed the output")
                ratios.append(results[plain][0] / results[drafting][0])
            print(f"{name}: {median(ratios):.2f}x as fast, prefill included ({min(ratios):.2f} to {max(ratios):.2f})")


def scaling() -> None:
    with _serving({"shards.speculate": 0}) as server:
        target = Target(server.url, None, None)
        for clients in (16, 160):
            workload = Workload(clients, clients, 32, 32)
            rate = target.run(workload, workload.prompts(random.Random())).output_tokens_per_second
            print(f"{clients} clients, 32 tokens in and 32 out: {rate:.0f} tokens/s")
        for length in (1000, 8000):
            stream, arrivals = server.client.stream("Once", max_tokens=4000, ignore_eos=True), []
            next(stream)
            prompt, began = random.choices(range(300, 1000), k=length), time.perf_counter()
            (long := threading.Thread(target=server.client.generate, args=[prompt], kwargs={"max_tokens": 1})).start()
            while long.is_alive():
                next(stream)
                arrivals.append(time.perf_counter())
            stream.close()
            gap = max(later - earlier for earlier, later in pairwise(arrivals))
            print(
                f"a prompt of {length} tokens: {arrivals[-1] - began:.1f} s; another stream's longest gap: {gap:.2f} s"
            )


if __name__ == "__main__":
    for section in (prefix, speculation, scaling):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
