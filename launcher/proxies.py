"""Connections to a server, and why one has failed.

A proxy from the environment is kept out of those to this machine, which gRPC and urllib would not do.
"""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssl import SSLContext
    from urllib.request import Request


def is_loopback(address: str) -> bool:
    """A connection to 0.0.0.0 stays on this machine too."""
    return bool(re.fullmatch(r"(localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?\])(:\d+)?", address))


def open_url(request: "Request", timeout: float | None, context: "SSLContext | None" = None) -> Any:
    from urllib.request import BaseHandler, HTTPSHandler, ProxyHandler, build_opener

    handlers: list[BaseHandler] = []
    if is_loopback(request.host):
        handlers.append(ProxyHandler({}))  # It replaces the default handler, which reads the environment.
    if context:
        handlers.append(HTTPSHandler(context=context))
    return build_opener(*handlers).open(request, timeout=timeout)


def why_unreachable(url: str, error: Exception) -> str:
    """Puts what `open_url` or its response has raised into words, with advice."""
    import http.client
    import socket
    import ssl
    import urllib.error

    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    match cause:
        case ssl.SSLCertVerificationError():
            why = f"its certificate is refused ({cause.verify_message.rstrip('.')}); --ca-cert names one to trust"
        case ssl.SSLError() if cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            why = "it does not speak TLS; try http://, without --tls or --ca-cert"
        case ConnectionRefusedError():
            why = "nothing listens there; is the server running, and is --url its HTTP address?"
        case ConnectionError() | http.client.IncompleteRead():
            why = "it closed the connection"
            if url.startswith("http://"):
                why += "; if the server has TLS, use https://"
        case http.client.BadStatusLine():
            why = "it does not speak HTTP/1; if that is the gRPC port, the HTTP port is by default the one below it"
        case socket.gaierror():
            why = f"its host's name cannot be looked up ({cause.strerror})"
        case TimeoutError():
            why = "it took too long; check the address, and any firewall on the way"
        case _:
            why = str(cause)
    return f"no answer from {url}: {why}"
