"""The API key and the TLS certificate, as both servers use them."""

import hashlib
import hmac
import ssl
from pathlib import Path

import grpc

from launcher.config.credentials import load_certificate
from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import Kind, RequestError


def check_key(config: ServerConfig, authorization: str) -> None:
    if config.api_key is None:
        return
    scheme, _, given = authorization.strip().partition(" ")
    # Digests, so that not even the key's length shows in the time.
    digests = [hashlib.sha256(each.encode(errors="replace")).digest() for each in (given.strip(), config.api_key)]
    if not hmac.compare_digest(*digests) or scheme.lower() != "bearer":
        raise RequestError(
            Kind.UNAUTHORIZED, "this server needs its API key, as the header `Authorization: Bearer KEY`"
        )


class Certificate:
    """New connections get the one that was renewed last."""

    def __init__(self, config: ServerConfig) -> None:
        self.renew(config)
        self.for_http = self._context
        self.for_http.sni_callback = lambda connection, *_: setattr(connection, "context", self._context)

    def renew(self, config: ServerConfig) -> None:
        load_certificate(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), config)
        key, chain = (Path(str(path)).read_bytes() for path in (config.tls_key, config.tls_cert))
        self._context, self._grpc = context, grpc.ssl_server_certificate_configuration([(key, chain)])

    @property
    def for_grpc(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._grpc, lambda: self._grpc)
