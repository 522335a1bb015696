"""The log's lines about what clients get wrong. Clients decide how many there could be, so they are bounded."""

import logging
from collections.abc import Callable, Iterable

from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.key import ANYONE, Key

log = logging.getLogger(__name__)
_WINDOW_SECONDS = 10.0
_MOST_LINES_IN_A_WINDOW = 64
_MOST_IGNORED_NAMES = 256
_MAX_TEXT = 200


class RequestLog:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._window_ends_at = 0.0
        self._logged: set[tuple[str, str | None, str | None]] = set()  # kinds, fields and keys, in this window
        self._unlogged = 0
        self._ignored: set[str] = set()

    def refused(self, error: RequestError, route: str, key: Key = ANYONE) -> None:
        """Logs each kind of refusal of each field once in a window, for each key."""
        now = self._clock()
        if now >= self._window_ends_at:
            self._window_ends_at = now + _WINDOW_SECONDS
            self._logged.clear()
        refusal = (error.kind.label, error.field, key.name)
        if refusal in self._logged or len(self._logged) >= _MOST_LINES_IN_A_WINDOW:
            self._unlogged += 1
            return
        self._logged.add(refusal)
        fields = {
            "route": route[:_MAX_TEXT],
            **key.log_fields,
            "outcome": error.kind.label,
            "field": error.field,
            "reason": _reason(error)[:_MAX_TEXT],
            "unlogged": self._unlogged,
        }
        self._unlogged = 0
        log.warning("request refused", extra=fields)

    def ignored(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._ignored and len(self._ignored) < _MOST_IGNORED_NAMES:
                self._ignored.add(name)
                log.warning("a part of a request is ignored", extra={"field": name})


def _reason(error: RequestError) -> str:
    """What is said of an invalid request may quote it, and the log must hold no part of a prompt."""
    if error.overflow:
        return f"it needs {error.overflow.tokens} tokens; the limit is {error.overflow.limit}"
    return "the client was told why" if error.kind is ErrorKind.INVALID else str(error)
