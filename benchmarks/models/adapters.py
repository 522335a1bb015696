"""Streams of four LoRA adapters beside as many of the base model: python -m benchmarks.models.adapters

Both sides go through one server over HTTP, in turns. The adapters have random weights on all linear layers, and are
stored in float32, as PEFT saves them. No prompt is sent twice, so nothing comes from the prefix cache.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from benchmarks import random_model
from benchmarks.pairs import Pairs, take_turns
from benchmarks.serving import DEFAULT_MODEL, serving
from tests.support import checkpoints, hardware
from tests.support.server import Server

_ADAPTERS = [f"adapter-{number}" for number in range(4)]
_BASE = "base"
_SPREAD = 0.01  # of the adapters' weights
_PROMPT_TOKENS = range(3, 1000)  # which every tokenizer here has
_LOADS = {"135m": (64, 7), "1b": (32, 5)}  # the tokens of each answer, and the pairs


def _write_adapter(model: Path, folder: Path, rank: int) -> None:
    tensors = {}
    for name, shape in hardware.tensor_shapes(json.loads((model / "config.json").read_text())).items():
        if name.endswith("_proj.weight"):
            outputs, inputs = shape
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = _SPREAD * torch.randn(rank, inputs)
            tensors[f"{module}.lora_B.weight"] = _SPREAD * torch.randn(outputs, rank)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))


def _tokens_per_second(server: Server, given: argparse.Namespace, tokens: int, names: Sequence[str]) -> float:
    """Of generated tokens, over the whole time of the requests. They sample, so that drafts help neither side."""

    def ask(name: str, _: int) -> int:
        prompt = random.choices(_PROMPT_TOKENS, k=given.prompt)
        asked = {"max_tokens": tokens, "ignore_eos": True, "temperature": 2}
        response = server.post("/v1/completions", model=name, prompt=prompt, **asked).raise_for_status()
        return int(response.json()["usage"]["completion_tokens"])

    began = time.perf_counter()
    with ThreadPoolExecutor(given.streams) as pool:
        generated = sum(pool.map(ask, cycle(names), range(given.streams)))
    return generated / (time.perf_counter() - began)


def _measure(size: str, folder: Path, given: argparse.Namespace) -> None:
    model = checkpoints.download(DEFAULT_MODEL) if size == "135m" else folder / "model"
    if size != "135m":
        random_model.write(random_model.SHAPES[size], model)
    for name in _ADAPTERS:
        _write_adapter(model, folder / name, given.rank)
    settings = {
        "model.served_name": _BASE,
        "model.adapters": json.dumps({name: str(folder / name) for name in _ADAPTERS}),
        "model.quantize": given.quantize,
        "model.max_context": 4096,
        "supervisor.spares": 0,
    }
    tokens, pair_count = _LOADS[size]
    with serving(model, settings) as server:
        _tokens_per_second(server, given, 2, _ADAPTERS)  # which loads them
        runs = [partial(_tokens_per_second, server, given, tokens, names) for names in (_ADAPTERS, [_BASE])]
        pairs = Pairs()
        for index in range(pair_count):
            pairs.add(*take_turns(index, *runs))
        assert len(server.events("adapter loaded")) >= min(len(_ADAPTERS), given.streams), "no adapter was used"
    print(
        f"{size}, {given.streams} streams over {len(_ADAPTERS)} adapters of rank {given.rank}: "
        f"{pairs.median_ratio():.2f} of the base model's speed ({pairs.ratio_range()}), "
        f"{median(pairs.ours):.1f} against {median(pairs.theirs):.1f} tokens/s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.adapters", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=_LOADS, default=list(_LOADS))
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=32, help="tokens in each prompt")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantize", default="none", help="a value of model.quantize")
    given = parser.parse_args()
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as folder:
            _measure(size, Path(folder), given)


if __name__ == "__main__":
    main()
