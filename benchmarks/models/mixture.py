"""One stream of a mixture beside a dense model with the same active weights: python -m benchmarks.models.mixture

Both have random weights, and run on the CPU in this process. They have only a few of the real model's layers, and a
small vocabulary, so that the head does not hide the difference between them.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import random_model
from benchmarks.pairs import Pairs, take_turns
from shard.engine.engine import Engine
from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import Submit
from tests.support import hardware
from tests.support.local import Local, sampling

_VOCABULARY = 4096
_PROMPT = 256  # long enough to choose nearly every expert, whose pages are then mapped
_TIMED_STEPS = 24
_PAIRS = 15
_CONTEXT = 1024
_SETTINGS = {"model.dtype": "auto", "shards.cache_tokens": _CONTEXT, "shards.speculate": 0}


def _mixture(hidden: int, layers: int, heads: tuple[int, int, int], experts: tuple[int, int, int]) -> dict[str, Any]:
    """Takes the query heads, the KV heads and their size, and the experts, the chosen ones and their size."""
    query_heads, kv_heads, head_dim = heads
    count, chosen, size = experts
    shape = hardware.shape("qwen3_moe", hidden, chosen * size, layers, query_heads, kv_heads, _VOCABULARY, _CONTEXT)
    routing = {"num_experts": count, "num_experts_per_tok": chosen, "norm_topk_prob": True}
    return {**shape, **routing, "head_dim": head_dim, "moe_intermediate_size": size}


_MIXTURES = {
    "small": _mixture(1024, 24, heads=(16, 8, 64), experts=(32, 8, 512)),  # the sizes of Granite 3.1 1B-A400M
    "large": _mixture(2048, 4, heads=(32, 4, 128), experts=(128, 8, 768)),  # those of Qwen3-30B-A3B
}


def _start_stream(model: Path, quantize: str) -> Engine:
    """It samples, since a greedy stream of a random model soon repeats one token, and so one choice of experts."""
    engine: Engine = Local(model, {**_SETTINGS, "model.quantize": quantize}).engine
    prompt = random.Random(0).choices(range(_VOCABULARY), k=_PROMPT)
    room = _CONTEXT - _PROMPT
    asked = sampling(temperature=2, min_tokens=room, max_tokens=room, logprobs=None)
    sequence = SequenceState(Submit(request=1, prompt=prompt, sampling=asked))
    engine.add(sequence)
    while sequence.generated_count < _TIMED_STEPS:
        engine.step()
    return engine


def _tokens_per_second(engine: Engine) -> float:
    began = time.perf_counter()
    tokens = sum(len(engine.step().tokens) for _ in range(_TIMED_STEPS))
    return tokens / (time.perf_counter() - began)


def _measure(name: str, folder: Path, quantizations: list[str]) -> None:
    mixture = _MIXTURES[name]
    random_model.write(mixture, folder / "mixture")
    random_model.write({**mixture, "model_type": "qwen3"}, folder / "dense")
    for quantize in quantizations:
        runs = [partial(_tokens_per_second, _start_stream(folder / kind, quantize)) for kind in ("mixture", "dense")]
        pairs = Pairs()
        for index in range(_PAIRS):
            pairs.add(*take_turns(index, *runs))
        print(
            f"{name} mixture, quantize = {quantize}: {pairs.median_ratio():.2f} of the dense model's speed "
            f"({pairs.ratio_range()}), {median(pairs.ours):.1f} against {median(pairs.theirs):.1f} tokens/s",
            flush=True,
        )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.mixture", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_MIXTURES, default=list(_MIXTURES))
    parser.add_argument("--quantize", nargs="+", default=["none", "int4"], help="values of model.quantize")
    given = parser.parse_args()
    for name in given.sizes:
        with tempfile.TemporaryDirectory() as folder:
            _measure(name, Path(folder), given.quantize)


if __name__ == "__main__":
    main()
