"""The transport that uvicorn is given. It tells the recorder of each write, and leaves out what was sent before."""

import asyncio
from collections.abc import Callable
from typing import Any

from launcher.router.api.http.recorder import Recorder


class Wire:
    def __init__(
        self, transport: asyncio.Transport, recorder: Recorder | None, on_diverged: Callable[[], None]
    ) -> None:
        self.already_written = 0  # by an earlier router, and yet to be replayed
        self.held: list[bytes] | None = None  # while it is a list, writes gather in it
        self.last_write_size = 0
        self._transport = transport
        self._recorder = recorder
        self._on_diverged = on_diverged

    def hold(self) -> None:
        if self.held is None:
            self.held = []

    def flush(self) -> None:
        self.write(self._take_held())

    def flush_last(self, *, closes: bool) -> None:
        """Sends what is held as the end of a response."""
        if self.held is None:
            return
        data = self._take_held()
        if self.already_written:  # the last router had no last write, so all that it sent should have come by now
            self._on_diverged()
            return
        if self._recorder:
            self._recorder.add_last_write(data, closes=closes)
        self.write(data)

    def _take_held(self) -> bytes:
        data = b"".join(self.held or ())
        self.held = None
        return data

    # The rest is what uvicorn calls.

    def write(self, data: bytes) -> None:
        if self.held is not None:
            self.held.append(data)
            return
        if self._recorder:
            self._recorder.written += len(data)
        if self.already_written:
            skipped = min(self.already_written, len(data))
            self.already_written -= skipped
            data = data[skipped:]
        if not self._transport.is_closing():
            self.last_write_size = len(data)
            self._transport.write(data)

    def close(self) -> None:
        self.flush_last(closes=True)
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def pause_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)
