"""Chooses a module's format, among those that config.json declares, by its tensors."""

from collections.abc import Callable

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.stored import FLOAT_TYPES, StoredTensor
from shard.formats.base import WeightFormat
from shard.formats.declared import DeclaredFormat, Quantization, StoredModule
from shard.formats.floats import FLOATS

_CODES = (".qweight", ".weight_packed", "_blocks")  # what stands in place of ".weight"
_SCALES = (".scales", ".weight_scale", ".weight_scale_inv", "_scales")


def choose_format(module: StoredModule, quantization: Quantization | None) -> WeightFormat:
    """If none fits, it is the nearest, so that comparing the tensors with it names the true flaw."""
    declared = quantization.formats if quantization else ()
    has_scales = any(map(module.find, _SCALES))
    if not has_codes(module.matrix.module, module.look_up) and not (has_scales and declared):
        return FLOATS
    if not declared:
        raise CheckpointError(
            f"the weights of {module.matrix.module} are quantised, but config.json has no quantization_config that "
            "says how; use the config.json that was saved with them, and any quantize_config.json or "
            "hf_quant_config.json"
        )
    nearest = min((each.fitted(module) for each in declared), key=lambda each: _distance(each, module))
    flaws, _ = _distance(nearest, module)
    return nearest if flaws else nearest.inspected(module)


def has_codes(module: str, look_up: Callable[[str], StoredTensor | None]) -> bool:
    if weight := look_up(f"{module}.weight"):
        return weight.dtype not in FLOAT_TYPES
    return any(look_up(module + suffix) for suffix in _CODES)


def _distance(weight_format: DeclaredFormat, module: StoredModule) -> tuple[int, int]:
    """How many tensors do not fit. Of two formats that fit, the one that explains more tensors is nearer."""
    expected = weight_format.stored_tensors(module.matrix).values()
    flaws = 0
    for each in expected:
        stored = module.look_up(each.name)
        if stored is None or stored.shape != each.shape or stored.dtype not in each.dtypes:
            flaws += 1
    return flaws, -len(expected)
