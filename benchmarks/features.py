"""Prefix reuse, speculation and scaling, on the real model: python -m benchmarks.features [SECTION ...]"""

import random
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.pairs import Pairs, take_turns
from benchmarks.serving import DEFAULT_MODEL, longest_gap, serving
from launcher.bench.load import Target, Workload
from tests.support.server import Server


class _Task(NamedTuple):
    request: str
    temperature: float


class _TimedAnswer(NamedTuple):
    seconds: float
    tokens: list[int]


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
    "copy and edit": _Task(f"Rename the function to report. Reply with the whole code.\n\n```python\n{_CODE}```", 0),
    "essay, greedy": _Task("Explain how the tides work.", 0),
    "story, sampled": _Task("Write a story about a lighthouse.", 0.8),
}
_TASK_ROUNDS = 8
_TASK_TOKENS = 160

_PREFIX_ROUNDS = 5
_HISTORY_TOKENS = 1000
_QUESTION_TOKENS = 20

_CLIENT_COUNTS = (16, 160)
_CLIENT_TOKENS = 32
_LONG_PROMPT_TOKENS = (1000, 8000)
_BYSTANDER_TOKENS = 4000  # enough to outlast the longest prompt

_ORDINARY_TOKEN_IDS = range(300, 1000)


def _serving(settings: Mapping[str, object]) -> AbstractContextManager[Server]:
    """It has no spare, whose imports would take a core from the first measurements."""
    return serving(DEFAULT_MODEL, {"shards.device": "cpu", "supervisor.spares": 0, **settings})


def _random_tokens(count: int) -> list[int]:
    return random.choices(_ORDINARY_TOKEN_IDS, k=count)


def _timed_answer(server: Server, prompt: object, **parameters: object) -> _TimedAnswer:
    began = time.perf_counter()
    tokens = server.client.generate(prompt, **parameters).token_ids
    return _TimedAnswer(time.perf_counter() - began, tokens)


def prefix() -> None:
    """How much sooner a conversation's second turn begins, since the first is in the prefix cache."""
    first_turns = []
    second_turns = []
    with _serving({}) as server:
        for _ in range(_PREFIX_ROUNDS):
            history = _random_tokens(_HISTORY_TOKENS)
            first = _timed_answer(server, history, max_tokens=1)
            conversation = history + first.tokens + _random_tokens(_QUESTION_TOKENS)
            second = _timed_answer(server, conversation, max_tokens=1)
            first_turns.append(first.seconds)
            second_turns.append(second.seconds)
    cold = median(first_turns)
    warm = median(second_turns)
    print(
        f"first token after {_HISTORY_TOKENS:,} tokens: {cold:.2f} s; "
        f"in the next turn {warm:.3f} s, {cold / warm:.0f}x sooner"
    )


def speculation() -> None:
    """How much faster each task is with drafts than without."""
    uncached = {"shards.prefix_cache_tokens": 0}
    with _serving({**uncached, "shards.speculate": 0}) as plain, _serving(uncached) as drafting:
        for name, task in _TASKS.items():
            seconds = _time_task(task, plain, drafting)
            print(f"{name}: {seconds.median_ratio():.2f}x as fast, prefill included ({seconds.ratio_range()})")


def _time_task(task: _Task, plain: Server, drafting: Server) -> Pairs:
    messages = [{"role": "user", "content": task.request}]
    seconds = Pairs()
    for index in range(_TASK_ROUNDS):
        ask = partial(_timed_answer, prompt=messages, max_tokens=_TASK_TOKENS, temperature=task.temperature, seed=index)
        without_drafts, with_drafts = take_turns(index, partial(ask, plain), partial(ask, drafting))
        if without_drafts.tokens != with_drafts.tokens:
            sys.exit("speculation changed the output")
        seconds.add(without_drafts.seconds, with_drafts.seconds)
    return seconds


def scaling() -> None:
    """Whether throughput holds with many clients, and whether a stream goes on beside a long prompt."""
    with _serving({"shards.speculate": 0}) as server:
        for clients in _CLIENT_COUNTS:
            _measure_clients(server, clients)
        for length in _LONG_PROMPT_TOKENS:
            _measure_long_prompt(server, length)


def _measure_clients(server: Server, clients: int) -> None:
    workload = Workload(clients, requests=clients, input_tokens=_CLIENT_TOKENS, output_tokens=_CLIENT_TOKENS)
    figures = Target(server.url, None, None).run(workload, workload.prompts(random.Random()))
    rate = figures.output_tokens_per_second
    print(f"{clients} clients, {_CLIENT_TOKENS} tokens in and {_CLIENT_TOKENS} out: {rate:.0f} tokens/s")


def _measure_long_prompt(server: Server, length: int) -> None:
    bystander = server.client.stream("Once", max_tokens=_BYSTANDER_TOKENS, ignore_eos=True)
    arrivals = []
    with closing(bystander), ThreadPoolExecutor(1) as thread:
        next(bystander)
        long_request = thread.submit(_timed_answer, server, _random_tokens(length), max_tokens=1)
        while not long_request.done():
            next(bystander)
            arrivals.append(time.perf_counter())
    seconds = long_request.result().seconds
    print(f"a prompt of {length} tokens: {seconds:.1f} s; another stream's longest gap: {longest_gap(arrivals):.2f} s")


def main(names: list[str]) -> None:
    sections = {"prefix": prefix, "speculation": speculation, "scaling": scaling}
    for name in names:
        if name not in sections:
            sys.exit(f"there is no section {name}; the sections are {', '.join(sections)}")
    for name in names or sections:
        sections[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
