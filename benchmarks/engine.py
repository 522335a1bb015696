"""What the engine and the sampler cost by themselves, on a model that costs nothing: python -m benchmarks.engine

Host time is measured on the path that a GPU takes: overlapped steps, replayed graphs and the `triton` back end. Its
tensors are on the CPU, and launching a kernel or a graph does nothing. So the driver's own time is not included.
"""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import random_model
from benchmarks.pairs import Pairs, take_turns
from launcher.supervisor.processes.children import child_environment
from shard import startup
from shard.engine.engine import Engine
from shard.engine.sequence import SequenceState
from shard.models.step import Step
from shard.runner.cuda_graphs import DecodeGraphs
from shard_proto.v1.engine_pb2 import Submit
from tests.support import hardware
from tests.support.local import Local, sampling

_VOCABULARY = 128_000
_CONTEXT = 4000
# Its attention has the 8B model's heads, so that cutting it into pieces takes as long.
_MODEL = hardware.shape("llama", 32, 32, 1, 32, 8, _VOCABULARY, 8192, head_dim=16)
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
_SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "plain": {},
    "top-p": {"top_p": 0.9},
    "top-k, top-p and min-p": {"top_k": 50, "top_p": 0.9, "min_p": 0.05},
    "penalties": _PENALTIES,
}
_SPREADS = {"flat": 0.1, "peaked": 4.0}  # the standard deviation of the logits
_TIMED_STEPS = 48
_PAIRS = 9

_requests = count(1)


def _settings(rows: int) -> dict[str, int]:
    return {
        "shards.max_batch_size": rows,
        "shards.max_step_tokens": 8192,
        "shards.cache_tokens": rows * 8192,
        "shards.speculate": 0,
    }


def _start_sequences(engine: Engine, rows: int, values: dict[str, Any]) -> None:
    """They share a prompt, as the choices of one call do, and have all begun to decode."""
    engine.clear()
    prompt = random.Random(0).choices(range(_VOCABULARY), k=_CONTEXT)
    for seed in range(rows):
        asked = sampling(**{"temperature": 1, **values}, seed=seed, max_tokens=4000, logprobs=None)
        engine.add(SequenceState(Submit(request=next(_requests), prompt=prompt, sampling=asked)))
    while not all(sequence.generated_count > 1 for sequence in engine.sequences.values()):
        engine.step()


def _seconds_per_step(engine: Engine) -> float:
    """The mean, so that the steps count in which pages fill up."""
    began = time.perf_counter()
    for _ in range(_TIMED_STEPS):
        engine.step().SerializeToString()
    return (time.perf_counter() - began) / _TIMED_STEPS


@contextmanager
def _a_gpu_that_takes_no_time() -> Iterator[None]:
    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        if kernel.__name__ == "choose_tokens":
            arguments[2].fill_(7)

    opened = startup._open
    replacements: dict[str, Callable[..., Any]] = {
        "triton.runtime.jit.JITFunction.run": launch,
        "shard.runner.cuda_device.open_device": lambda *_: torch.device("cpu"),
        "shard.startup._open": lambda *arguments: replace(opened(*arguments), dtype=torch.float32),
        "shard_kernels.self_test.self_test": lambda *_: None,
        "shard.runner.cuda_graphs.DecodeGraphs._compare_with_an_eager_step": lambda *_: None,
    }
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(patch(name, replacement))
        yield


def measure_host_time(model: Path) -> None:
    for rows in (1, 64, 256):
        with _a_gpu_that_takes_no_time():
            local = Local(model, _settings(rows), hardware.machine("H100"))
            runner = local.runner
            runner.graphs = DecodeGraphs(runner, runner.backend, record=lambda work: lambda: None)
            runner.graphs.capture_next()
            figures = []
            for name in ("greedy", "top-p", "penalties"):
                _start_sequences(local.engine, rows, _SAMPLINGS[name])
                seconds = median(_seconds_per_step(local.engine) for _ in range(_PAIRS))
                figures.append(f"{name} {1000 * seconds:.2f} ms")
        print(f"host time for a step of {rows} rows: {', '.join(figures)}")


def measure_sampling(model: Path, shape: str) -> None:
    """On the `cpu` back end. The model only writes out logits that were drawn beforehand."""
    rows = 32
    local = Local(model, _settings(rows))
    drawn = torch.randn(rows, _VOCABULARY) * _SPREADS[shape]
    logits = torch.empty_like(drawn)

    def forward(step: Step) -> torch.Tensor | None:
        wanted = len(step.tokens if step.logit_rows is None else step.logit_rows)
        return logits[:wanted].copy_(drawn[:wanted]) if wanted else None

    def steps_per_second(name: str) -> float:
        _start_sequences(local.engine, rows, _SAMPLINGS[name])
        return 1 / _seconds_per_step(local.engine)

    with patch.object(local.runner.model, "forward", forward):
        for name in _SAMPLINGS:
            if name == "plain":
                continue
            pairs = Pairs()
            for index in range(_PAIRS):
                pairs.add(*take_turns(index, partial(steps_per_second, name), partial(steps_per_second, "plain")))
            times = f"{1000 / median(pairs.ours):.2f} against {1000 / median(pairs.theirs):.2f} ms a step"
            print(f"{shape} logits, {name}: {pairs.median_ratio():.2f} of plain speed ({pairs.ratio_range()}), {times}")


def _enter_a_shards_environment() -> None:
    """It says how long torch's threads spin beside the sampler's. Torch reads that on import, so this starts over."""
    environment = child_environment({})
    if not environment.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, environment)


@torch.inference_mode()
def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder)
        random_model.write(_MODEL, model)
        measure_host_time(model)
        for shape in _SPREADS:
            measure_sampling(model, shape)


if __name__ == "__main__":
    _enter_a_shards_environment()
    main()
