"""Which of a worker's paths stands for which of ours. A client chooses neither the host nor what is above `url`."""

import re
import string
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from starlette.types import Scope

from launcher.router.requests.errors import ErrorKind, RequestError

_VERSION = "/v1"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0", "::1", "::")
_PARENT = re.compile(r"[/\\]\.\.(?:[/\\;?#]|$)")  # in any way that some server reads as that


def own_target(scope: Scope) -> str:
    """The request's path and query as the client spelt them, without server.root_path."""
    root = scope["root_path"]
    path: str = scope["path"].removeprefix(root)
    if not path.startswith("/") or _PARENT.search(unquote(path)):  # a proxy before the worker may decode it again
        raise RequestError(ErrorKind.INVALID, "the path of a request for a worker must start with / and have no ..")
    spelt = scope["raw_path"].decode()
    spellings = [each for each in (spelt, spelt.removeprefix(root)) if each.startswith("/") and unquote(each) == path]
    target = spellings[0] if spellings else quote(path)
    query = quote(scope["query_string"], safe=string.punctuation)
    return f"{target}?{query}" if query else target


class Address:
    """A worker's `url`."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.scheme = parts.scheme
        self.host = parts.hostname or ""
        self.port = parts.port or _DEFAULT_PORTS[parts.scheme]
        self.authority = parts.netloc
        self._prefix = quote(parts.path.rstrip("/"), safe=string.punctuation)
        self._shared = _VERSION if self._prefix.endswith(_VERSION) else ""  # what our paths and the prefix both have

    def target(self, own: str) -> str:
        return self._prefix + (own.removeprefix(self._shared) if own.startswith(f"{self._shared}/") else own)

    def own_location(self, location: str, root_path: str) -> str | None:
        """Where a client finds what the worker points to. None if that cannot be reached through us."""
        try:
            parts = urlsplit(location)
            port = parts.port or _DEFAULT_PORTS.get(parts.scheme or self.scheme)
        except ValueError:
            return None
        is_the_worker = port == self.port and parts.hostname in (self.host, *_THIS_MACHINE)
        if not is_the_worker and (parts.netloc or not parts.path.startswith("/")):
            return location
        if not f"{parts.path}/".startswith(f"{self._prefix}/"):
            return None
        rest = parts.path.removeprefix(self._prefix).lstrip("/\\")  # two slashes would name a host
        return urlunsplit(("", "", f"{root_path}{self._shared}/{rest}", parts.query, parts.fragment))
