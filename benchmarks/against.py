"""This checkout's launcher beside another, such as a release's: python -m benchmarks.against LAUNCHER [--model MODEL]

It sees both only from outside, and runs one server at a time. It exits with status 1 if any answer differs.
"""

import argparse
import random
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.pairs import Pairs, take_turns
from benchmarks.serving import DEFAULT_MODEL, recover_from_kill, serving, text_without_kill, tree_megabytes
from launcher.bench.figures import Figures
from launcher.bench.load import Target, Workload
from tests.support.server import LAUNCHER, Server

_PERSON_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_ANSWER_TOKENS = 32
# The requests whose tokens are compared. The prompts are plain text, so a model needs no chat template.
_REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"prompt": "Red, green, blue. Red, green, blue. The tides rise because", "temperature": 0},
    "temperature": {"prompt": "The lighthouse keeper", "temperature": 0.9, "seed": 1},
    "top-p and top-k with penalties": {
        "prompt": "A list of rivers and the towns on them:",
        "temperature": 1.1,
        "top_p": 0.9,
        "top_k": 40,
        "repetition_penalty": 1.2,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
        "seed": 2,
    },
    "JSON schema": {"prompt": "A person, as JSON: ", "json_schema": _PERSON_SCHEMA, "temperature": 0.8, "seed": 3},
}
_ALL_AT_ONCE = "all of those at once"

_ONE_STREAM = Workload(concurrency=1, requests=1, input_tokens=4, output_tokens=128)
_MANY_STREAMS = Workload(concurrency=16, requests=16, input_tokens=4, output_tokens=48)
_PREFILL = Workload(concurrency=1, requests=2, input_tokens=512, output_tokens=1)
_KILLS = 3

# Greedy answers to random prompts repeat themselves, so with drafts a decode rate would mostly measure those.
_TIMED_SETTINGS = {"shards.speculate": 0}

# For each kind of request, the tokens of each of its answers.
Answers = dict[str, list[list[int]]]


class Run(NamedTuple):
    answers: Answers
    figures: dict[str, float]
    exact_recoveries: int  # how many of the killed streams had the text of an undisturbed one


@dataclass(frozen=True)
class Side:
    launcher: str
    model: str

    def first_answers(self) -> Answers:
        """An untimed run with the default settings. It also downloads the model and warms the file cache."""
        with self._serving({}, {}) as server:
            return _collect_answers(server)

    def run(self) -> Run:
        began = time.time()
        # Offline, the start does not depend on how soon the hub answers.
        with self._serving(_TIMED_SETTINGS, {"HF_HUB_OFFLINE": "1"}) as server:
            ready = datetime.fromisoformat(server.wait_event("ready")["timestamp"]).timestamp()
            figures = {"start to ready, s": ready - began}
            answers = _collect_answers(server)

            server.wait_spares()  # until then, the spare's imports take a core
            figures["decode, 1 stream, tokens/s"] = _load(server, _ONE_STREAM).output_tokens_per_second
            figures["decode, 16 streams, tokens/s"] = _load(server, _MANY_STREAMS).output_tokens_per_second
            figures["prefill, tokens/s"] = _load(server, _PREFILL).input_tokens_per_second
            figures["memory of the tree (PSS), MB"] = tree_megabytes(server)

            undisturbed = text_without_kill(server)
            recoveries = [recover_from_kill(server) for _ in range(_KILLS)]
            figures["pause after a SIGKILL, ms"] = 1000 * median(recovery.pause for recovery in recoveries)
            exact_recoveries = sum(recovery.text == undisturbed for recovery in recoveries)
        return Run(answers, figures, exact_recoveries)

    def _serving(self, settings: Mapping[str, object], variables: Mapping[str, str]) -> AbstractContextManager[Server]:
        # Neither PYTHONPATH nor the working directory may lead the other launcher to this checkout's modules.
        environment = {**variables, "PYTHONPATH": ""}
        return serving(self.model, settings, executable=self.launcher, env=environment, cwd="/")


