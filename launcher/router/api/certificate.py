"""The TLS certificate, as both servers use it."""

import ssl
from pathlib import Path

import grpc

from launcher.config.credentials import load_certificate
from launcher.config.schema import ServerConfig


class Certificate:
    """New connections get the one that was renewed last."""

    def __init__(self, config: ServerConfig) -> None:
        self.renew(config)
        # A listening socket keeps its first context for good, so that one hands each handshake to the latest.
        self.for_http = self._latest_for_http
        self.for_http.sni_callback = self._switch_to_latest

    @property
    def for_grpc(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._latest_for_grpc, lambda: self._latest_for_grpc)

    def renew(self, config: ServerConfig) -> None:
        """If it raises, both servers keep the old certificate."""
        for_http = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        load_certificate(for_http, config)
        key = Path(str(config.tls_key)).read_bytes()
        chain = Path(str(config.tls_cert)).read_bytes()
        self._latest_for_grpc = grpc.ssl_server_certificate_configuration([(key, chain)])
        self._latest_for_http = for_http

    def _switch_to_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._latest_for_http
