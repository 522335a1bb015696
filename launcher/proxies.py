"""Keeps a proxy from the environment out of connections to this machine, which gRPC and urllib would not."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssl import SSLContext
    from urllib.request import Request


def is_loopback(address: str) -> bool:
    return bool(re.fullmatch(r"(localhost|127\.[\d.]+|\[::1\])(:\d+)?", address))


def open_url(request: "Request", timeout: float, context: "SSLContext | None" = None) -> Any:
    from urllib.request import BaseHandler, HTTPSHandler, ProxyHandler, build_opener

    handlers: list[BaseHandler] = []
    if is_loopback(request.host):
        handlers.append(ProxyHandler({}))  # It replaces the default handler, which reads the environment.
    if context:
        handlers.append(HTTPSHandler(context=context))
    return build_opener(*handlers).open(request, timeout=timeout)
