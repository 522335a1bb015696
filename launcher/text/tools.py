"""The tools that a request offers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

FUNCTION_NAME = r"[\w.:-]{1,128}"


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Mapping[str, Any]]  # each has a name, and perhaps a description and parameters
    choice: Literal["none", "auto", "required"] = "auto"
    allowed: Collection[str] | None = None  # the names of those that may be called, if the others are only shown
    parallel: bool = True  # whether an answer may hold several calls
    strict: Collection[str] = ()  # the names of those whose schemas must be enforced whole

    @property
    def callable(self) -> list[Mapping[str, Any]]:
        return [each for each in self.functions if self.allowed is None or each["name"] in self.allowed]
