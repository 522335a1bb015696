"""Puts a mistake in the config into words, and suggests what was meant."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import ErrorDetails

from launcher.config.schema import FILE_ONLY_SECTIONS, KEYS, Config, SamplingConfig, WorkerConfig
from launcher.wording import listed, nearest

_MAY_HOLD_SECRETS = ("api_key", "key", "env", "command")
_INNER_TABLES = {("model", "sampling"): list(SamplingConfig.model_fields), ("model", "shards"): KEYS["shards"]}
# What other servers call our settings, where the spelling would not lead to them.
_PEERS_NAMES = {
    "model": "model.id",
    "model_id": "model.id",
    "model_name": "model.id",
    "path": "model.id",
    "max_model_len": "model.max_context",
    "max_total_tokens": "model.max_context",
    "context_length": "model.max_context",
    "ctx_size": "model.max_context",
    "quantization": "model.quantize",
    "temperature": "model.sampling.temperature",
    "top_k": "model.sampling.top_k",
    "top_p": "model.sampling.top_p",
    "num_shard": "shards.tensor_parallel",
    "tp": "shards.tensor_parallel",
    "data_parallel_size": "shards.replicas",
    "max_num_seqs": "shards.max_batch_size",
    "max_num_batched_tokens": "shards.max_step_tokens",
    "gpu_memory_utilization": "shards.gpu_memory_fraction",
    "address": "server.host",
    "bind": "server.host",
    "listen": "server.host",
    "hostname": "server.host",
    "port": "server.http_port",
    "ssl_certfile": "server.tls_cert",
    "ssl_keyfile": "server.tls_key",
    "max_concurrent_requests": "server.max_queue",
}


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
            return f"unknown key {name}; {_suggest_in_table(path[-1], '.'.join(keys), _INNER_TABLES[keys])}"
    if error["type"] == "missing":
        return f"{name} is required"
    if error["type"] == "extra_forbidden":
        if len(keys) == 1 and isinstance(error["input"], dict | list):
            return f"unknown section {name}; {_suggest_section(name, error['input'])}"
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
    key = keys[-1].lower().replace("-", "_")
    own = {each: f"{section}.{each}" for each in KEYS[section]} if section else {}
    # A key may be in the wrong section, or have another server's name, unless its table is a thing of its own.
    others = {} if section in FILE_ONLY_SECTIONS else _full_names() | _PEERS_NAMES
    meant = key if key in others else nearest(key, own) or nearest(key, others, only_a_slip=bool(own))
    if meant:
        return f"did you mean {(others | own)[meant]}?"
    return f"the keys of {section} are {listed(list(own))}" if section else "docs/configuration.md lists the keys"


def _suggest_in_table(key: str, table: str, known: Sequence[str]) -> str:
    meant = nearest(key, known)
    return f"did you mean {table}.{meant}?" if meant else f"the keys of {table} are {listed(known)}"


def _suggest_section(name: str, content: object) -> str:
    """If the name gives no clue, a key in the section may."""
    meant = nearest(name, KEYS) or next((section for section in KEYS if name.lower().startswith(section)), None)
    if meant:
        return f"did you mean {_header(meant)}?"
    homes = _full_names() | _PEERS_NAMES
    for key in content if isinstance(content, dict) else ():
        if key in homes:
            return f"did you mean {homes[key]}?"
    return f"the sections are {listed([_header(section) for section in KEYS])}"


def _header(section: str) -> str:
    return f"[[{section}]]" if section in FILE_ONLY_SECTIONS else f"[{section}]"


def _full_names() -> dict[str, str]:
    """Maps each key to section.key. Of several sections that have a key, the first counts."""
    full_names: dict[str, str] = {}
    for section, keys in KEYS.items():
        for key in () if section in FILE_ONLY_SECTIONS else keys:
            full_names.setdefault(key, f"{section}.{key}")
    return full_names


def _assignment(name: str, value: Any) -> str:
    return f"{name} = {json.dumps(value, default=str, ensure_ascii=False)}"
