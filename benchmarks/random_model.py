"""Writes a checkpoint of random weights in the shapes of a real model: python -m benchmarks.random_model 1b DIR"""

import json
import sys
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tests.support import checkpoints, hardware

SHAPES = {"1b": hardware.LLAMA_1B, "8b": hardware.LLAMA_8B}
_PER_FILE = 16


def write(settings: dict[str, Any], folder: Path) -> int:
    """Returns the number of parameters."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes = list(hardware.tensor_shapes(settings).items())
    files = -(-len(shapes) // _PER_FILE)
    for number, start in zip(count(1), range(0, len(shapes), _PER_FILE)):
        tensors = {
            name: torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03) + (len(shape) == 1)
            for name, shape in shapes[start : start + _PER_FILE]
        }
        save_file(tensors, folder / f"model-{number:05}-of-{files:05}.safetensors")
    (folder / "config.json").write_text(
        json.dumps({**settings, "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5})
    )
    checkpoints.write_tokenizer(folder)
    return sum(torch.Size(shape).numel() for _, shape in shapes)


if __name__ == "__main__":
    print(f"{write(SHAPES[sys.argv[1]], Path(sys.argv[2])):,} parameters")
