"""A Python client for the gRPC API."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import grpc

from launcher.proxies import is_loopback
from launcher.records import as_dict
from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text to continue, token ids, or chat messages with `role`, `content` and perhaps `images`."""

_Response = TypeVar("_Response")
_NO_LIMIT = -1
# gRPC's own messages start like this when no server was reached.
_CONNECTION_FAILURES = ("failed to connect", "DNS resolution failed", "errors resolving")


class ClientError(Exception):
    """The server refused or failed a call, or was not there. `code` is the gRPC status, such as "UNAVAILABLE"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, kw_only=True)
class Result:
    """An answer, or a piece of one. The last piece has the finish reason and the counts."""

    text: str
    token_ids: list[int]
    logprobs: list[float]  # There is one for each token, if they were asked for.
    top_logprobs: list[dict[int, float]]
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None


class Client(AbstractContextManager["Client"]):
    """Safe to share among threads. `parameters` are the fields of GenerateRequest, such as max_tokens."""

    def __init__(
        self, address: str = "127.0.0.1:8001", *, api_key: str | None = None, tls: bool | str | os.PathLike[str] = False
    ) -> None:
        """`tls` is True to trust the usual authorities, or the file of the certificate to trust."""
        self._address = address
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        self._channel = _open_channel(address, tls)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Any) -> Result:
        return _result(self._call(self._stub.Generate, _request(prompt, parameters), timeout))

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Any) -> Iterator[Result]:
        """Closing the iterator cancels the request."""
        call = self._stub.GenerateStream(_request(prompt, parameters), timeout=timeout, metadata=self._metadata)
        try:
            yield from map(_result, call)
        except grpc.RpcError as error:
            raise self._client_error(error) from None
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Sequence[Mapping[str, Any]], *, timeout: float | None = 30) -> list[int]:
        request = api.TokenizeRequest(**_prompt_field(prompt))
        return list(self._call(self._stub.Tokenize, request, timeout).token_ids)

    def info(self, *, timeout: float | None = 30) -> dict[str, Any]:
        return as_dict(self._call(self._stub.GetInfo, api.GetInfoRequest(), timeout))

    def status(self, *, timeout: float | None = 30) -> dict[str, Any]:
        """The same as the /status route."""
        return as_dict(self._call(self._stub.GetStatus, api.GetStatusRequest(), timeout))

    def close(self) -> None:
        self._channel.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., _Response], request: object, timeout: float | None) -> _Response:
        try:
            return method(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._client_error(error) from None

    def _client_error(self, error: grpc.RpcError) -> ClientError:
        code = error.code().name
        message = error.details() or code
        if message.startswith(_CONNECTION_FAILURES):
            message = f"no gRPC server answers at {self._address} (by default it is on the HTTP port + 1): {message}"
        return ClientError(code, message)


def _open_channel(address: str, tls: bool | str | os.PathLike[str]) -> grpc.Channel:
    options = [("grpc.max_receive_message_length", _NO_LIMIT)]
    if is_loopback(address):
        options.append(("grpc.enable_http_proxy", 0))
    if not tls:
        return grpc.insecure_channel(address, options)
    certificate = None if tls is True else Path(tls).read_bytes()
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate), options)


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if len(prompt) > 0 and isinstance(prompt[0], Mapping):
        return {"messages": prompt}
    return {"token_ids": prompt}


def _request(prompt: Prompt, parameters: dict[str, Any]) -> api.GenerateRequest:
    if isinstance(parameters.get("stop"), str):
        parameters["stop"] = [parameters["stop"]]
    if isinstance(parameters.get("json_schema"), Mapping):
        parameters["json_schema"] = json.dumps(parameters["json_schema"])
    return api.GenerateRequest(**_prompt_field(prompt), **parameters)


def _result(response: api.GenerateResponse) -> Result:
    done = bool(response.finish_reason)
    return Result(
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=[each.logprob for each in response.logprobs],
        top_logprobs=[dict(zip(each.top_token_ids, each.top_logprobs, strict=True)) for each in response.logprobs],
        finish_reason=response.finish_reason or None,
        prompt_tokens=response.usage.prompt_tokens if done else None,
        completion_tokens=response.usage.completion_tokens if done else None,
    )
