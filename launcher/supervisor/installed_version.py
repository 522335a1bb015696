"""Keeps an eye on the version on the disk, which an upgrade changes underneath a running server."""

import re
from pathlib import Path

import structlog

import shard_proto
from launcher.supervisor.processes.reactor import Reactor

_LOOK_EVERY = 1.0
_VERSION_LINE = re.compile(rb'^VERSION = "([\w.+!-]+)"', re.MULTILINE)


class InstalledVersion:
    def __init__(self, reactor: Reactor) -> None:
        self.value = shard_proto.VERSION  # empty while none is installed
        self._reactor = reactor
        self._looked_at = reactor.clock.now
        self._found: str | None = self.value  # None while a thread is reading

    def poll(self) -> None:
        if self._found is None:
            return
        if self._found != self.value:
            self.value = self._found
            structlog.get_logger().warning(
                "the installed version has changed; the running one serves until the launcher is restarted",
                running=shard_proto.VERSION,
                installed=self.value or "none",
            )
        if self._reactor.clock.now - self._looked_at >= _LOOK_EVERY:
            self._looked_at = self._reactor.clock.now
            self._found = None
            try:
                self._reactor.run_in_thread(self._read)  # a mount can hang
            except RuntimeError:  # the machine has no thread to spare
                self._found = self.value

    def _read(self) -> None:
        try:
            line = _VERSION_LINE.search(Path(shard_proto.__file__).read_bytes())
        except OSError:
            line = None
        self._found = line[1].decode() if line else ""
