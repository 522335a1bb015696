"""Puts a mistake in the config into words, and suggests what was meant."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import ErrorDetails

from launcher.config.schema import KEYS, Config, SamplingConfig

_MAY_HOLD_SECRETS = ("api_key", "env", "command")


def located(where: str, problem: str) -> str:
    return f"{where}: {problem}" if where else problem


def position(error: ErrorDetails) -> tuple[tuple[str, ...], int]:
    """The section and key of an error as the user wrote them, and which of several [[tables]] it is in."""
    location = error["loc"]
    names = tuple(part for part in location if isinstance(part, str))
    if len(location) > 1 and isinstance(location[1], int):
        return names[:2], location[1]
    return names[:2], 0


def describe(keys: tuple[str, ...], error: ErrorDetails) -> str:
    name = ".".join(keys)
    if keys == ("model", "sampling") and len(error["loc"]) > len(keys):
        name = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            meant = _nearest(_normalised(str(error["loc"][-1])), list(SamplingConfig.model_fields))
            return f"unknown key {name}; did you mean model.sampling.{meant}?"
    if error["type"] == "missing":
        return f"{name} is required"
    if error["type"] == "extra_forbidden":
        if len(keys) == 1 and isinstance(error["input"], dict | list):
            return f"unknown section {name}; did you mean [{_nearest(_normalised(name), list(KEYS))}]?"
        return f"unknown key {name}; {suggest_key(keys)}"
    if keys == ("worker",):
        return "worker should be a list of tables: write [[worker]] above the keys of each"
    if error["type"] == "model_type":
        return f"{name} should be a table: write [{name}] above its keys"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    reason = reason.partition(", unable to")[0]
    if keys[-1] in _MAY_HOLD_SECRETS:
        return f"{name}: {reason}"
    return f"{_assignment(name, error['input'])}: {reason}"


def describe_conflict(old_name: str, old_value: Any, name: str, value: Any) -> str:
    return (
        f"{_assignment(old_name, old_value)} contradicts {_assignment(name, value)}; "
        f"they are two names for one setting, so keep only {name}"
    )


def contradictions(config: Config) -> Iterator[str]:
    """Finds the settings that are valid alone and cannot hold together."""
    for name, count in Counter(worker.name for worker in config.worker).items():
        if count > 1:
            yield f"{count} workers are named {name}"
    for worker in config.worker:
        if worker.gpus is not None and "CUDA_VISIBLE_DEVICES" in worker.env:
            yield f"worker {worker.name} has both gpus and env.CUDA_VISIBLE_DEVICES; keep gpus"
    if config.cluster.ray_address == "local":
        yield "cluster.ray_address must name a running cluster; start one with `ray start --head`"
    if config.cluster.ray_address and config.shards.gpus != "auto":
        yield "shards.gpus cannot be set in a cluster, where Ray hands out the GPUs"


def suggest_key(keys: tuple[str, ...]) -> str:
    """`keys` is an unknown key, after its section if it was given in one."""
    section = keys[0] if len(keys) > 1 else None
    full_names = _full_names(["worker"] if section == "worker" else list(KEYS))
    key = _normalised(keys[-1])
    if key not in full_names:  # Otherwise the key is right, and its section is wrong.
        key = _nearest(key, KEYS[section] if section else list(full_names))
    return f"did you mean {full_names[key]}?"


def _full_names(sections: Sequence[str]) -> dict[str, str]:
    """Maps each key to section.key. Of several sections that have a key, the first counts."""
    full_names: dict[str, str] = {}
    for section in sections:
        for key in KEYS[section]:
            full_names.setdefault(key, f"{section}.{key}")
    return full_names


def _normalised(word: str) -> str:
    return word.lower().replace("-", "_")


def _nearest(word: str, candidates: Sequence[str]) -> str:
    return difflib.get_close_matches(word, candidates, n=1, cutoff=0)[0]


def _assignment(name: str, value: Any) -> str:
    return f"{name} = {json.dumps(value, default=str, ensure_ascii=False)}"
