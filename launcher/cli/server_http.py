"""Talks to a running server over HTTP, for the commands that take `--url`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from launcher.cli.usage import UsageError
from launcher.proxies import open_url, why_unreachable

if TYPE_CHECKING:
    from ssl import SSLContext

_TIMEOUT_SECONDS = 10
_ERROR_BYTES_READ = 1 << 16
_EVENT_PREFIX = b"data:"
_FROM_A_PROXY = (502, 503, 504)
# People paste the address of a route, from a browser or from a client's settings. What precedes it is the root_path.
_ROUTE = re.compile(r"/(v1(/models|/completions|/chat/completions)?|ui|status|health|metrics)$")


class Unreachable(Exception):
    """No shardkeeper has answered. The message says what to do about it."""


class Refused(Exception):
    """The server has answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ServerHttp:
    url: str
    api_key: str | None = field(repr=False)
    ca_cert: Path | None

    @classmethod
    def at(cls, url: str, api_key: str | None, ca_cert: Path | None, *, tls: bool = False) -> "ServerHttp":
        """Takes the options as the user gave them."""
        return cls(_root_url(url, has_tls=tls or bool(ca_cert)), clean_key(api_key), ca_cert)

    @property
    def tls_context(self) -> "SSLContext | None":
        import ssl

        try:
            return ssl.create_default_context(cafile=self.ca_cert) if self.ca_cert else None
        except ssl.SSLError:
            raise UsageError(f"--ca-cert needs a certificate in PEM form, and {self.ca_cert} holds none") from None

    def get(self, path: str) -> Any:
        with self._open("GET", path) as response:
            return self._json(response.read())

    def post(self, path: str, body: object = None, timeout: float | None = _TIMEOUT_SECONDS) -> Any:
        with self._open("POST", path, body, timeout) as response:
            return self._json(response.read())

    def status(self, *, with_memory: bool = False) -> dict[str, Any]:
        report = self.get("/status?memory=true" if with_memory else "/status")
        if not isinstance(report, dict) or "launcher_pid" not in report:
            raise self._not_ours("its /status is another program's")
        return report

    def events(self, path: str, body: object) -> Iterator[Any]:
        """Posts a request, and yields the JSON events of its stream. It waits as long as the server does."""
        with self._open("POST", path, body, timeout=None) as response:
            for line in response:
                data = line.removeprefix(_EVENT_PREFIX).strip()
                is_whole = line.endswith(b"\n")
                if line.startswith(_EVENT_PREFIX) and data.startswith(b"{") and is_whole:
                    yield self._json(data)

    @contextmanager
    def _open(
        self, method: str, path: str, body: object = None, timeout: float | None = _TIMEOUT_SECONDS
    ) -> Iterator[Any]:
        import http.client
        import urllib.error
        import urllib.request

        request = urllib.request.Request(self.url + path, method=method)
        if self.api_key:
            request.add_header("Authorization", f"Bearer {self.api_key}".encode().decode("latin-1"))
        if body is not None:
            request.add_header("Content-Type", "application/json")
            request.data = json.dumps(body).encode()
        try:
            try:
                with open_url(request, timeout, self.tls_context) as response:
                    yield response
            except urllib.error.HTTPError as error:
                raise self._refusal(urlsplit(path).path, error.code, error.read(_ERROR_BYTES_READ)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unreachable(why_unreachable(self.url, error)) from None

    def _json(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except ValueError:
            raise self._not_ours("its answer is not JSON") from None

    def _refusal(self, path: str, status: int, body: bytes) -> Exception:
        if status == 401 and self.api_key:
            return Refused(status, f"{self.url} does not accept this API key; check LAUNCHER_API_KEY or --api-key")
        if status == 401:
            return Refused(status, f"{self.url} needs its API key; set LAUNCHER_API_KEY")
        try:
            message = str(json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            if status in _FROM_A_PROXY:
                return Unreachable(f"no answer from {self.url}: a proxy says {status}; is the server running?")
            return self._not_ours(f"it answers {path} with the status {status}")
        if status == 404 and message.endswith(f"{path}: Not Found"):
            advice = "any path in --url must be the server's root_path, and an older server lacks some routes"
            return Unreachable(f"{self.url} has no route {path}; {advice}")
        return Refused(status, message)

    def _not_ours(self, sign: str) -> Unreachable:
        return Unreachable(f"{self.url} does not look like shardkeeper: {sign}; check --url")


def clean_key(api_key: str | None) -> str | None:
    """The error of an HTTP library would quote a key that cannot be a header."""
    api_key = (api_key or "").strip().removeprefix("\ufeff")
    if not api_key.isprintable():
        raise UsageError("the API key holds a line break or another control character")
    return api_key or None


def _root_url(written: str, *, has_tls: bool) -> str:
    """Completes an address, and cuts it down to what stands before every route."""
    url = written.strip()
    if re.fullmatch(r":?\d+", url):
        url = f"127.0.0.1:{url.lstrip(':')}"
    if "://" not in url:
        url = f"http://{url}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:  # It is not repeated, since it may hold a password.
        raise UsageError("the server's URL cannot hold a user or a password; put an API key in LAUNCHER_API_KEY")
    if not is_valid or " " in url:
        raise UsageError(f"{written!r} is not a server's URL, such as http://127.0.0.1:8000")
    scheme = "https" if has_tls else parts.scheme
    return f"{scheme}://{parts.netloc}{_ROUTE.sub('', parts.path.rstrip('/'))}"
