"""Merges the file, the environment and the flags into a Config, and says where each mistake was made."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from launcher.config import mistakes
from launcher.config.credentials import with_credentials
from launcher.config.file import ConfigFile
from launcher.config.keys import mistakes_in_key, model_grants, names_given_twice
from launcher.config.schema import FILE_ONLY_SECTIONS, KEYS, OLD_NAMES, Config
from launcher.config.values import Adapters, fold_case
from launcher.errors import StartError

_ENVIRONMENT_PREFIX = "LAUNCHER_"
_ADAPTERS = TypeAdapter[dict[str, str]](Adapters)
_PATH_KEYS = (
    ("supervisor", "state_dir"),
    ("model", "id"),
    ("model", "chat_template"),
    ("server", "api_key_file"),
    ("server", "tls_cert"),
    ("server", "tls_key"),
    ("key", "key_file"),
)

Override = tuple[str, Any, str]
"""A setting from outside the file: section.key, the value, and the flag or variable that gave it."""


def load_config(
    path: Path | None,
    overrides: Sequence[Override] = (),
    environment: Mapping[str, str] = os.environ,
    fallbacks: Sequence[Override] = (),
) -> Config:
    """`overrides` beat the environment, which beats the file. `fallbacks` count only where all three are silent."""
    file = ConfigFile(Path(os.path.expanduser(path))) if path else None
    raw = _RawConfig(file)
    raw.override(_from_environment(environment))
    raw.override(overrides)
    raw.fall_back_on(fallbacks)
    raw.fill_in_dependent_defaults()
    raw.resolve_paths()
    return with_credentials(raw.validate())


def full_name(key: str) -> str:
    """Gives section.key for a key that was given without its section."""
    for section, known in KEYS.items():
        if key in known and section not in FILE_ONLY_SECTIONS:
            return f"{section}.{key}"
    raise StartError(f"unknown setting {key}; {mistakes.suggest_key((key,))}")


class _RawConfig:
    """The settings as the user wrote them. Until `validate`, any value or table may be of the wrong type."""

    def __init__(self, file: ConfigFile | None) -> None:
        self._file = file
        # Between two sources, a table holds a setting under one name at most: the one that its last source used.
        self._values: dict[str, Any] = {"model": {}}
        # The flag or variable behind each key that did not come from the file, and behind each unknown section.
        self._origins: dict[tuple[str, ...], str] = {}
        self._problems: list[str] = []
        if file:
            self._values.update(file.values)
            self._unwrap_only_model()
            self._keep_one_name_of_each_setting()

    def override(self, source: Sequence[Override]) -> None:
        """Lays one source over those before it."""
        names = {name for name, _, _ in source}
        for (section, old_key), key in OLD_NAMES.items():
            if names & {f"{section}.{old_key}", f"{section}.{key}"}:
                table = self._table(section)
                table.pop(old_key, None)
                table.pop(key, None)
        for name, value, origin in source:
            section, _, key = name.partition(".")
            if section in FILE_ONLY_SECTIONS:
                raise StartError(f"{origin}: {section}s can be set only in the config file")
            if section == "model" and self._has_several_models():
                raise StartError(f"{origin}: the config has several models, so set {name} in one of their tables")
            if section not in KEYS:
                self._origins[(section,)] = origin
            self._set(section, key, value, origin)
        self._keep_one_name_of_each_setting()

    def fall_back_on(self, source: Sequence[Override]) -> None:
        if self._has_only_workers():  # Variables such as MODEL_ID and PORT are then meant for the workers.
            return
        for name, value, origin in source:
            section, _, key = name.partition(".")
            if key not in self._table(section):
                self._set(section, key, value, origin)

    def fill_in_dependent_defaults(self) -> None:
        """This comes before `resolve_paths`, so that clients name the model as the user wrote it."""
        for model in self._tables("model"):
            model_id = model.get("id")
            if isinstance(model_id, str) and model_id.strip():
                model.setdefault("served_name", model_id)
        self._table("cluster").setdefault("ray_address", "auto")

    def resolve_paths(self) -> None:
        """A relative path starts at the file's folder if the file gave it, and otherwise at the current one."""
        file_folder = self._file.path.parent if self._file else Path()
        for section, key in _PATH_KEYS:
            base = Path() if (section, key) in self._origins else file_folder
            for table in self._tables(section):
                if isinstance(table.get(key), str):
                    table[key] = _resolve(table[key], base, may_be_hub_id=key == "id")
        for model in self._tables("model"):
            _resolve_adapters(model, Path() if ("model", "adapters") in self._origins else file_folder)
        for worker in self._tables("worker"):
            cwd = worker.get("cwd", ".")
            if isinstance(cwd, str):
                worker["cwd"] = _resolve(cwd, file_folder, may_be_hub_id=False)

    def validate(self) -> Config:
        """Raises StartError with every problem at once."""
        problems = list(self._problems)
        for table_index in self._models_without_id():
            missing = "model.id is required"
            if not self._file:
                missing += ": name a model or a config file, as in `launcher run owner/model`"
            elif not self._has_several_models():
                missing += ": set it in the config file, or pass --model"
            problems.append(mistakes.located(self._where(("model",), table_index), missing))
        try:
            config = Config.model_validate(self._values)
        except ValidationError as invalid:
            for error in invalid.errors():
                keys, table_index = mistakes.position(error)
                problems.append(mistakes.located(self._where(keys, table_index), mistakes.describe(keys, error)))
            raise StartError(*problems) from None
        config = _with_shards_of_models_completed(config)
        problems.extend(mistakes.contradictions(config))
        problems.extend(self._mistakes_in_keys(config))
        if problems:
            raise StartError(*problems)
        return config

    def _mistakes_in_keys(self, config: Config) -> Iterator[str]:
        grants = model_grants(config)
        for table_index, key in enumerate(config.key):
            for mistake in mistakes_in_key(key, grants):
                yield mistakes.located(self._where(("key",), table_index), mistake)
        yield from names_given_twice(config)

    def _table(self, section: str) -> dict[str, Any]:
        """If the section is absent or is no table, this is an empty one that belongs to nothing."""
        table = self._values.get(section)
        return table if isinstance(table, dict) else {}

    def _tables(self, section: str) -> Iterator[dict[str, Any]]:
        """The one [section], or each [[section]]."""
        value = self._values.get(section)
        tables = value if isinstance(value, list) else [value]
        return (table for table in tables if isinstance(table, dict))

    def _unwrap_only_model(self) -> None:
        """A single [[model]] is the same as [model], so flags and variables apply to it."""
        models = self._values["model"]
        if isinstance(models, list) and len(models) <= 1:
            self._values["model"] = models[0] if models else {}

    def _has_several_models(self) -> bool:
        return isinstance(self._values["model"], list)

    def _set(self, section: str, key: str, value: Any, origin: str) -> None:
        table = self._values.setdefault(section, {})
        if isinstance(table, dict):
            table[key] = value
            self._origins[section, key] = origin

    def _keep_one_name_of_each_setting(self) -> None:
        """Where the latest source used both names of a setting, the two values must agree."""
        for (section, old_key), key in OLD_NAMES.items():
            table = self._table(section)
            if old_key not in table or key not in table:
                continue
            old_value = table.pop(old_key)
            if fold_case(old_value) != fold_case(table[key]):
                conflict = mistakes.describe_conflict(f"{section}.{old_key}", old_value, f"{section}.{key}", table[key])
                self._problems.append(mistakes.located(self._where((section, old_key)), conflict))

    def _has_only_workers(self) -> bool:
        return bool(self._values.get("worker")) and not self._values["model"]

    def _models_without_id(self) -> list[int]:
        if self._has_only_workers() and "cluster" not in self._values:
            return []
        return [index for index, model in enumerate(self._tables("model")) if model.get("id") is None]

    def _where(self, keys: tuple[str, ...], table_index: int = 0) -> str:
        """The flag, variable or line that gave these keys. It is empty if there is none to name."""
        origin = self._origins.get(keys)
        if origin:
            return origin
        return self._file.where(keys, table_index) if self._file else ""


