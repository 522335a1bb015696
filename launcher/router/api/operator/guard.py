"""Decides whether a client may give commands."""

import ipaddress
import re
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import Scope

from launcher.router.api.protocol import key_of

_PROXY_HEADER = re.compile(r"via|cdn-loop|x-envoy-.*|x-original-.*|.*forwarded.*|.*-(real|client|connecting)-?ip")
_FORWARDED_HOST = re.compile(r'(?:^|[;,\s])host="?([^";,\s]+)', re.IGNORECASE)
_PORT = re.compile(r":\d+$")
_NOT_FROM_ANOTHER_SITE = ("same-origin", "none")  # the second is the user's own doing, such as a bookmark
_MAX_QUOTED = 100
_NEEDS_A_KEY = "set server.api_key, or add a [[key]] with admin = true"
_ANOTHER_SITE = "commands are not taken from the pages of other sites"


def why_not_admin(scope: Scope) -> str:
    """It is empty if this request may give commands."""
    key = key_of(scope)
    headers = Headers(scope=scope)
    if key.name is None:
        return _why_not_local(scope, headers) or _why_cross_site(headers, may_be_proxied=False)
    if not key.is_admin:
        return f"key {key.name} may not give commands; that needs a key with admin = true"
    return _why_cross_site(headers, may_be_proxied=True)


def _why_not_local(scope: Scope, headers: Headers) -> str:
    peer, _ = scope["client"] or ("", 0)  # the socket's own, which no header can change
    if not _is_loopback_address(peer):
        return f"a server without keys takes commands only from its own machine, over loopback; {_NEEDS_A_KEY}"
    for name in headers:
        if _PROXY_HEADER.fullmatch(name):
            sign = f"this request has the header {name[:_MAX_QUOTED]}"
            return f"a server without keys takes no commands through a proxy, and {sign}; {_NEEDS_A_KEY}"
    # Any other name may be a stranger's that now resolves to this machine, whose pages would count as our own.
    if not _is_loopback_name(headers.get("host", "")):
        return f"a server without keys takes commands only at localhost or 127.0.0.1; use one, or {_NEEDS_A_KEY}"
    return ""


def _why_cross_site(headers: Headers, *, may_be_proxied: bool) -> str:
    """A browser sends Sec-Fetch-Site only over HTTPS and to localhost, but Origin with every POST."""
    site = headers.get("sec-fetch-site")
    if site is not None and site not in _NOT_FROM_ANOTHER_SITE:
        return _ANOTHER_SITE
    origin = headers.get("origin")
    if origin is None or (site and may_be_proxied):
        return ""
    authority = origin.lower().partition("://")[2]
    names = (authority, _PORT.sub("", authority)) if may_be_proxied else (authority,)  # nginx's $host lacks the port
    if authority and any(host.strip().lower() in names for host in _own_hosts(headers)):
        return ""
    return f"{_ANOTHER_SITE}; if this page is the server's own, have the proxy pass on Host or set X-Forwarded-Host"


def _own_hosts(headers: Headers) -> Iterator[str]:
    """What the browser may have called this server. Another site's page cannot set any of these."""
    yield headers.get("host", "")
    yield from headers.get("x-forwarded-host", "").split(",")
    yield from _FORWARDED_HOST.findall(headers.get("forwarded", ""))


def _is_loopback_name(host: str) -> bool:
    name = _PORT.sub("", host.lower()).strip("[]").removesuffix(".")
    return name == "localhost" or _is_loopback_address(name)


def _is_loopback_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    mapped = address.ipv4_mapped if address.version == 6 else None  # as a socket on "::" shows an IPv4 peer
    return (mapped or address).is_loopback
