"""Reads a TOML file as editors save it, and finds the line of a key."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from launcher.errors import StartError

_HEADER = re.compile(r"\s*\[+([^\]]+)\]")
_KEY = re.compile(r"\s*([^=#\[]+)=")
_HINTS = (
    (re.compile("^```"), "remove the Markdown code fence"),
    (re.compile("[\u201c\u201d\u2018\u2019]"), "use straight quotes"),
    (re.compile("[\u00a0\u200b\u3000]"), "the line holds an invisible or non-breaking space"),
    (re.compile(r'"[^"]*\\'), "put text with backslashes in single quotes"),
    (re.compile(r"=\s*[^\s\"'\[]"), "text and durations need quotes"),
)


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = self._decode().replace("\r\n", "\n").replace("\r", "\n").split("\n")
        try:
            self.values: dict[str, Any] = tomllib.loads("\n".join(self._lines))
        except tomllib.TOMLDecodeError as error:
            raise StartError(self._explain(str(error))) from None

    def where(self, keys: tuple[str, ...], index: int = 0) -> str:
        """The file, with the line that sets these keys or the table that holds them: of several, that of this index."""
        table: tuple[str, ...] = ()
        lines: dict[tuple[str, ...], int] = {}
        for number, line in enumerate(self._lines, 1):
            if match := _HEADER.match(line):
                named = table = _split(match[1])
                if named == keys[:1] and named in lines and index:
                    lines, index = {}, index - 1
            elif match := _KEY.match(line):
                named = table + _split(match[1])
            else:
                continue
            for length in range(1, len(named) + 1):
                lines.setdefault(named[:length], number)
        found = lines.get(keys) or lines.get(keys[:1])
        return f"{self.path}, line {found}" if found else str(self.path)

    def _decode(self) -> str:
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise StartError(f"cannot read the config file {self.path}: {error.strerror}") from None
        try:
            return data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise StartError(f"{self.path}, line {line}: not UTF-8; save the file in that encoding") from None

    def _explain(self, message: str) -> str:
        match = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", message)
        if not match:
            return f"{self.path}: not valid TOML: {message}"
        number = int(match[2] or len(self._lines))
        line = self._lines[number - 1].strip()
        hint = next((f"; {hint}" for pattern, hint in _HINTS if pattern.search(line)), "")
        # Only the key is repeated, because the value may be a secret.
        key = f" for {found[1].strip()}" if (found := _KEY.match(line)) else ""
        return f"{self.path}, line {number}: not valid TOML{key}: {match[1]}{hint}"


def _split(dotted: str) -> tuple[str, ...]:
    return tuple(part.strip().strip("\"'") for part in dotted.split("."))