def _collect_answers(server: Server) -> Answers:
    client = server.client

    def tokens_for(request: dict[str, Any]) -> list[int]:
        return list(client.generate(**request, max_tokens=_ANSWER_TOKENS).token_ids)

    answers = {name: [tokens_for(request)] for name, request in _REQUESTS.items()}
    with ThreadPoolExecutor(len(_REQUESTS)) as threads:
        answers[_ALL_AT_ONCE] = list(threads.map(tokens_for, _REQUESTS.values()))
    return answers


def _load(server: Server, workload: Workload) -> Figures:
    """Every server gets the same prompts. Each workload has its own, so none finds another's in the prefix cache."""
    prompts = workload.prompts(random.Random(repr(workload)))
    return Target(server.url, None, None).run(workload, prompts)


def _report_figures(runs: list[tuple[Run, Run]]) -> None:
    figures: defaultdict[str, Pairs] = defaultdict(Pairs)
    for ours, theirs in runs:
        for name, value in ours.figures.items():
            figures[name].add(value, theirs.figures[name])

    print(f"{'median':30} {'this':>9} {'other':>9}  this / other (range)")
    for name, pairs in figures.items():
        medians = f"{median(pairs.ours):9.2f} {median(pairs.theirs):9.2f}"
        print(f"{name:30} {medians}  {pairs.median_ratio():.3f} ({pairs.ratio_range()})")


def _report_answers(answers: list[tuple[Answers, Answers]]) -> bool:
    """Returns whether the two sides agreed every time."""
    all_identical = True
    for name in (*_REQUESTS, _ALL_AT_ONCE):
        differing = [(ours[name], theirs[name]) for ours, theirs in answers if ours[name] != theirs[name]]
        print(f"tokens, {name}: identical in {len(answers) - len(differing)} of {len(answers)} comparisons")
        if differing:
            all_identical = False
            our_tokens, their_tokens = differing[0]
            print(f"  this:  {our_tokens}")
            print(f"  other: {their_tokens}")
    return all_identical


def _report_recoveries(runs: list[tuple[Run, Run]]) -> bool:
    """Returns whether every killed stream kept its text."""
    kills = _KILLS * len(runs)
    our_count = sum(ours.exact_recoveries for ours, _ in runs)
    their_count = sum(theirs.exact_recoveries for _, theirs in runs)
    print(f"text unchanged by a SIGKILL: this {our_count} of {kills}, other {their_count} of {kills}")
    return our_count == kills and their_count == kills


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("launcher", help="the other `launcher` executable")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder (default: %(default)s)")
    parser.add_argument("--pairs", type=int, default=9, help="how many runs of each (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    executable = shutil.which(arguments.launcher)
    if executable is None:
        parser.error(f"{arguments.launcher} is not an executable")

    # The servers run in another directory.
    arguments.launcher = str(Path(executable).absolute())
    if Path(arguments.model).is_dir():
        arguments.model = str(Path(arguments.model).absolute())
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    ours = Side(LAUNCHER[0], arguments.model)
    theirs = Side(arguments.launcher, arguments.model)
    print(f"this: {ours.launcher}\nother: {theirs.launcher}\nmodel: {arguments.model}", flush=True)

    answers = [(ours.first_answers(), theirs.first_answers())]
    runs = []
    for index in range(arguments.pairs):
        began = time.monotonic()
        our_run, their_run = take_turns(index, ours.run, theirs.run)
        runs.append((our_run, their_run))
        answers.append((our_run.answers, their_run.answers))
        print(f"pair {index + 1} of {arguments.pairs} took {time.monotonic() - began:.0f} s", file=sys.stderr)

    _report_figures(runs)
    answers_identical = _report_answers(answers)
    recoveries_exact = _report_recoveries(runs)
    if not (answers_identical and recoveries_exact):
        sys.exit(1)


if __name__ == "__main__":
    main()
