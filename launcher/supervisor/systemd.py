"""Tells systemd how the service is doing, if systemd asked."""

import os
import socket
import time
from contextlib import suppress

_STATUS_LENGTH = 300


class Systemd:
    def __init__(self) -> None:
        address, watchdog = os.environ.get("NOTIFY_SOCKET", ""), os.environ.get("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = watchdog.isdigit() and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._interval = min(1.0, int(watchdog) / 2e6) if is_ours else 1.0
        self._watchdog = ["WATCHDOG=1"] * is_ours
        self._stage, self._sent_at = "starting", 0.0

    def tell(self, stage: str, status: str, patience: float) -> None:
        """Call it from the supervisor's loop, so that the watchdog watches that loop.

        `stage` is starting, ready, reloading or stopping. `patience` is how long the supervisor will wait for more
        progress: it ends a start that stalls itself, with a diagnosis that systemd could not give.
        """
        now, changed = time.monotonic(), stage != self._stage
        if not self._address or not (changed or now - self._sent_at >= self._interval):
            return
        lines = [*self._watchdog, f"STATUS={' '.join(status.split())[:_STATUS_LENGTH]}"]
        if changed:
            lines += {
                "ready": ["READY=1"],
                "reloading": ["RELOADING=1", f"MONOTONIC_USEC={int(now * 1e6)}"],
                "stopping": ["STOPPING=1"],
            }[stage]
        if stage != "ready":
            lines.append(f"EXTEND_TIMEOUT_USEC={int(patience * 1e6)}")
        self._sent_at = now
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
            self._stage = stage  # otherwise the next message says it again
