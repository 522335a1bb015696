"""Keeps asking a worker's `ready_url`, from a thread, since the supervisor's loop must never wait.

Whatever answers there at the very moment when the worker starts is not the worker. Its answers do not count for as long
as it holds the port. A listener that comes later, or answers only later, does count even if it is no descendant of the
worker: it may be a proxy, such as Docker's.
"""

import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from launcher.proxies import is_loopback
from launcher.supervisor.processes import procfs

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

_TIMEOUT = 10.0
_INTERVAL_UNTIL_FIRST_ANSWER = 0.2
_MOST_BYTES_READ = 1 << 16
_NO_ANSWER = "no answer"
_STRANGER = "another process was answering there before the worker started, and still holds the port"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class ReadyUrlPoller:
    def __init__(self, url: str, interval: Callable[[], float], is_workers: Callable[[Collection[int]], bool]) -> None:
        """`interval` gives the pause between requests once the worker has answered.

        `is_workers` says whether the worker has any of these sockets.
        """
        self._is_workers = is_workers
        self.last_error = _NO_ANSWER
        self._url = url
        self._interval = interval
        self._answered = threading.Event()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def has_answered(self) -> bool:
        """Whether a request has succeeded since the last call."""
        if not self._answered.is_set():
            return False
        self._answered.clear()
        return True

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        opener = _build_opener()
        strangers = self._find_strangers(opener)
        pause = _INTERVAL_UNTIL_FIRST_ANSWER
        while not self._stopped.wait(pause):
            if strangers and self._has_only(strangers):
                self.last_error = _STRANGER
            elif self._ask(opener):
                self._answered.set()
                pause = self._interval()

    def _ask(self, opener: "OpenerDirector") -> bool:
        try:
            with opener.open(self._url, timeout=_TIMEOUT) as response:
                response.read(_MOST_BYTES_READ)
        except Exception as error:
            self.last_error = str(error)
            return False
        self.last_error = _NO_ANSWER
        return True

    def _find_strangers(self, opener: "OpenerDirector") -> set[int]:
        listeners = self._listeners()
        if listeners and self._ask(opener) and not self._is_workers(listeners):
            return listeners
        return set()

    def _has_only(self, strangers: set[int]) -> bool:
        listeners = self._listeners()
        return bool(listeners) and listeners <= strangers

    def _listeners(self) -> set[int]:
        """The sockets that may answer the URL, if it names this machine."""
        parts = urlsplit(self._url)
        if not is_loopback(parts.netloc):
            return set()
        return procfs.listening_sockets(parts.port or _DEFAULT_PORTS[parts.scheme])


def _build_opener() -> "OpenerDirector":
    # Imported here, so that a server without such workers does not pay for them.
    import ssl
    from urllib import request

    # As with Kubernetes' probes, a certificate is not checked: the answer is only a sign of life.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    return request.build_opener(request.ProxyHandler({}), request.HTTPSHandler(context=unverified))
