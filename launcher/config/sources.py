"""Merges the file, the environment and the flags into a Config, and says where each mistake was made."""

import difflib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from launcher.config.credentials import with_credentials
from launcher.config.file import ConfigFile
from launcher.config.schema import SECTIONS, Config
from launcher.errors import StartError

_ENVIRONMENT_PREFIX = "LAUNCHER_"
_KEYS = {name: list(section.model_fields) for name, section in SECTIONS.items()}
_PATHS = {"model": ("id", "chat_template"), "server": ("api_key_file", "tls_cert", "tls_key")}

Override = tuple[str, Any, str]
"""section.key, the value, and where it was given."""


def load_config(
    path: Path | None,
    overrides: Sequence[Override] = (),
    environment: Mapping[str, str] = os.environ,
    fallbacks: Sequence[Override] = (),
) -> Config:
    """`overrides` beat the environment and the file; `fallbacks` count only where all three are silent."""
    file = ConfigFile(Path(os.path.expanduser(path))) if path else None
    values: dict[str, Any] = {"model": {}, **(file.values if file else {})}
    origins: dict[tuple[str, ...], str] = {}
    for name, value, origin in [*_from_environment(environment), *overrides]:
        section, _, key = name.partition(".")
        if section == "worker":
            raise StartError(f"{origin}: workers can be set only in the config file")
        if isinstance(values.setdefault(section, {}), dict):
            values[section][key], origins[section, key] = value, origin
        if section not in _KEYS:
            origins[section,] = origin
    # Variables such as MODEL_ID and PORT, beside workers alone, are meant for those.
    for name, value, origin in fallbacks if values["model"] or not values.get("worker") else ():
        section, _, key = name.partition(".")
        if isinstance(values.setdefault(section, {}), dict) and key not in values[section]:
            values[section][key], origins[section, key] = value, origin

    if isinstance(values["model"], dict) and isinstance(given := values["model"].get("id"), str) and given.strip():
        values["model"].setdefault("served_name", given)
    for section, key in ((section, key) for section, keys in _PATHS.items() for key in keys):
        if isinstance(values.get(section), dict) and isinstance(values[section].get(key), str):
            base = file.path.parent if file and (section, key) not in origins else Path()
            values[section][key] = _resolve(values[section][key].strip(), base, may_be_hub_id=key == "id")
    if isinstance(values.get("cluster"), dict):
        values["cluster"].setdefault("ray_address", "auto")
    for worker in values["worker"] if isinstance(values.get("worker"), list) and file else ():
        if isinstance(worker, dict) and isinstance(cwd := worker.get("cwd", "."), str) and file:
            worker["cwd"] = _resolve(cwd.strip(), file.path.parent, may_be_hub_id=False)

    problems = []
    wants_model = values["model"] or not values.get("worker") or "cluster" in values
    if wants_model and isinstance(values["model"], dict) and values["model"].get("id") is None:
        where = f"{file.where(('model',))}: " if file else ""
        problems.append(f"{where}model.id is required: set it in the config file, or pass --model")
    try:
        config = Config.model_validate(values)
        problems += _contradictions(config)
    except ValidationError as invalid:
        for error in invalid.errors():
            keys, index = tuple(part for part in error["loc"] if isinstance(part, str))[:2], error["loc"][1:2]
            table = index[0] if index and isinstance(index[0], int) else 0
            origin = origins.get(keys) or (file.where(keys, table) if file else "")
            problems.append(f"{origin}: {_describe(keys, error)}".removeprefix(": "))
    if problems:
        raise StartError(*problems)
    return with_credentials(config)


def _contradictions(config: Config) -> Iterator[str]:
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


def _from_environment(environment: Mapping[str, str]) -> list[Override]:
    # Kubernetes sets LAUNCHER_PORT and the like for a service of that name; ours all have two underscores.
    return [
        (name.removeprefix(_ENVIRONMENT_PREFIX).lower().replace("__", ".", 1), value, name)
        for name, value in sorted(environment.items())
        if name.startswith(_ENVIRONMENT_PREFIX) and "__" in name and value
    ]


def full_name(key: str) -> str:
    """section.key, for a key that is given without its section."""
    if sections := [section for section, known in _KEYS.items() if key in known and section != "worker"]:
        return f"{sections[0]}.{key}"
    raise StartError(f"unknown setting {key}; {_suggest((key,), 'key')}")


def _resolve(value: str, base: Path, *, may_be_hub_id: bool) -> str:
    path = base / os.path.expanduser(value)  # Path.expanduser raises for an unknown user
    looks_like_hub_id = not value.startswith(("/", ".", "~")) and value.count("/") <= 1
    if not value or (may_be_hub_id and looks_like_hub_id and not os.path.exists(path)):
        return value
    return str(path.absolute())


def _describe(keys: tuple[str, ...], error: ErrorDetails) -> str:
    name = ".".join(keys)
    if error["type"] == "missing":
        return f"{name} is required"
    if error["type"] == "extra_forbidden":
        kind = "section" if len(keys) == 1 and isinstance(error["input"], dict | list) else "key"
        return f"unknown {kind} {name}; {_suggest(keys, kind)}"
    if keys == ("worker",):
        return "worker should be a list of tables: write [[worker]] above the keys of each"
    if error["type"] == "model_type":
        return f"{name} should be a table: write [{name}] above its keys"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
    if keys[-1] in ("api_key", "env", "command"):  # they may hold secrets
        return f"{name}: {reason}"
    return f"{name} = {json.dumps(error['input'], default=str, ensure_ascii=False)}: {reason}"


def _suggest(keys: tuple[str, ...], kind: str) -> str:
    word = keys[-1].lower().replace("-", "_")
    if kind == "section":
        names = {section: f"[{section}]" for section in _KEYS}
    else:
        names = {key: f"{section}.{key}" for section, known in reversed(_KEYS.items()) for key in known}
    nearby = list(names) if len(keys) == 1 else _KEYS[keys[0]]
    if keys[0] == "worker" and len(keys) > 1:
        names = {key: f"worker.{key}" for key in nearby}
    nearest = word if word in names else difflib.get_close_matches(word, nearby, n=1, cutoff=0)[0]
    return f"did you mean {names[nearest]}?"
