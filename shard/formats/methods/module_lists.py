"""The lists in quantization_config that say which modules have which format.

Only a plan without weights reads them. Where there are weights, each module's tensors tell its format.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from fnmatch import translate
from typing import Any

from shard.checkpoint.config_json import ConfigJson
from shard.checkpoint.errors import CheckpointError
from shard.formats.declared import DeclaredFormat
from shard.formats.scaled import ScaledFormat

REGEX = "re:"  # what an entry starts with that is a regular expression
_WILDCARDS = re.compile(r"[*?\[]")
_NUMBER_AFTER_EXPERTS = re.compile(r"experts.*\d")


class Role(Enum):
    IN_A_LAYER = auto()
    HEAD = auto()
    EMBEDDING = auto()


class ModuleList:
    """An entry is a regular expression, a glob, or some consecutive parts of a name.

    Each also stands for the modules inside the one that it names. Parts match whole: "gate" is not "gate_proj".
    """

    def __init__(self, entries: Collection[str] = ()) -> None:
        self.tells_experts_apart = any(map(_NUMBER_AFTER_EXPERTS.search, entries))
        self._plain: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith(REGEX):
                self._patterns.append(_compiled(entry))
            elif _WILDCARDS.search(entry):
                self._patterns += [re.compile(translate(glob)) for glob in (entry, f"{entry}.*")]
            else:
                self._plain.add(entry)

    def has(self, module: str) -> bool:
        if any(pattern.match(module) for pattern in self._patterns):
            return True
        return bool(self._plain) and not self._plain.isdisjoint(_runs_of_parts(module))


@dataclass(frozen=True)
class Rule:
    """It holds for the modules that it lists, and for all that have one of its roles. The first that holds counts."""

    weight_format: DeclaredFormat | None  # None is floats, as are the modules for which no rule holds
    modules: ModuleList = field(default_factory=ModuleList)
    roles: tuple[Role, ...] = ()


def format_by_rules(rules: Sequence[Rule], spellings: Collection[str], role: Role) -> DeclaredFormat | None:
    """`spellings` are the names that a checkpoint may have for one module."""
    for rule in rules:
        if role in rule.roles or any(map(rule.modules.has, spellings)):
            return rule.weight_format
    return None


def read_names(settings: ConfigJson, key: str) -> list[str]:
    names: Any = settings.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"config.json has {key} = {names}, which should be a list of names")
    return names


def left_as_floats(settings: ConfigJson) -> Rule:
    """Writers have several words for this list, and some use another method's."""
    keys = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
    return Rule(None, ModuleList([name for key in keys for name in read_names(settings, key)]))


def for_all_layers(weight_format: DeclaredFormat) -> Rule:
    return Rule(weight_format, roles=(Role.IN_A_LAYER,))


def with_float32_scales(weight_format: DeclaredFormat) -> DeclaredFormat:
    """For the methods that do not say which type their scales have. Most writers use this one, and none a larger."""
    if not isinstance(weight_format, ScaledFormat):
        return weight_format
    return replace(weight_format, scales=replace(weight_format.scales, dtypes=("float32",)))


def _compiled(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix(REGEX))
    except re.error as error:
        raise CheckpointError(
            f"config.json lists the modules {entry}, which is no regular expression: {error}"
        ) from None


def _runs_of_parts(module: str) -> Iterable[str]:
    parts = module.split(".")
    return (".".join(parts[start:end]) for end in range(len(parts), 0, -1) for start in range(end))
