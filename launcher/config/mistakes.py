"""Puts a mistake in the config into words, and suggests what was meant."""

import difflib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import ErrorDetails

from launcher.config.schema import FILE_ONLY_SECTIONS, KEYS, Config, SamplingConfig, WorkerConfig

_MAY_HOLD_SECRETS = ("api_key", "key", "env", "command")
_INNER_TABLES = {("model", "sampling"): list(SamplingConfig.model_fields), ("model", "shards"): KEYS["shards"]}


def located(where: str, problem: str) -> str:
    return f"{where}: {problem}" if where else problem


def position(error: ErrorDetails) -> tuple[tuple[str, ...], int]:
    """The section and key of an error as the user wrote them, and which of several [[tables]] it is in."""
    location = error["loc"]
    names = _names_in(error)
    if len(location) > 1 and isinstance(location[1], int):
        return names[:2], location[1]
    return names[:2], 0


def _names_in(error: ErrorDetails) -> tuple[str, ...]:
    return tuple(part for part in error["loc"] if isinstance(part, str))


def describe(keys: tuple[str, ...], error: ErrorDetails) -> str:
    name = ".".join(keys)
    if keys in _INNER_TABLES and len(path := _names_in(error)) > len(keys):
        name = ".".join(path[: len(keys) + 1])
        if error["type"] == "extra_forbidden":
            meant = _nearest(_normalised(path[-1]), _INNER_TABLES[keys])
            return f"unknown key {name}; did you mean {'.'.join(keys)}.{meant}?"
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
    if config.cluster.ray_address and any(config.only(model).shards.gpus != "auto" for model in config.models):
        yield "shards.gpus cannot be set in a cluster, where Ray hands out the GPUs"
    if config.cluster.ray_address and any(model.adapters for model in config.models):
        yield "model.adapters cannot be used in a cluster; merge the adapter into its model, and serve that"
    if config.cluster.ray_address and len(config.models) > 1:
        for model in config.models:
            if config.only(model).shards.replicas == "auto":
                yield f"model {model.name} needs shards.replicas, or it would take the whole cluster from the others"
    yield from _names_given_twice(config)
    for model in config.models:
        if model.idle_timeout is not None and model.load != "demand":
            yield f'model {model.name} has idle_timeout, which needs load = "demand"'
    for worker in config.worker:
        yield from _mistakes_in_routing(worker)


def _names_given_twice(config: Config) -> Iterator[str]:
    """A request names one thing, and /status does too."""
    owners: defaultdict[str, list[str]] = defaultdict(list)
    for model in config.models:
        for name in model.names:
            owners[name].append(f"model {model.id}")
        for name in model.adapters:
            owners[name].append(f"an adapter of {model.name}")
    for worker in config.routed_workers:
        for name in dict.fromkeys([worker.name, *worker.serves]):
            owners[name].append(f"worker {worker.name}")
    for name, named in owners.items():
        if len(named) > 1:
            yield f"{name!r} is the name of {' and of '.join(named)}; give each its own, as with model.served_name"


def _mistakes_in_routing(worker: WorkerConfig) -> Iterator[str]:
    if worker.url and not _is_plain_url(worker.url):
        yield f"worker {worker.name} has a url that should be only a host, and perhaps a port and a path"
    if bool(worker.url) != bool(worker.serves):
        yield f"worker {worker.name} needs both url and serves, so that requests can be passed to it"
    elif worker.load == "demand" and not worker.serves:
        yield f'worker {worker.name} has load = "demand", which needs url and serves'
    if worker.idle_timeout is not None and worker.load != "demand":
        yield f'worker {worker.name} has idle_timeout, which needs load = "demand"'


def _is_plain_url(url: str) -> bool:
    """A user and a query would not be sent."""
    try:
        parts = urlsplit(url)
        has_address = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return has_address and "@" not in parts.netloc and not parts.query and not parts.fragment


def suggest_key(keys: tuple[str, ...]) -> str:
    """`keys` is an unknown key, after its section if it was given in one."""
    section = keys[0] if len(keys) > 1 else None
    full_names = _full_names([section] if section in FILE_ONLY_SECTIONS else list(KEYS))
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
