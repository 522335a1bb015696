"""Gives a proper error to a connection that its peer resets before anything was sent on it.

httpcore asks each new connection for its peer, and uvloop has by then forgotten the socket of one that was reset.
"""

from collections.abc import Iterator
from contextlib import contextmanager


class EarlyReset(ConnectionResetError):
    pass


@contextmanager
def raising_early_resets() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        if error.name != "getpeername":
            raise
        raise EarlyReset("it reset the connection at once") from None
