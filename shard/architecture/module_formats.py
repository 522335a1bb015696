"""Finds the format of each module in a checkpoint that may be quantised, and judges the tensors that are left over."""

from collections.abc import Callable, Collection, Mapping

from shard.architecture.sharding import ONLY_RANK
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import matrices_of, whole_table
from shard.architecture.vision.tensors import vision_slices
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import StoredTensor
from shard.formats.base import WeightFormat
from shard.formats.choice import choose_format, has_codes
from shard.formats.declared import StoredModule
from shard.formats.floats import FLOATS

# How the names end of what quantisers save for rounded activations and caches, and for their own use.
_NEEDLESS = (
    *(f".{what}_scale" for what in ("input", "input_global", "activation", "output", "q", "k", "v", "kv", "prob")),
    *(f".{what}_zero_point" for what in ("input", "output", "weight", "q", "k", "v")),
    ".weight_shape",
)
# These scale a matrix's inputs, and its weights have been scaled to match. To ignore them would give wrong answers.
_INPUT_FACTORS = (".act.scales", ".pre_quant_scale")


def choose_formats(spec: ModelSpec, look_up: Callable[[str], StoredTensor | None]) -> dict[str, WeightFormat]:
    """Of the modules that are quantised. `look_up` takes the name that the family gives a tensor."""
    _refuse_quantised_tower(spec, look_up)
    matrices = {matrix.module: matrix for matrix in matrices_of(whole_table(spec))}
    formats = {name: choose_format(StoredModule(each, look_up), spec.quantization) for name, each in matrices.items()}
    distinct: dict[WeightFormat, WeightFormat] = {}  # equal formats become one object, which compares quickly
    return {name: distinct.setdefault(each, each) for name, each in formats.items() if each != FLOATS}


def unexplained(unused: Collection[str], found: Mapping[str, StoredTensor]) -> set[str]:
    """Those of a quantised checkpoint's unused tensors that are worth a note. Raises if one must not be ignored."""
    if factors := sorted(name for name in unused if name.endswith(_INPUT_FACTORS)):
        raise CheckpointError(
            f"this checkpoint scales its activations by tensors such as {factors[0]}, which is not supported; "
            'serve a GPTQ or FP8 version of the model, or its original weights with model.quantize = "int4"'
        )
    return {name for name in unused if not name.endswith(_NEEDLESS) and not _is_empty_bias(name, found[name])}


def _is_empty_bias(name: str, stored: StoredTensor) -> bool:
    """AutoGPTQ gives every module a bias."""
    return name.endswith(".bias") and not any(stored.read_start())


def _refuse_quantised_tower(spec: ModelSpec, look_up: Callable[[str], StoredTensor | None]) -> None:
    for each in vision_slices(spec, ONLY_RANK).values():
        module = each.tensor.removesuffix(".weight")
        if each.columns is not None and has_codes(module, look_up):
            raise CheckpointError(
                f"{module} is quantised, but only the decoder of a vision model may be; serve a checkpoint whose "
                "image encoder and projector have floats, or the original weights with model.quantize"
            )
