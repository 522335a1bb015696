"""Keeps asking a worker's URL, from a thread, since the supervisor's loop must never wait."""

import threading
from collections.abc import Callable

_TIMEOUT = 10.0
_UNTIL_IT_ANSWERS = 0.2


class Probe:
    def __init__(self, url: str, interval: Callable[[], float]) -> None:
        self._interval = interval  # once it has answered
        self.last_error = "no answer"
        self._answered, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=[url], daemon=True).start()

    def has_answered(self) -> bool:
        """With a success, since the last call."""
        if answered := self._answered.is_set():
            self._answered.clear()
        return answered

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, url: str) -> None:
        import ssl
        from urllib import request

        # As with Kubernetes' probes, a certificate is not checked: the answer is only a sign of life.
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        opener = request.build_opener(request.ProxyHandler({}), request.HTTPSHandler(context=unverified))
        pause = _UNTIL_IT_ANSWERS
        while not self._stopped.wait(pause):
            try:
                with opener.open(url, timeout=_TIMEOUT) as response:
                    response.read(1 << 16)
            except Exception as error:
                self.last_error = str(error)
            else:
                self._answered.set()
                self.last_error, pause = "no answer", self._interval()
