"""Matches the tensors of an adapter's file with the matrices of its model. Each tensor must have a use."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from shard.adapters.peft_config import CONFIG_FILE, MERGE_IT, PeftConfig
from shard.adapters.targets import Target, Targets
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.safetensors_file import read_header
from shard.checkpoint.stored import FLOAT_TYPES, ITEM_SIZES, StoredTensor

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # PEFT prefers the first too
CHUNK_BYTES = 4 << 20  # of the file, between two signs of progress

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<factor>[AB])(?:\.default)?\.weight")
_OF_AN_EMBEDDING = re.compile(r"\.lora_embedding_[AB]")
_MOST_SHOWN = 3


class Term(NamedTuple):
    """The matrix becomes W + scale * B A."""

    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float


def read_terms(weights: Path, targets: Targets) -> dict[str, Term]:
    """By the model's names for its modules. The config is beside the weights."""
    config = PeftConfig(weights.parent)
    flaws: dict[str, list[str]] = {}  # for each, the modules or tensors that have it
    factors: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in read_header(weights).items():
        if found := _FACTOR.fullmatch(name):
            factors.setdefault(found["module"], {})[found["factor"]] = tensor
        else:
            what = "a term for the embedding" if _OF_AN_EMBEDDING.search(name) else "a tensor that is no LoRA term"
            flaws.setdefault(f"it has {what}, which is not supported; {MERGE_IT}", []).append(name)

    terms: dict[str, Term] = {}
    for module, pair in factors.items():
        target = targets.find(module)
        flaw = _flaw_of_pair(pair, config.rank(module))
        if not flaw and (target is None or target.obstacle) and _is_zero(pair["B"]):
            continue  # it was never trained, as in the vision tower of a model that saw only text
        flaw = flaw or _flaw_of_fit(pair, target, targets, terms)
        if flaw:
            flaws.setdefault(flaw, []).append(module)
        elif target:
            terms[target.matrix.module] = Term(pair["A"], pair["B"], config.scale(module))

    if flaws:
        raise CheckpointError(*(f"{_some_of(names)}: {flaw}" for flaw, names in flaws.items()))
    if not terms:
        raise CheckpointError(f"{weights} has no LoRA term for this model; check which model it was trained on")
    return terms


def start_digest(terms: Mapping[str, Term]) -> "hashlib._Hash":
    """With the file's bytes after it, this tells all that the adapter computes."""
    layout = [
        (module, scale, [(each.dtype, each.shape, each.strides, each.offset) for each in (a, b)])
        for module, (a, b, scale) in terms.items()
    ]
    return hashlib.sha256(repr(layout).encode())


def chunks_of(weights: Path) -> Iterator[bytes]:
    try:
        with weights.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise CheckpointError(f"{weights} cannot be read: {error.strerror}") from None


def _flaw_of_pair(pair: Mapping[str, StoredTensor], rank: float) -> str:
    if len(pair) < 2:
        return "it has only one of lora_A and lora_B; save the adapter again"
    a = pair["A"]
    b = pair["B"]
    if a.dtype not in FLOAT_TYPES or b.dtype not in FLOAT_TYPES:
        return f"its term has the types {a.dtype} and {b.dtype}, and only floats are supported"
    if len(a.shape) < 2 or len(b.shape) < 2 or 0 in (*a.shape, *b.shape):
        return "its term is empty, as when training with sharded weights did not gather them; save the adapter again"
    if not a.shape[0] == b.shape[1] == rank:
        return f"its tensors lack the rank {rank:g} that {CONFIG_FILE} gives; take both files from one training run"
    return ""


def _flaw_of_fit(
    pair: Mapping[str, StoredTensor], target: Target | None, targets: Targets, earlier: Mapping[str, Term]
) -> str:
    if target is None and targets.is_gguf:
        return "the GGUF file has no such matrix that takes an adapter; serve the checkpoint that it was trained on"
    if target is None:
        return (
            "the language model has no such matrix; serve the model that the adapter was trained on, "
            f"or if this is part of its vision tower or its experts, {MERGE_IT}"
        )
    if target.obstacle:
        return f"a term for {target.obstacle} is not supported; {MERGE_IT}"
    matrix = target.matrix
    shape = [pair["B"].shape[0], *pair["A"].shape[1:]]
    if shape != [matrix.outputs, matrix.inputs] or len(pair["B"].shape) != 2:
        return (
            f"its term is for a matrix of shape {shape}, but the model's has {[matrix.outputs, matrix.inputs]}; "
            "serve the model that the adapter was trained on"
        )
    return "it has a second term for this matrix; save one adapter alone" if matrix.module in earlier else ""


def _is_zero(tensor: StoredTensor) -> bool:
    content = tensor.read_start(tensor.span * ITEM_SIZES[tensor.dtype])
    return content.count(0) == len(content)


def _some_of(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_MOST_SHOWN]))
    return shown if len(names) <= _MOST_SHOWN else f"{shown} and {len(names) - _MOST_SHOWN} more"
