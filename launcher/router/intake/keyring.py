"""The keys of one config, by the secrets that requests bring."""

import hashlib
from collections.abc import Mapping
from typing import Any

from launcher.config import Config
from launcher.config.keys import SERVER_KEY_NAME, model_grants
from launcher.config.schema import KeyConfig
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.requests.key import ANYONE, Key

_HOW_TO_SEND = "as the header `Authorization: Bearer KEY` or `x-api-key: KEY`"


class Keyring:
    def __init__(self, config: Config) -> None:
        self.is_open = not config.has_keys
        # By digest, so that the time which a lookup takes tells nothing about a secret.
        self._by_digest: dict[bytes, Key] = {}
        if config.server.api_key:
            self._by_digest[_digest(config.server.api_key)] = Key(SERVER_KEY_NAME, is_admin=True)
        grants = model_grants(config)
        for table in config.key:
            assert table.key, "its file has not been read"
            self._by_digest[_digest(table.key)] = _rights(table, grants)
        self._by_name = {key.name: key for key in self._by_digest.values()}
        self.names = [name for name in self._by_name if name]

    def identify(self, headers: Mapping[str, Any]) -> Key:
        """Anthropic's clients send a header of their own, and may send both."""
        if self.is_open:
            return ANYONE
        scheme, _, credentials = str(headers.get("authorization", "")).strip().partition(" ")
        bearer = credentials if scheme.lower() == "bearer" else ""
        for secret in (bearer, str(headers.get("x-api-key", ""))):
            if key := self._by_digest.get(_digest(secret.strip())):
                return key
        raise RequestError(ErrorKind.UNAUTHORIZED, f"this server needs its API key, {_HOW_TO_SEND}")

    def latest(self, key: Key) -> Key:
        """For a request that was accepted before a reload. One whose key has gone keeps the rights that it had."""
        return self._by_name.get(key.name, key)


def _rights(table: KeyConfig, grants: Mapping[str, list[str]]) -> Key:
    models = None
    if table.models is not None:
        models = frozenset(name for listed in table.models for name in grants[listed])
    return Key(table.name, models, table.priority, table.max_requests, table.admin)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
