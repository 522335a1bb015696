"""Shows a download on the progress page, from which the supervisor draws its bar and detects a stall."""

import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from shard_proto.progress import IDLE_TICK, Phase, Progress


@dataclass
class FileProgress:
    size: int | None = None  # A mirror may tell it only when the transfer begins, or never.
    received: int | None = None  # None unless this process has begun the transfer.


class DownloadProgress:
    """Any thread may call this. The page advances only on evidence of work, or in a wait that has a known end."""

    def __init__(self, page: Progress) -> None:
        self._page = page
        self._lock = threading.Lock()

    def begin(self, total_bytes: int = 0) -> None:
        with self._lock:
            self._page.enter(Phase.DOWNLOADING, total_bytes)

    def show_life(self) -> None:
        with self._lock:
            self._page.advance()

    def show_bytes(self, done: int, total: int) -> None:
        """A total of 0 is unknown. The same count as before is no progress."""
        with self._lock:
            self._page.total = total
            if done != self._page.done:
                self._page.advance(done - self._page.done)

    def sleep(self, seconds: float) -> None:
        for _ in range(round(seconds / IDLE_TICK)):
            self.show_life()
            time.sleep(IDLE_TICK)

    def wait_for(self, future: Future[Any], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not future.done() and time.monotonic() < deadline:
            self.show_life()
            wait([future], timeout=IDLE_TICK)

    def bar_class(self, file: FileProgress) -> type[tqdm]:
        """The library reports a transfer to a progress bar. This one draws nothing, and counts into `file`."""
        show_life = self.show_life

        class CountingBar(tqdm):
            monitor_interval = 0  # tqdm starts no thread of its own.

            def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
                super().__init__(disable=True)  # type: ignore[no-untyped-call]
                file.size = file.size or total
                file.received = initial

            def update(self, n: float | None = 1) -> None:
                file.received = (file.received or 0) + int(n or 0)
                show_life()

            def update_transfer(self, _count: int) -> None:
                """Xet reports bytes that have arrived but are not yet in the file, which it writes in large parts."""
                show_life()

            def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
                """Xet calls this on every bar that has `update_transfer`."""

        return CountingBar
