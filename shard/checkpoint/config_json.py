"""Reads a checkpoint's JSON files, naming the file and key when something is off."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from shard.checkpoint.bad_downloads import describe_bad_download
from shard.checkpoint.errors import CheckpointError


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """A file that is absent and not required counts as empty."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if not required:
            return {}
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        problem = describe_bad_download(path) or f"is not valid JSON: {error}"
        raise CheckpointError(f"{path} {problem}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return content


def decoder_sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Where a key about the language model may stand: at the top, or in that model's own section."""
    sections = (config, config.get("text_config"), config.get("llm_config"))
    return [section for section in sections if isinstance(section, Mapping)]


class ConfigJson:
    """Typed access to config.json. A null counts as absent, and a key without a default is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigJson":
        """Fills in the keys that are absent. Here a null stays, since it often means "off"."""
        return ConfigJson({**defaults, **self.values})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str) -> "ConfigJson":
        return ConfigJson(self._checked(key, None, "an object", (dict,)))

    def optional_section(self, key: str) -> "ConfigJson":
        return self.section(key) if self.get(key) else ConfigJson({})

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._checked(key, default, "a positive integer", (int,), lambda value: value > 0))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, "a number", (int, float), math.isfinite))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._checked(key, default, "true or false", (bool,)))

    def choice(self, key: str, default: str, meanings: Mapping[str, str]) -> str:
        expected = f"one of {', '.join(meanings)}"
        chosen = self._checked(key, default, expected, (str,), lambda value: value in meanings)
        return meanings[chosen]

    def require(self, key: str, value: str) -> None:
        """For a key of which only the default is supported."""
        self.choice(key, value, {value: value})

    def _checked(
        self,
        key: str,
        default: Any,
        expected: str,
        types: tuple[type, ...],
        is_valid: Callable[[Any], bool] = lambda _: True,
    ) -> Any:
        value = self.get(key, default)
        if value is None:
            raise CheckpointError(f"config.json lacks {key}")
        # The type is compared exactly, because isinstance() takes true for an integer.
        if type(value) not in types or not is_valid(value):
            raise CheckpointError(f"config.json has {key} = {json.dumps(value)}, which should be {expected}")
        return value
