"""Reads the keys' files, and checks the TLS certificate, before anything depends on them."""

from typing import TYPE_CHECKING

from pydantic import TypeAdapter, ValidationError

from launcher.config.file import decode_text
from launcher.config.keys import secrets_given_twice
from launcher.config.schema import Config, KeyConfig, ServerConfig
from launcher.config.values import ApiKey
from launcher.errors import StartError

if TYPE_CHECKING:
    import ssl

_API_KEY = TypeAdapter[str](ApiKey)
_MOST_BYTES_READ = 8192  # more than the longest key takes, also in UTF-16


def with_credentials(config: Config) -> Config:
    """In the config that this returns, each secret is in `server.api_key` or `key.key`, wherever it came from."""
    server = config.server
    if server.tls_cert or server.tls_key:
        import ssl

        load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), server)
    if server.api_key_file:
        if server.api_key:
            raise StartError("set only one of server.api_key and server.api_key_file")
        server = server.model_copy(update={"api_key": _read_key(server.api_key_file, "server.api_key_file")})
    config = config.model_copy(update={"server": server, "key": _with_their_secrets(config.key)})
    if problems := list(secrets_given_twice(config)):
        raise StartError(*problems)
    return config


def _with_their_secrets(keys: tuple[KeyConfig, ...]) -> tuple[KeyConfig, ...]:
    """Raises StartError with the problems of all files at once."""
    complete = []
    problems = []
    for key in keys:
        try:
            secret = _read_key(key.key_file, f"key {key.name}'s key_file") if key.key_file else key.key
            complete.append(key.model_copy(update={"key": secret}))
        except StartError as error:
            problems.append(str(error))
    if problems:
        raise StartError(*problems)
    return tuple(complete)


def _read_key(path: str, setting: str) -> str:
    try:
        with open(path, "rb") as file:
            return _API_KEY.validate_python(decode_text(file.read(_MOST_BYTES_READ)))
    except OSError as error:
        raise StartError(f"cannot read {setting} {path}: {error.strerror}") from None
    except (ValidationError, UnicodeError):
        form = "up to 1,024 printable ASCII characters without spaces"
        raise StartError(f"{setting} {path} should hold one key of {form}, and nothing else") from None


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
