"""Tells systemd how the service is doing, if systemd asked. The protocol is that of sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress
from typing import Literal

Stage = Literal["starting", "ready", "reloading", "stopping"]

_MAX_STATUS = 300
_LONGEST_INTERVAL = 1.0
_MICROSECONDS = 1e6


class Systemd:
    def __init__(self) -> None:
        self._address = _notify_address()
        self._watchdog_timeout = _watchdog_timeout()
        self._interval = _LONGEST_INTERVAL
        if self._watchdog_timeout is not None:
            self._interval = min(_LONGEST_INTERVAL, self._watchdog_timeout / 2)
        self._stage: Stage = "starting"  # the last that was delivered, so a change that was not is sent again
        self._sent_at = 0.0

    def tell(self, stage: Stage, status: str, extend_timeout: float) -> None:
        """Call it from the supervisor's loop, so that the watchdog watches that loop.

        `extend_timeout` tells systemd how much longer to wait for a start or a stop. It should outlast the supervisor's
        own stall timeout, so that a stalled start is ended by the supervisor, which can say why it stalled.
        """
        if not self._address:
            return
        now = time.monotonic()
        changed = stage != self._stage
        if not changed and now - self._sent_at < self._interval:
            return
        lines = []
        if self._watchdog_timeout is not None:
            lines.append("WATCHDOG=1")
        one_line = " ".join(status.split())
        lines.append(f"STATUS={one_line[:_MAX_STATUS]}")
        if changed:
            lines += _announcement(stage, now)
        if stage != "ready":
            lines.append(f"EXTEND_TIMEOUT_USEC={int(extend_timeout * _MICROSECONDS)}")
        self._sent_at = now
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
            self._stage = stage


def _notify_address() -> str:
    address = os.environ.get("NOTIFY_SOCKET", "")
    if address.startswith("@"):  # in the abstract namespace
        return "\0" + address[1:]
    return address


def _watchdog_timeout() -> float | None:
    """In seconds, if systemd has a watchdog for this very process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    own_pid = str(os.getpid())
    if not microseconds.isdigit() or os.environ.get("WATCHDOG_PID", own_pid) != own_pid:
        return None
    return int(microseconds) / _MICROSECONDS


def _announcement(stage: Stage, now: float) -> list[str]:
    if stage == "ready":
        return ["READY=1"]
    if stage == "reloading":
        return ["RELOADING=1", f"MONOTONIC_USEC={int(now * _MICROSECONDS)}"]
    return ["STOPPING=1"]
