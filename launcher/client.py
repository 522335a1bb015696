"""A Python client for the gRPC API."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from launcher.proxies import is_loopback
from launcher.records import as_dict
from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text to continue, token ids, or chat messages with `role`, `content` and perhaps `images`."""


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
    logprobs: list[float]  # one per token, if asked for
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
        self._address, options = address, [("grpc.max_receive_message_length", -1)]
        if is_loopback(address):
            options.append(("grpc.enable_http_proxy", 0))
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        if tls:
            trusted = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
            self._channel = grpc.secure_channel(address, trusted, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Any) -> Result:
        with self._errors():
            return _result(self._stub.Generate(_request(prompt, parameters), timeout=timeout, metadata=self._metadata))

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Any) -> Iterator[Result]:
        """Closing the iterator cancels the request."""
        call = self._stub.GenerateStream(_request(prompt, parameters), timeout=timeout, metadata=self._metadata)
        try:
            with self._errors():
                yield from map(_result, call)
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Sequence[Mapping[str, Any]], *, timeout: float | None = 30) -> list[int]:
        with self._errors():
            return list(
                self._stub.Tokenize(
                    api.TokenizeRequest(**_prompt_field(prompt)), timeout=timeout, metadata=self._metadata
                ).token_ids
            )

    def info(self, *, timeout: float | None = 30) -> dict[str, Any]:
        with self._errors():
            return as_dict(self._stub.GetInfo(api.GetInfoRequest(), timeout=timeout, metadata=self._metadata))

    def status(self, *, timeout: float | None = 30) -> dict[str, Any]:
        """The same as the /status route."""
        with self._errors():
            return as_dict(self._stub.GetStatus(api.GetStatusRequest(), timeout=timeout, metadata=self._metadata))

    def close(self) -> None:
        self._channel.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or error.code().name
            if message.startswith(("failed to connect", "DNS resolution failed", "errors resolving")):
                message = (
                    f"no gRPC server answers at {self._address} (by default it is on the HTTP port + 1): {message}"
                )
            raise ClientError(error.code().name, message) from None


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    return {"messages" if len(prompt) and isinstance(prompt[0], Mapping) else "token_ids": prompt}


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
