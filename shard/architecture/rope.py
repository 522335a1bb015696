"""Rotary position embeddings (RoPE): the frequencies, from a config as transformers 4 or 5 writes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each pair of rotated dimensions
    magnitude: float  # multiplies the cosines and sines
    max_positions: int
    # For each frequency, whether it turns by a token's time (0), or its row (1) or column (2) in an image.
    axes: tuple[int, ...] = ()
    # Whether a pair is half a head apart, even though only the first pairs turn. Otherwise all that turn come first.
    spans_the_head: bool = False


class _Scaled(NamedTuple):
    frequencies: list[float]
    magnitude: float = 1.0


_Scaling = Callable[[ConfigJson, float, list[float]], _Scaled]
"""Takes the RoPE parameters, theta, and the frequencies without scaling."""


def _unscaled(parameters: ConfigJson, theta: float, plain: list[float]) -> _Scaled:
    return _Scaled(plain)


def _linear(parameters: ConfigJson, theta: float, plain: list[float]) -> _Scaled:
    factor = parameters.number("factor")
    return _Scaled([frequency / factor for frequency in plain])


def _proportional(parameters: ConfigJson, theta: float, plain: list[float]) -> _Scaled:
    """`read_rope` gives it the first frequencies of a whole head."""
    factor = parameters.number("factor", 1)
    return _Scaled([frequency / factor for frequency in plain])


def _blend(plain: list[float], factor: float, kept: list[float]) -> list[float]:
    """Slows each frequency by `factor`, except for the fraction of it that is kept, which counts from 0 to 1."""
    fractions = (min(1.0, max(0.0, fraction)) for fraction in kept)
    return [
        frequency * (fraction + (1 - fraction) / factor) for frequency, fraction in zip(plain, fractions, strict=True)
    ]


def _llama3(parameters: ConfigJson, theta: float, plain: list[float]) -> _Scaled:
    """A frequency is kept by how often it turns within the length that the model was trained on."""
    low = parameters.number("low_freq_factor")
    high = parameters.number("high_freq_factor")
    trained_length = parameters.count("original_max_position_embeddings")
    turns = [trained_length * frequency / math.tau for frequency in plain]
    kept = [(each - low) / (high - low) if high > low else float(each > low) for each in turns]
    return _Scaled(_blend(plain, parameters.number("factor"), kept))


def _yarn(parameters: ConfigJson, theta: float, plain: list[float]) -> _Scaled:
    """Fast frequencies are kept and slow ones are scaled, with a linear ramp between two indices."""
    trained_length = parameters.count("original_max_position_embeddings")
    factor = parameters.number("factor", parameters.count("max_position_embeddings") / trained_length)

    def index_that_turns(turns: float) -> float:
        return len(plain) * math.log(trained_length / (turns * math.tau)) / math.log(theta)

    ramp_start = index_that_turns(parameters.number("beta_fast", 32))
    ramp_end = index_that_turns(parameters.number("beta_slow", 1))
    if parameters.flag("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * len(plain) - 1)
    ramp_length = (ramp_end - ramp_start) or 0.001
    kept = [1 - (index - ramp_start) / ramp_length for index in range(len(plain))]

    magnitude = parameters.number("attention_factor", _yarn_magnitude(parameters, factor))
    return _Scaled(_blend(plain, factor, kept), magnitude)


def _yarn_magnitude(parameters: ConfigJson, factor: float) -> float:
    mscale = parameters.number("mscale", 0)
    mscale_all_dim = parameters.number("mscale_all_dim", 0)
    if mscale and mscale_all_dim:
        return _mscale(factor, mscale) / _mscale(factor, mscale_all_dim)
    return _mscale(factor, 1)


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def yarn_score_factor(config: ConfigJson, max_positions: int) -> float:
    """By how much DeepSeek's YaRN multiplies attention's scores, in the dimensions that are not rotated too."""
    parameters = rope_parameters(config, max_positions)
    return _mscale(parameters.number("factor", 1), parameters.number("mscale_all_dim", 0)) ** 2


def _longrope(parameters: ConfigJson, theta: float, plain: list[float]) -> _Scaled:
    """Only its short factors: see `_max_positions`."""
    trained_length = parameters.count("original_max_position_embeddings")
    factors = parameters.get("short_factor")
    is_complete = isinstance(factors, list) and len(factors) == len(plain)
    if not is_complete or not all(type(each) in (int, float) and each > 0 for each in factors):
        raise CheckpointError(f"config.json needs a short_factor of {len(plain)} positive numbers for longrope")
    frequencies = [frequency / factor for frequency, factor in zip(plain, factors, strict=True)]

    stretch = parameters.number("factor", parameters.count("max_position_embeddings") / trained_length)
    magnitude = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(max(trained_length, 2)))
    return _Scaled(frequencies, parameters.number("attention_factor", magnitude))


_SCALINGS: dict[str, _Scaling] = {
    "default": _unscaled,
    "mrope": _unscaled,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _unscaled,  # it differs only past max_position_embeddings, where no request goes
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}


def read_rope(config: ConfigJson, head_dim: int, max_positions: int) -> Rope:
    parameters = rope_parameters(config, max_positions)
    kind = parameters.get("rope_type") or parameters.get("type", "default")
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise CheckpointError(f"RoPE type {kind!r} in config.json is not supported; these are: {', '.join(_SCALINGS)}")

    theta = parameters.number("rope_theta", 10000.0)
    if theta <= 1 or parameters.number("factor", 1) <= 0:
        raise CheckpointError("config.json needs a rope_theta above 1 and a positive RoPE factor")

    rotated = int(head_dim * parameters.number("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise CheckpointError(
            f"config.json rotates {rotated} of a head's {head_dim} dimensions, which cannot be paired"
        )

    scaling = _SCALINGS[kind]
    spans_the_head = scaling is _proportional
    span = head_dim if spans_the_head else rotated
    plain = [theta ** (-index / span) for index in range(0, rotated, 2)]
    frequencies, magnitude = scaling(parameters, theta, plain)
    reach = _max_positions(scaling, parameters, max_positions)
    return Rope(tuple(frequencies), magnitude, reach, spans_the_head=spans_the_head)


def with_image_axes(rope: Rope, config: ConfigJson, default_sections: list[int], *, interleaved: bool) -> Rope:
    """Qwen's multimodal RoPE shares the frequencies out among the three axes, in runs or in turn."""
    sections = rope_parameters(config, rope.max_positions).get("mrope_section", default_sections)
    pairs = len(rope.frequencies)
    is_valid = isinstance(sections, list) and len(sections) == 3 and all(type(each) is int for each in sections)
    if not is_valid or (not interleaved and sum(sections) != pairs):
        raise CheckpointError(f"config.json has mrope_section = {sections}, but needs 3 numbers that add up to {pairs}")
    if interleaved:
        axes = [index % 3 if index // 3 < sections[index % 3] else 0 for index in range(pairs)]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return replace(rope, axes=tuple(axes))


def rope_parameters(config: ConfigJson, max_positions: int) -> ConfigJson:
    """A nested RoPE key overrides one at the top of the config, and a missing length is the model's own."""
    nested = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise CheckpointError(f"config.json has RoPE parameters that this family does not take: {nested}")
    lengths = {"max_position_embeddings": max_positions, "original_max_position_embeddings": max_positions}
    top_level = {**config.values, "type": None}  # a `type` at the top is not about RoPE
    return ConfigJson({**lengths, **top_level, **nested})


def _max_positions(scaling: _Scaling, parameters: ConfigJson, configured: int) -> int:
    if scaling is _longrope:  # past this length it switches to its long factors, which would void all that is cached
        return parameters.count("original_max_position_embeddings")
    if scaling is _yarn:  # Qwen's recipe leaves max_position_embeddings at the original length
        stretched = parameters.count("original_max_position_embeddings") * parameters.number("factor", 1)
        return max(configured, int(stretched))
    return configured
