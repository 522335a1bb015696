"""Settles what a model's requests get where they say nothing."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from launcher.config.schema import ModelConfig, SamplingConfig
from shard_proto.v1.control_pb2 import RequestDefaults

# What a request gets without any defaults, for the parameters that generation_config.json may have.
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Settled(NamedTuple):
    defaults: RequestDefaults
    notes: list[str]


def settle_defaults(model: ModelConfig, generation_config: Mapping[str, Any], source: str) -> Settled:
    """`source` names the file that `generation_config` is from."""
    own, notes = _models_own_sampling(generation_config, source)
    sampling = {}
    if model.sampling:
        given = model.sampling.model_dump(exclude={"from_model"}, exclude_none=True)
        sampling = {**own, **given} if model.sampling.from_model else given
    elif own:
        notes.append(f'the model\'s own sampling defaults ({_listed(own)}) are not used; set model.sampling = "model"')
    if sampling:
        notes.append(f"sampling defaults: {_listed(sampling)}")
    defaults = RequestDefaults(
        aliases=model.aliases,
        sampling_json=json.dumps(sampling),
        template_kwargs_json=json.dumps(model.template_kwargs),
        separates_reasoning=model.reasoning == "separate",
    )
    return Settled(defaults, notes)


def _models_own_sampling(config: Mapping[str, Any], source: str) -> tuple[dict[str, Any], list[str]]:
    """With a note for each value that cannot be used."""
    own = {}
    notes = []
    for name, neutral in _NEUTRAL.items():
        if config.get(name) in (None, neutral):
            continue
        try:
            own[name] = getattr(SamplingConfig.model_validate({name: config[name]}), name)
        except ValidationError:
            notes.append(f"{name} = {config[name]!r} in {source} is no valid value, and is not used")
    return own, notes


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in values.items())
