"""The supervisor's one wait: for descriptors, signals and dead children."""

import os
import selectors
import signal
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from launcher.supervisor.keeper import PR_SET_CHILD_SUBREAPER, prctl
from launcher.supervisor.processes.clock import Clock

_QUEUED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Reactor:
    """Takes over the signals and the reaping of this process. Create it on the main thread."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.signals: deque[signal.Signals] = deque()  # handlers only append; the loop acts on them
        self.on_reaped: dict[int, Callable[[int], None]] = {}  # by pid; is given the wait status
        self._selector = selectors.DefaultSelector()
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        self._catch_signals()

    def watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        with suppress(KeyError):
            self._selector.unregister(descriptor)

    def run_in_thread(self, work: Callable[[], None]) -> None:
        """For work that may hang. Nothing waits for the thread, not even the exit of this process."""
        threading.Thread(target=work, daemon=True).start()

    def wait(self, timeout: float) -> None:
        """Waits until something happens or the time is up, and calls those who watch for it."""
        ready = self._selector.select(timeout)
        self.clock.tick()
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        self._reap_children()

    def _catch_signals(self) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(wake, lambda: os.read(wake, 4096))
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # it only has to end the wait
        for number in _QUEUED_SIGNALS:
            signal.signal(number, self._queue_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_QUEUED_SIGNALS, signal.SIGCHLD))

    def _queue_signal(self, number: int, _frame: object) -> None:
        self.signals.append(signal.Signals(number))

    def _reap_children(self) -> None:
        """The only place that reaps: keepers, and orphans that were handed to us as a subreaper or as PID 1."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if callback := self.on_reaped.pop(pid, None):
                callback(status)
