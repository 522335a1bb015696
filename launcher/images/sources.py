"""Gets the bytes that an image URL stands for. Nothing is ever read from a path."""

import asyncio
import base64
from collections.abc import Collection
from functools import cache
from ssl import SSLContext
from urllib.parse import unquote

import httpx

from launcher.early_reset import EarlyReset, raising_early_resets
from launcher.images.decode import ImageError

_FETCH_SECONDS = 20
_MAX_REDIRECTS = 3
_MAX_QUOTED_HOST = 200
_DATA_SCHEME = "data:"


def is_remote(source: bytes | str) -> bool:
    if isinstance(source, bytes):
        return False
    return source[: len(_DATA_SCHEME)].lower() != _DATA_SCHEME


def read(source: bytes | str, max_bytes: int) -> bytes:
    """Takes the content of a file, or a data URL."""
    if isinstance(source, str):
        return _from_data_url(source, max_bytes)
    _check_size(len(source), max_bytes)
    return source


async def fetch(url: str, hosts: Collection[str], max_bytes: int) -> bytes:
    """Takes the URL of an image on one of the `hosts`."""
    try:
        async with asyncio.timeout(_FETCH_SECONDS):
            with raising_early_resets():
                return await _fetch(httpx.URL(url), hosts, max_bytes)
    except TimeoutError:
        raise ImageError(f"was not fetched within {_FETCH_SECONDS} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, EarlyReset) as error:  # their text may quote a signed URL
        raise ImageError(f"cannot be fetched: {type(error).__name__}") from None


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ImageError(f"is larger than server.max_image_bytes ({max_bytes})")


def _from_data_url(url: str, max_bytes: int) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError("should be a data URL of the form data:image/png;base64,...")
    # Clients wrap lines, percent-encode, drop the padding and use the URL-safe alphabet.
    digits = "".join(unquote(payload).split()).rstrip("=")
    _check_size(len(digits) * 3 // 4, max_bytes)
    padding = "=" * (-len(digits) % 4)
    try:
        return base64.b64decode(digits + padding, altchars=b"-_", validate=True)
    except ValueError:
        raise ImageError("is not valid base64") from None


@cache
def _tls_context() -> SSLContext:
    return httpx.create_ssl_context()


async def _fetch(url: httpx.URL, hosts: Collection[str], max_bytes: int) -> bytes:
    _check_host(url, hosts)
    tls_context = await asyncio.to_thread(_tls_context)
    headers = {"accept-encoding": "identity"}  # a compressed body could grow past any limit
    async with httpx.AsyncClient(verify=tls_context, headers=headers, timeout=None, trust_env=False) as client:
        for _ in range(1 + _MAX_REDIRECTS):
            async with client.stream("GET", url) as response:
                if not response.next_request:
                    return await _read_body(response, max_bytes)
                url = response.next_request.url
                _check_host(url, hosts)
    raise ImageError(f"cannot be fetched: more than {_MAX_REDIRECTS} redirects")


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise ImageError(f"cannot be fetched: {response.url.host} answered {response.status_code}")
    data = bytearray()
    async for chunk in response.aiter_raw():
        data += chunk
        _check_size(len(data), max_bytes)
    return bytes(data)


def _check_host(url: httpx.URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https"):
        raise ImageError("should be a data URL, or an http or https URL; files are never read")
    host = url.netloc.decode()
    if host not in hosts:
        raise ImageError(f"is on {host[:_MAX_QUOTED_HOST]}, which server.image_hosts does not list; send a data URL")
