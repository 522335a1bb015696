"""Splits a child's output into lines of bounded length, whatever it prints."""

import re

MAX_LINE = 2000
_LINE_END = re.compile(rb"[\r\n]")


class LineSplitter:
    def __init__(self) -> None:
        self._partial = b""  # the line so far, of at most MAX_LINE bytes
        self._skipped = 0  # the bytes of it that did not fit

    def feed(self, data: bytes) -> list[str]:
        *complete, rest = _LINE_END.split(data)
        lines = []
        for piece in complete:
            self._append(piece)
            lines += self.flush()
        self._append(rest)
        return lines

    def flush(self) -> list[str]:
        """Ends the current line, and returns it unless it is blank."""
        line = self._partial.decode(errors="backslashreplace").rstrip()
        if self._skipped:
            line += f" [and {self._skipped:,} more bytes]"
        self._partial = b""
        self._skipped = 0
        return [line] if line else []

    def _append(self, piece: bytes) -> None:
        room = MAX_LINE - len(self._partial)
        self._partial += piece[:room]
        self._skipped += max(0, len(piece) - room)
