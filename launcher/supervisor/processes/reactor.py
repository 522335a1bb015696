"""The supervisor's one wait: for descriptors, signals and dead children."""

import os
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from launcher.supervisor.processes.keeper import PR_SET_CHILD_SUBREAPER, prctl

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_LONGEST_TURN = 0.3


class Reactor:
    """Create it on the main thread. `now` counts only time that this process was there to see, so that a paused
    machine or a stopped launcher makes nobody look stalled."""

    def __init__(self) -> None:
        self.now = 0.0
        self.signals: deque[signal.Signals] = deque()
        self.on_reaped: dict[int, Callable[[int], None]] = {}
        self._last = time.monotonic()
        self._selector = selectors.DefaultSelector()
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(wake, lambda: os.read(wake, 4096))
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: self.signals.append(signal.Signals(number)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_SIGNALS, signal.SIGCHLD))

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        with suppress(KeyError):
            self._selector.unregister(descriptor)

    def turn(self, timeout: float) -> None:
        ready = self._selector.select(timeout)
        real = time.monotonic()
        self.now += min(real - self._last, _LONGEST_TURN)
        self._last = real
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        # The only place that reaps: keepers, and orphans that were handed to us as a subreaper or as PID 1.
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if callback := self.on_reaped.pop(reaped[0], None):
                    callback(reaped[1])
