"""Which headers go on to a worker, and which come back. Their names are in lower case."""

import re
from collections.abc import Iterator

from launcher.router.forwarding.address import Address

HeaderList = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"http2-settings"}
_CREDENTIALS = {b"authorization", b"x-api-key", b"api-key", b"cookie"}
# A worker trusts what comes from this machine, so a client must not be able to speak as a proxy.
_NOT_FOR_THE_WORKER = _CREDENTIALS | {b"host", b"content-length", b"expect", b"origin", b"forwarded", b"x-real-ip"}
_NOT_FOR_THE_CLIENT = {b"date", b"alt-svc"}
_LOCATIONS = (b"location", b"content-location")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def for_worker(headers: HeaderList, address: Address, body_size: int) -> HeaderList:
    passed = [(b"host", address.authority.encode())]
    for name, value in _end_to_end(headers):
        if name not in _NOT_FOR_THE_WORKER and not name.startswith(b"x-forwarded-"):
            passed.append((name, value))
    if any(name in (b"content-length", b"transfer-encoding") for name, _ in headers):
        passed.append((b"content-length", b"%d" % body_size))
    return passed


def for_client(headers: HeaderList, address: Address, root_path: str) -> HeaderList:
    """Which origins may read an answer is for server.cors_origins to say."""
    passed = []
    for name, value in _end_to_end(headers):
        if name in _LOCATIONS:
            if location := address.own_location(value.decode("latin-1"), root_path):
                passed.append((name, location.encode("latin-1", errors="replace")))
        elif name not in _NOT_FOR_THE_CLIENT and not name.startswith(b"access-control-"):
            passed.append((name, value))
    return passed


def _end_to_end(headers: HeaderList) -> Iterator[tuple[bytes, bytes]]:
    listed = b",".join(value for name, value in headers if name == b"connection")
    left_out = _HOP_BY_HOP | {name.strip() for name in listed.lower().split(b",")}
    for name, value in headers:
        if name not in left_out and not name.startswith(b"proxy-") and not _CONTROL_CHARACTER.search(value):
            yield name, value.strip()