def _with_shards_of_models_completed(config: Config) -> Config:
    """A model's own shard settings go over those of [shards]."""
    models = []
    for model in config.models:
        if model.shards:
            own = {key: getattr(model.shards, key) for key in model.shards.model_fields_set}
            model = model.model_copy(update={"shards": config.shards.model_copy(update=own)})
        models.append(model)
    return config.model_copy(update={"models": tuple(models)})


def _resolve_adapters(model: dict[str, Any], base: Path) -> None:
    if "adapters" not in model:
        return
    with suppress(ValidationError):  # it is reported with all the others
        written = _ADAPTERS.validate_python(model["adapters"])
        model["adapters"] = {name: _resolve(source, base, may_be_hub_id=True) for name, source in written.items()}


def _from_environment(environment: Mapping[str, str]) -> list[Override]:
    overrides: list[Override] = []
    for variable, value in sorted(environment.items()):
        # Kubernetes sets LAUNCHER_PORT and the like for a service of that name; ours all have two underscores.
        if variable.startswith(_ENVIRONMENT_PREFIX) and "__" in variable and value:
            name = variable.removeprefix(_ENVIRONMENT_PREFIX).lower().replace("__", ".", 1)
            overrides.append((name, value, variable))
    return overrides


def _resolve(written: str, base: Path, *, may_be_hub_id: bool) -> str:
    """Makes a path absolute. A hub id stays as it is, unless there is a folder of that name."""
    written = written.strip()
    if not written:
        return written
    path = base / os.path.expanduser(written)  # Path.expanduser raises for an unknown user.
    if may_be_hub_id and not os.path.exists(path) and _is_hub_id(written, base):
        return written
    return str(path.absolute())


def _is_hub_id(written: str, base: Path) -> bool:
    name = written.partition(":")[0]  # What follows chooses among GGUF files.
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(base / name):
        return False
    is_a_missing_file = name.lower().endswith(".gguf") and os.path.isdir((base / name).parent)
    return not is_a_missing_file
