"""Finds the history's folder."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.config.file import ConfigFile
from launcher.config.schema import ServerConfig
from launcher.config.sources import Override
from launcher.errors import StartError

NOWHERE = os.devnull  # as `supervisor.state_dir`, it turns the history off


class NoFolder(Exception):
    """There is no place for a history. The message says why."""


class Location(NamedTuple):
    folder: Path
    is_shared: bool  # whether nobody has named it, so that all servers of this user come to it


def locate(state_dir: str | None) -> Location:
    """It may look at the home folder, whose mount can hang."""
    if state_dir == NOWHERE:
        raise NoFolder(f"supervisor.state_dir is {NOWHERE}")
    if state_dir and "\0" in state_dir:
        raise NoFolder("supervisor.state_dir holds a null character")
    named = state_dir or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    if named:
        return Location(Path(named, "history").absolute(), is_shared=False)
    return Location(_state_home() / "shardkeeper/history", is_shared=True)


def _state_home() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME", "")
    if os.path.isabs(state_home):  # the specification has any other value ignored
        return Path(state_home)
    home = os.path.expanduser("~")
    if home == "/" or not os.path.isabs(home) or not os.path.isdir(home):
        raise NoFolder("this user has no home folder, and supervisor.state_dir is not set")
    return Path(home, ".local/state")


class LooseSettings:
    """Single settings of a config that need not be valid, nor have its model and its key files at hand."""

    def __init__(self, path: Path | None, overrides: Sequence[Override], fallbacks: Sequence[Override]) -> None:
        self.path = Path(os.path.expanduser(path)) if path else None
        self.file_error: StartError | None = None  # if set, the file is taken to be empty
        self._file: ConfigFile | None = None
        self._overrides = {name: value for name, value, _ in overrides}
        self._fallbacks = {name: value for name, value, _ in fallbacks}
        try:
            self._file = ConfigFile(self.path) if self.path else None
        except StartError as error:
            self.file_error = error

    @property
    def state_dir(self) -> str | None:
        written, base = self._find("supervisor", "state_dir")
        return str((base / os.path.expanduser(written)).absolute()) if written else None

    @property
    def http_port(self) -> int | None:
        written, _ = self._find("server", "http_port")
        with suppress(ValueError):
            return int(written or self._fallbacks.get("server.http_port") or ServerConfig().http_port)
        return None

    def _find(self, section: str, key: str) -> tuple[str, Path]:
        """The value as text, and the folder at which it starts if it is a relative path."""
        given = self._overrides.get(f"{section}.{key}") or os.environ.get(f"LAUNCHER_{section}__{key}".upper())
        if given or not self._file:
            return str(given or "").strip(), Path()
        table = self._file.values.get(section)
        value = table.get(key, "") if isinstance(table, dict) else ""
        return str(value).strip(), self._file.path.parent
