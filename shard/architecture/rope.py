"""Rotary frequencies from a config as transformers 4 or 5 writes it."""

import math
from collections.abc import Callable

from shard.architecture.spec import Rope
from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError

_Scaling = Callable[[ConfigJson, float, list[float]], tuple[list[float], float]]
"""(parameters, theta, plain frequencies) to (frequencies, magnitude)."""


def _plain(parameters: ConfigJson, theta: float, plain: list[float]) -> tuple[list[float], float]:
    return plain, 1.0


def _linear(parameters: ConfigJson, theta: float, plain: list[float]) -> tuple[list[float], float]:
    return [each / parameters.number("factor") for each in plain], 1.0


def _blend(plain: list[float], factor: float, kept: list[float]) -> list[float]:
    """Slows each frequency by `factor`, except for the share of it that is kept."""
    shares = (min(1.0, max(0.0, share)) for share in kept)
    return [each * (share + (1 - share) / factor) for each, share in zip(plain, shares, strict=True)]


def _llama3(parameters: ConfigJson, theta: float, plain: list[float]) -> tuple[list[float], float]:
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    trained = parameters.count("original_max_position_embeddings")
    turns = [trained * each / math.tau for each in plain]
    kept = [(each - low) / (high - low) if high > low else float(each > low) for each in turns]
    return _blend(plain, parameters.number("factor"), kept), 1.0


def _yarn(parameters: ConfigJson, theta: float, plain: list[float]) -> tuple[list[float], float]:
    trained = parameters.count("original_max_position_embeddings")
    factor = parameters.number("factor", parameters.count("max_position_embeddings") / trained)

    def index_turning(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * math.tau)) / math.log(theta)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = (index_turning(parameters.number("beta_fast", 32)), index_turning(parameters.number("beta_slow", 1)))
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    kept = [1 - (index - first) / ((last - first) or 0.001) for index in range(len(plain))]
    weights = parameters.number("mscale", 0), parameters.number("mscale_all_dim", 0)
    derived = magnitude(weights[0]) / magnitude(weights[1]) if all(weights) else magnitude(1)
    return _blend(plain, factor, kept), parameters.number("attention_factor", derived)


def _longrope(parameters: ConfigJson, theta: float, plain: list[float]) -> tuple[list[float], float]:
    trained, factors = parameters.count("original_max_position_embeddings"), parameters.get("short_factor")
    if (
        not isinstance(factors, list)
        or len(factors) != len(plain)
        or not all(type(each) in (int, float) and each > 0 for each in factors)
    ):
        raise CheckpointError(f"config.json needs a short_factor of {len(plain)} positive numbers for longrope")
    stretch = parameters.number("factor", parameters.count("max_position_embeddings") / trained)
    derived = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(max(trained, 2)))
    return [each / factor for each, factor in zip(plain, factors, strict=True)], parameters.number(
        "attention_factor", derived
    )


_SCALINGS: dict[str, _Scaling] = {
    "default": _plain,
    "linear": _linear,
    "dynamic": _plain,  # differs only past max_position_embeddings, where no request goes
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}


def read_rope(config: ConfigJson, head_dim: int, max_positions: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise CheckpointError(f"config.json has RoPE parameters that this family does not take: {given}")
    lengths = dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), max_positions)
    parameters = ConfigJson({**lengths, **config.values, "type": None, **given})
    kind = parameters.get("rope_type") or parameters.get("type", "default")
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise CheckpointError(f"RoPE type {kind!r} in config.json is not supported; these are: {', '.join(_SCALINGS)}")
    theta = parameters.number("rope_theta", 10000.0)
    if theta <= 1 or parameters.number("factor", 1) <= 0:
        raise CheckpointError("config.json needs a rope_theta above 1 and a positive RoPE factor")
    dim = int(head_dim * parameters.number("partial_rotary_factor", 1))
    if dim % 2 or not 0 < dim <= head_dim:
        raise CheckpointError(f"config.json rotates {dim} of a head's {head_dim} dimensions, which cannot be paired")
    frequencies, magnitude = _SCALINGS[kind](parameters, theta, [theta ** (-i / dim) for i in range(0, dim, 2)])
    if _SCALINGS[kind] is _longrope:  # past this length it switches factors, which would void all that is cached
        max_positions = parameters.count("original_max_position_embeddings")
    if kind == "yarn":  # Qwen's recipe leaves max_position_embeddings at the original length
        stretched = parameters.count("original_max_position_embeddings") * parameters.number("factor", 1)
        max_positions = max(max_positions, int(stretched))
    return Rope(tuple(frequencies), magnitude, max_positions)
