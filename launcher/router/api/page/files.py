"""The page's files, and the headers that confine it."""

import hashlib
import pkgutil
import re
from functools import cache

from fastapi import HTTPException, Request, Response

_NAME = re.compile(r"(?:[a-z]{1,32}/)?[a-z_]{1,32}\.(css|js|svg)")  # it cannot lead out of the folder
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # for the images of a chat
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",  # so no other site can lure a click onto a button
    "require-trusted-types-for 'script'",  # with the next, the browser refuses to parse any string as markup
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # the browser asks each time, so it never mixes two versions
}


def page_response(request: Request, *, ends_in_slash: bool) -> Response:
    """Its links are relative, since a proxy may add any prefix. So they depend on how its own URL ends."""
    page = _read("index.html")
    if ends_in_slash:
        page = page.replace(b'="ui/', b'="')
    return _response(request, page, "text/html")


def file_response(request: Request, name: str) -> Response:
    match = _NAME.fullmatch(name)
    if not match:
        raise HTTPException(404)
    try:
        return _response(request, _read(name), _MEDIA_TYPES[match[1]])
    except FileNotFoundError:
        raise HTTPException(404) from None


@cache
def _read(name: str) -> bytes:
    """Through this package's loader, and so from the launcher's snapshot, which an upgrade does not reach."""
    contents = pkgutil.get_data(__package__, f"static/{name}")
    assert contents is not None, "the loader can read files"
    return contents


def _response(request: Request, contents: bytes, media_type: str) -> Response:
    etag = f'"{hashlib.sha256(contents).hexdigest()[:32]}"'
    headers = {**_HEADERS, "etag": etag}
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(contents, media_type=media_type, headers=headers)
