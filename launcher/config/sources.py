"""Merges the file, the environment and the flags into a Config, and says where each mistake was made."""

import difflib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from launcher.config.credentials import with_credentials
from launcher.config.file import ConfigFile
from launcher.config.schema import Config
from launcher.errors import StartError

_ENVIRONMENT_PREFIX = "LAUNCHER_"
_KEYS = {name: list(field.annotation.model_fields) for name, field in Config.model_fields.items()}  # type: ignore[union-attr]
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
        if isinstance(values.setdefault(section, {}), dict):
            values[section][key], origins[section, key] = value, origin
        if section not in _KEYS:
            origins[section,] = origin
    for name, value, origin in fallbacks:
        section, _, key = name.partition(".")
        if isinstance(values.setdefault(section, {}), dict) and key not in values[section]:
            values[section][key], origins[section, key] = value, origin

    if isinstance(values["model"], dict) and isinstance(given := values["model"].get("id"), str) and given.strip():
        values["model"].setdefault("served_name", given)
    for section, key in ((section, key) for section, keys in _PATHS.items() for key in keys):
        if isinstance(values.get(section), dict) and isinstance(values[section].get(key), str):
            base = file.path.parent if file and (section, key) not in origins else Path()
            values[section][key] = _resolve(values[section][key].strip(), base, may_be_hub_id=key == "id")
    try:
        return with_credentials(Config.model_validate(values))
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            keys = tuple(map(str, error["loc"][:2]))
            origin = origins.get(keys) or (file.where(keys) if file else "")
            problems.append(f"{origin}: {_describe(keys, error)}".removeprefix(": "))
        raise StartError(*problems) from None


def _from_environment(environment: Mapping[str, str]) -> list[Override]:
    # Kubernetes sets LAUNCHER_PORT and the like for a service of that name; ours all have two underscores.
    return [
        (name.removeprefix(_ENVIRONMENT_PREFIX).lower().replace("__", ".", 1), value, name)
        for name, value in sorted(environment.items())
        if name.startswith(_ENVIRONMENT_PREFIX) and "__" in name and value
    ]


def full_name(key: str) -> str:
    """section.key, for a key that is given without its section."""
    if sections := [section for section, known in _KEYS.items() if key in known]:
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
        return f"{name} is required: set it in the config file, or pass --model"
    if error["type"] == "extra_forbidden":
        kind = "section" if len(keys) == 1 and isinstance(error["input"], dict | list) else "key"
        return f"unknown {kind} {name}; {_suggest(keys, kind)}"
    if error["type"] == "model_type":
        return f"{name} should be a table: write [{name}] above its keys"
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable to")[0]
    if "api_key" in keys:
        return f"{name}: {reason}"
    return f"{name} = {json.dumps(error['input'], default=str, ensure_ascii=False)}: {reason}"


def _suggest(keys: tuple[str, ...], kind: str) -> str:
    word = keys[-1].lower().replace("-", "_")
    if kind == "section":
        names = {section: f"[{section}]" for section in _KEYS}
    else:
        names = {key: f"{section}.{key}" for section, known in _KEYS.items() for key in known}
    nearby = list(names) if len(keys) == 1 else _KEYS[keys[0]]
    nearest = word if word in names else difflib.get_close_matches(word, nearby, n=1, cutoff=0)[0]
    return f"did you mean {names[nearest]}?"
