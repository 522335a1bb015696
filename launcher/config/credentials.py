"""Reads the API key's file, and checks the TLS certificate, before anything depends on them."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from launcher.config.schema import Config, ServerConfig
from launcher.errors import StartError

if TYPE_CHECKING:
    import ssl


def with_credentials(config: Config) -> Config:
    """In the config that this returns, the key is in `api_key`, wherever it came from."""
    server = config.server
    if server.tls_cert or server.tls_key:
        import ssl

        load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server)
    if not server.api_key_file:
        return config
    if server.api_key:
        raise StartError("set only one of server.api_key and server.api_key_file")
    return config.model_copy(update={"server": _with_key_from(server.api_key_file, server)})


def _with_key_from(path: str, server: ServerConfig) -> ServerConfig:
    try:
        key = Path(path).read_text(encoding="utf-8-sig")
        return ServerConfig.model_validate({**dict(server), "api_key": key})
    except OSError as error:
        raise StartError(f"cannot read server.api_key_file {path}: {error.strerror}") from None
    except (ValidationError, UnicodeError):
        raise StartError(f"server.api_key_file {path} should hold one key of printable ASCII characters") from None


def load_certificate(context: "ssl.SSLContext", server: ServerConfig) -> None:
    def refuse_to_prompt() -> str:
        raise StartError(f"server.tls_key {server.tls_key} has a passphrase; remove it with `openssl pkey`")

    if not (server.tls_cert and server.tls_key):
        raise StartError("TLS needs both server.tls_cert and server.tls_key")
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key, refuse_to_prompt)
    except OSError as error:
        raise StartError(
            f"cannot use server.tls_cert {server.tls_cert} with server.tls_key {server.tls_key}: {_explain(error)}"
        ) from None


def _explain(error: OSError) -> str | None:
    from_openssl = hasattr(error, "reason")
    if not from_openssl:
        return error.strerror
    if "MISMATCH" in str(error):
        return "the key is another certificate's"
    return "they should be PEM files"
