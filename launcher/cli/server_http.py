"""Talks to a running server over HTTP, for the commands that take `--url`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.cli.options import http_url
from launcher.proxies import open_url

_TIMEOUT_SECONDS = 10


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
    api_key: str | None
    ca_cert: Path | None

    @classmethod
    def at(cls, url: str, api_key: str | None, ca_cert: Path | None) -> "ServerHttp":
        root = http_url(url, "https" if ca_cert else "http")
        return cls(root.removesuffix("/status").removesuffix("/v1").removesuffix("/ui"), api_key, ca_cert)

    def get(self, path: str) -> Any:
        return self._send("GET", path)

    def post(self, path: str) -> Any:
        return self._send("POST", path)

    def _send(self, method: str, path: str) -> Any:
        import http.client
        import ssl
        import urllib.error
        import urllib.request

        headers = {"Authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}
        try:
            request = urllib.request.Request(self.url + path, headers=headers, method=method)
            tls_context = ssl.create_default_context(cafile=self.ca_cert) if self.ca_cert else None
            try:
                with open_url(request, _TIMEOUT_SECONDS, tls_context) as response:
                    return json.load(response)
            except urllib.error.HTTPError as error:
                raise self._refusal(error.code, error.read()) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._unreachable(getattr(error, "reason", error)) from None

    def _refusal(self, status: int, body: bytes) -> Exception:
        if status == 401:
            return Refused(status, f"{self.url} needs its API key; set LAUNCHER_API_KEY")
        try:
            return Refused(status, json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return self._unreachable(f"HTTP status {status}")

    def _unreachable(self, reason: object) -> Unreachable:
        return Unreachable(
            f"no answer from {self.url} ({reason}); is the server running, and is --url its HTTP address?"
        )
