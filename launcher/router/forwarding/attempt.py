"""One try to have a worker answer a request.

Each has a connection of its own. Closing that cancels the request, and none is ever found closed for having been idle,
which would look like a crash. httpcore knows nothing of proxies, redirects, cookies or compression unless it is asked.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable
from functools import cache
from typing import TypeVar

import httpcore2

from launcher.early_reset import EarlyReset, raising_early_resets
from launcher.router.forwarding.address import Address
from launcher.router.forwarding.headers import HeaderList
from launcher.router.requests.errors import ErrorKind, RequestError

_Result = TypeVar("_Result")
_CONNECT_SECONDS = 10.0
_UPLOAD_PIECE_BYTES = 256 << 10
_LAST_BYTES_SECONDS = 1.0  # for what a process had sent before it ended
_DYING_SECONDS = 0.05  # in which a process that has closed one socket by its death closes the others
_STATUSES = range(200, 600)
_STATUSES_WITHOUT_BODY = (204, 304)


class Unreachable(Exception):
    """The worker has got nothing of the request."""


class Broken(Exception):
    """The worker may have got the request, and has not given all of an answer."""


class Attempt:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.status = 0
        self.headers: HeaderList = []
        self.is_complete = False  # whether `read` has given all of the body
        self._origin = httpcore2.Origin(address.scheme.encode(), address.host.encode("idna"), address.port)
        tls = _tls_context() if address.scheme == "https" else None
        self._connection = httpcore2.AsyncHTTPConnection(self._origin, ssl_context=tls)
        self._response: httpcore2.Response | None = None
        self._unread: int | None = None  # of a body whose length is known
        self._ends_by_closing = False
        self._patience: float | None = None
        self._waiting: asyncio.Timeout | None = None

    async def send(self, method: str, target: str, headers: HeaderList, body: bytes) -> None:
        """Returns once the head of the answer has come."""
        origin = self._origin
        url = httpcore2.URL(scheme=origin.scheme, host=origin.host, port=origin.port, target=target)
        timeouts = {"timeout": {"connect": _CONNECT_SECONDS}}  # whether it hangs is for the supervisor to judge
        request = httpcore2.Request(method, url, headers=headers, content=_pieces(body), extensions=timeouts)
        self._response = await self._from_worker(self._connection.handle_async_request(request))
        self._parts = aiter(self._response.aiter_stream())
        self.status = self._response.status
        if self.status not in _STATUSES:
            raise Broken(f"it answered with the status {self.status}")
        self._read_head([(name.lower(), value) for name, value in self._response.headers], method)

    async def read(self) -> bytes:
        """The next part of the body, as soon as there is one. Only the last can be empty."""
        part = await self._from_worker(anext(self._parts, b""))
        if self._unread is not None:
            self._unread -= len(part)
        if not part and self._ends_by_closing:
            await self._check_is_alive()
        self.is_complete = not part or self._unread == 0
        return part

    def lose_patience(self, *, at_once: bool) -> None:
        """For when the worker's process has ended. Its connection may not, as with a container that outlives it."""
        if self._patience is not None and not at_once:
            return
        self._patience = 0 if at_once else _LAST_BYTES_SECONDS
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(asyncio.get_running_loop().time() + self._patience)

    async def close(self) -> None:
        await self._connection.aclose()
        if self._response:
            await self._response.aclose()

    def _read_head(self, headers: HeaderList, method: str) -> None:
        fields = dict(headers)
        is_chunked = b"transfer-encoding" in fields
        if is_chunked or self.status in _STATUSES_WITHOUT_BODY:
            headers = [(name, value) for name, value in headers if name != b"content-length"]
        elif b"content-length" in fields:
            self._unread = int(fields[b"content-length"])
        else:
            self._ends_by_closing = method != "HEAD"
        self.headers = headers

    async def _check_is_alive(self) -> None:
        """Where closing the connection ends an answer, as in HTTP/1.0, only this tells its end from a crash."""
        await asyncio.sleep(_DYING_SECONDS)
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(self.address.host, self.address.port)
        except OSError:
            raise Broken("it stopped listening as it closed the connection") from None
        writer.close()
        if self._patience is not None:
            raise Broken("its process ended")

    async def _from_worker(self, step: Awaitable[_Result]) -> _Result:
        try:
            async with asyncio.timeout(self._patience) as self._waiting:
                with raising_early_resets():
                    return await step
        except (httpcore2.ConnectError, httpcore2.ConnectTimeout, EarlyReset) as error:
            raise Unreachable(str(error) or "it does not accept the connection") from None
        except httpcore2.LocalProtocolError:
            raise RequestError(ErrorKind.INVALID, "the request's headers cannot be passed to a worker") from None
        except httpcore2.RemoteProtocolError:  # its text may quote the answer
            raise Broken("it closed the connection early, or does not speak HTTP") from None
        except TimeoutError:
            raise Broken("its process ended") from None
        except (httpcore2.NetworkError, OSError):
            raise Broken("the connection to it broke") from None
        finally:
            self._waiting = None


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    """So that a large body is not copied whole."""
    for start in range(0, len(body), _UPLOAD_PIECE_BYTES):
        yield body[start : start + _UPLOAD_PIECE_BYTES]


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()
