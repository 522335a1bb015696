"""Writes a checkpoint of random weights in the shapes of a real model: python -m benchmarks.random_model 1b DIR"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tests.support import checkpoints, hardware

SHAPES = {"1b": hardware.LLAMA_1B, "8b": hardware.LLAMA_8B}
_TENSORS_PER_FILE = 16  # only one file's tensors are in memory at a time
_LARGEST_WEIGHT = 0.03


def _random_tensor(shape: tuple[int, ...], device: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
    is_norm_weight = len(shape) == 1
    if is_norm_weight:
        tensor += 1
    return tensor.cpu()


def write(model_config: dict[str, Any], folder: Path, device: str = "cpu") -> int:
    """Returns the number of parameters. They are drawn on that device."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes: dict[str, tuple[int, ...]] = hardware.tensor_shapes(model_config)
    names = list(shapes)
    file_count = math.ceil(len(names) / _TENSORS_PER_FILE)
    for index in range(file_count):
        start = index * _TENSORS_PER_FILE
        tensors = {name: _random_tensor(shapes[name], device) for name in names[start : start + _TENSORS_PER_FILE]}
        save_file(tensors, folder / f"model-{index + 1:05}-of-{file_count:05}.safetensors")

    config_json = {**model_config, "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config_json))
    checkpoints.write_tokenizer(folder)
    return sum(math.prod(shape) for shape in shapes.values())


def main(size: str, folder: str) -> None:
    parameters = write(SHAPES[size], Path(folder))
    print(f"{parameters:,} parameters")


if __name__ == "__main__":
    main(*sys.argv[1:])
