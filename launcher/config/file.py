"""Reads a TOML file as editors save it, and finds the line of a key."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from launcher.errors import StartError

_HEADER = re.compile(r"\s*\[+([^\]]+)\]")
_KEY = re.compile(r"\s*([^=#\[]+)=")
_PARSER_MESSAGE = re.compile(r"(?P<reason>.*) \(at (?:line (?P<line>\d+), column \d+|end of document)\)")
# For a line that does not parse, the first pattern that it matches gives the advice.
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
        text = self._decode().replace("\r\n", "\n").replace("\r", "\n")
        self._lines = text.split("\n")
        try:
            self.values: dict[str, Any] = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise StartError(self._explain(str(error))) from None

    def where(self, keys: tuple[str, ...], table_index: int = 0) -> str:
        """Names the file, and the line that sets these keys or else opens their table.

        `table_index` chooses among the tables of one name, such as [[worker]].
        """
        first_lines = self._first_lines(keys[:1], table_index)
        number = first_lines.get(keys) or first_lines.get(keys[:1])
        return f"{self.path}, line {number}" if number else str(self.path)

    def _first_lines(self, section: tuple[str, ...], tables_to_skip: int) -> dict[tuple[str, ...], int]:
        """The line on which each table and key first appears, after so many tables that are named `section`."""
        first_lines: dict[tuple[str, ...], int] = {}
        table: tuple[str, ...] = ()
        for number, line in enumerate(self._lines, 1):
            header = _HEADER.match(line)
            assignment = _KEY.match(line)
            if header:
                table = _split(header[1])
                keys = table
                if tables_to_skip and table == section and table in first_lines:
                    first_lines.clear()
                    tables_to_skip -= 1
            elif assignment:
                keys = table + _split(assignment[1])
            else:
                continue
            for length in range(1, len(keys) + 1):
                first_lines.setdefault(keys[:length], number)
        return first_lines

    def _decode(self) -> str:
        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise StartError(f"cannot read the config file {self.path}: {error.strerror}") from None
        try:
            return decode_text(data)
        except UnicodeDecodeError as error:
            number = data.count(b"\n", 0, error.start) + 1
            raise StartError(f"{self.path}, line {number}: not UTF-8; save the file in that encoding") from None

    def _explain(self, message: str) -> str:
        parsed = _PARSER_MESSAGE.fullmatch(message)
        if not parsed:
            return f"{self.path}: not valid TOML: {message}"
        number = int(parsed["line"] or len(self._lines))
        line = self._lines[number - 1].strip()
        explanation = f"{self.path}, line {number}: not valid TOML"
        assignment = _KEY.match(line)
        if assignment:  # Only the key is repeated, because the value may be a secret.
            explanation += f" for {assignment[1].strip()}"
        explanation += f": {parsed['reason']}"
        for pattern, hint in _HINTS:
            if pattern.search(line):
                return f"{explanation}; {hint}"
        return explanation


def decode_text(data: bytes) -> str:
    """PowerShell writes UTF-16, and Notepad may begin UTF-8 with a byte-order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def _split(dotted: str) -> tuple[str, ...]:
    return tuple(part.strip().strip("\"'") for part in dotted.split("."))
