"""Keeps asking a worker's `ready_url`, from a thread, since the supervisor's loop must never wait."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from urllib.request import OpenerDirector

_TIMEOUT = 10.0
_INTERVAL_UNTIL_FIRST_ANSWER = 0.2
_MOST_BYTES_READ = 1 << 16
_NO_ANSWER = "no answer"


class ReadyUrlPoller:
    def __init__(self, url: str, interval: Callable[[], float]) -> None:
        """`interval` gives the pause between requests once the worker has answered."""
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
        pause = _INTERVAL_UNTIL_FIRST_ANSWER
        while not self._stopped.wait(pause):
            try:
                with opener.open(self._url, timeout=_TIMEOUT) as response:
                    response.read(_MOST_BYTES_READ)
            except Exception as error:
                self.last_error = str(error)
            else:
                self._answered.set()
                self.last_error = _NO_ANSWER
                pause = self._interval()


def _build_opener() -> "OpenerDirector":
    # Imported here, so that a server without such workers does not pay for them.
    import ssl
    from urllib import request

    # As with Kubernetes' probes, a certificate is not checked: the answer is only a sign of life.
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname = False
    unverified.verify_mode = ssl.CERT_NONE
    return request.build_opener(request.ProxyHandler({}), request.HTTPSHandler(context=unverified))
