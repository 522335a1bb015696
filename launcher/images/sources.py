"""Gets the bytes that an image URL stands for. Nothing is ever read from a path."""

import asyncio
import base64
from collections.abc import Collection
from functools import cache
from ssl import SSLContext
from urllib.parse import unquote

import httpx

from launcher.images.decode import ImageError

_SECONDS = 20
_REDIRECTS = 3


def is_remote(source: bytes | str) -> bool:
    return isinstance(source, str) and source[:5].lower() != "data:"


async def read(source: bytes | str, hosts: Collection[str], max_bytes: int) -> bytes:
    if isinstance(source, bytes):
        _check_size(len(source), max_bytes)
        return source
    if not is_remote(source):
        return await asyncio.to_thread(_from_data_url, source, max_bytes)
    try:
        async with asyncio.timeout(_SECONDS):
            return await _fetch(httpx.URL(source), hosts, max_bytes)
    except TimeoutError:
        raise ImageError(f"was not fetched within {_SECONDS} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:  # their text may quote a signed URL
        raise ImageError(f"cannot be fetched: {type(error).__name__}") from None


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ImageError(f"is larger than server.max_image_bytes ({max_bytes})")


def _from_data_url(url: str, max_bytes: int) -> bytes:
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError("should be a data URL of the form data:image/png;base64,...")
    text = "".join(unquote(text).split()).rstrip("=")
    _check_size(len(text) * 3 // 4, max_bytes)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise ImageError("is not valid base64") from None


@cache
def _trusted() -> SSLContext:
    return httpx.create_ssl_context()


async def _fetch(url: httpx.URL, hosts: Collection[str], max_bytes: int) -> bytes:
    _check_host(url, hosts)
    options = {"headers": {"accept-encoding": "identity"}, "timeout": None, "trust_env": False}
    async with httpx.AsyncClient(verify=await asyncio.to_thread(_trusted), **options) as client:  # type: ignore[arg-type]
        for _ in range(1 + _REDIRECTS):
            async with client.stream("GET", url) as response:
                if response.next_request:
                    _check_host(url := response.next_request.url, hosts)
                    continue
                if response.status_code != 200:
                    raise ImageError(f"cannot be fetched: {url.host} answered {response.status_code}")
                data = bytearray()
                async for chunk in response.aiter_raw():
                    data += chunk
                    _check_size(len(data), max_bytes)
                return bytes(data)
    raise ImageError(f"cannot be fetched: more than {_REDIRECTS} redirects")


def _check_host(url: httpx.URL, hosts: Collection[str]) -> None:
    if url.scheme not in ("http", "https"):
        raise ImageError("should be a data URL, or an http or https URL; files are never read")
    if (host := url.netloc.decode()) not in hosts:
        raise ImageError(f"is on {host[:200]}, which server.image_hosts does not list; send a data URL")
