"""A Python client for the gRPC API."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import grpc

from launcher.proxies import is_loopback
from launcher.records import as_dict
from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceStub

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text to continue, token ids, or chat messages with the fields of ChatMessage, such as `role` and `content`."""

_Response = TypeVar("_Response")
NO_SERVER = "no gRPC server answers"
_NO_LIMIT = -1
# gRPC's own messages start like this when no server was reached.
_CONNECTION_FAILURES = ("failed to connect", "DNS resolution failed", "errors resolving")
_RECONNECT_SECONDS = 20.0  # for a router to be replaced
_RECONNECT_PAUSE = 0.1
_MOST_BREAKS = 10  # with no token between them
_SERVERS_OWN_ERROR = "x-error-kind"  # a trailer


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
    reasoning: str = ""
    # Each has an index, an id, a name, and arguments as JSON text. In a stream, a call's later pieces have only
    # its index and more of its arguments.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Client(AbstractContextManager["Client"]):
    """Safe to share among threads. `parameters` are the fields of GenerateRequest, such as max_tokens.

    If its connection breaks, as when the router is replaced, a call is made again and a stream goes on where it was.
    """

    def __init__(
        self, address: str = "127.0.0.1:8001", *, api_key: str | None = None, tls: bool | str | os.PathLike[str] = False
    ) -> None:
        """`tls` is True to trust the usual authorities, or the file of the certificate to trust."""
        self._address = address
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        self._channel = _open_channel(address, tls)
        self._stub = InferenceStub(self._channel)
        self._has_reached_server = False

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Any) -> Result:
        return _result(self._call(self._stub.Generate, _request(prompt, parameters), timeout))

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **parameters: Any) -> Iterator[Result]:
        """Closing the iterator cancels the request."""
        request = _request(prompt, parameters)
        tries = _Tries(timeout)
        while True:
            resumed_at = len(request.resume_token_ids)
            call = self._stub.GenerateStream(request, timeout=tries.time_left, metadata=self._metadata)
            try:
                for response in call:
                    if response.position < resumed_at:  # version 0.1.0 would begin the answer again
                        raise ClientError("UNAVAILABLE", "the stream broke, and this server cannot resume it")
                    self._has_reached_server = True
                    tries.note_headway()
                    request.resume_token_ids.extend(response.token_ids)
                    yield _result(response)
                    if response.finish_reason:
                        _wait_for_end(call)
                        return
                return
            except grpc.RpcError as error:
                self._pause_or_raise(error, tries)
            finally:
                call.cancel()

    def embed(
        self, inputs: str | Sequence[str] | Sequence[Sequence[int]], *, timeout: float | None = None, **parameters: Any
    ) -> list[list[float]]:
        """A vector for each text, or each list of token ids. `parameters` are the fields of EmbedRequest."""
        request = api.EmbedRequest(**parameters)
        for each in [inputs] if isinstance(inputs, str) else inputs:
            if isinstance(each, str):
                request.texts.append(each)
            else:
                request.token_ids.add().ids.extend(each)
        return [list(each.values) for each in self._call(self._stub.Embed, request, timeout).embeddings]

    def rerank(
        self, query: str, documents: Sequence[str], *, timeout: float | None = None, **parameters: Any
    ) -> list[dict[str, Any]]:
        """The `index` and `relevance_score` of each document, best first. `parameters` are those of RerankRequest."""
        if isinstance(documents, str):
            raise TypeError("documents should be a list of texts, and not one text")
        request = api.RerankRequest(query=query, documents=documents, **parameters)
        return [as_dict(result) for result in self._call(self._stub.Rerank, request, timeout).results]

    def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], *, model: str = "", timeout: float | None = 30
    ) -> list[int]:
        request = api.TokenizeRequest(**_prompt_field(prompt), model=model)
        return list(self._call(self._stub.Tokenize, request, timeout).token_ids)

    def info(self, *, model: str = "", timeout: float | None = 30) -> dict[str, Any]:
        return as_dict(self._call(self._stub.GetInfo, api.GetInfoRequest(model=model), timeout))

    def status(self, *, timeout: float | None = 30) -> dict[str, Any]:
        """The same as the /status route."""
        return as_dict(self._call(self._stub.GetStatus, api.GetStatusRequest(), timeout))

    def close(self) -> None:
        self._channel.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., _Response], request: object, timeout: float | None) -> _Response:
        tries = _Tries(timeout)
        while True:
            try:
                response = method(request, timeout=tries.time_left, metadata=self._metadata)
            except grpc.RpcError as error:
                self._pause_or_raise(error, tries)
            else:
                self._has_reached_server = True
                return response

    def _pause_or_raise(self, error: grpc.RpcError, tries: "_Tries") -> None:
        """Returns if the call should be made again. A server that was never there is not waited for."""
        trailers: Any = error.trailing_metadata() or ()
        is_servers_own = _SERVERS_OWN_ERROR in dict(trailers)
        has_connected = not (error.details() or "").startswith(_CONNECTION_FAILURES)
        self._has_reached_server = self._has_reached_server or has_connected
        is_broken = error.code() == grpc.StatusCode.UNAVAILABLE and not is_servers_own
        if is_broken and has_connected:
            tries.note_break()
        if not (is_broken and self._has_reached_server and tries.may_try_again()):
            raise self._client_error(error) from None
        time.sleep(_RECONNECT_PAUSE)

    def _client_error(self, error: grpc.RpcError) -> ClientError:
        code = error.code().name
        message = error.details() or code
        if message.startswith(_CONNECTION_FAILURES):
            message = f"{NO_SERVER} at {self._address} (by default it is on the HTTP port + 1): {message}"
        return ClientError(code, message)


class _Tries:
    """The time that is left for one call, and for getting its connection back."""

    def __init__(self, timeout: float | None) -> None:
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._give_up_at: float | None = None
        self._breaks = 0

    @property
    def time_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def note_headway(self) -> None:
        self._give_up_at = None
        self._breaks = 0

    def note_break(self) -> None:
        self._give_up_at = None
        self._breaks += 1

    def may_try_again(self) -> bool:
        now = time.monotonic()
        self._give_up_at = self._give_up_at or now + _RECONNECT_SECONDS
        last_chance = min(self._give_up_at, self._deadline or math.inf)
        return self._breaks <= _MOST_BREAKS and now + _RECONNECT_PAUSE < last_chance


def _wait_for_end(call: Iterator[api.GenerateResponse]) -> None:
    """So that the server counts the request as finished. The answer is whole, however the call ends."""
    with suppress(grpc.RpcError):
        next(call, None)


def _open_channel(address: str, tls: bool | str | os.PathLike[str]) -> grpc.Channel:
    options = [
        ("grpc.max_receive_message_length", _NO_LIMIT),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
    ]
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
    if parameters.get("tools"):
        parameters["tools"] = [_with_json_as_text(tool, "parameters") for tool in parameters["tools"]]
    parameters = _with_json_as_text(parameters, "json_schema", "chat_template_kwargs")
    return api.GenerateRequest(**_prompt_field(prompt), **parameters)


def _with_json_as_text(fields: Any, *names: str) -> Any:
    if not isinstance(fields, Mapping):
        return fields
    return {**fields, **{name: json.dumps(fields[name]) for name in names if isinstance(fields.get(name), Mapping)}}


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
        reasoning=response.reasoning,
        tool_calls=[as_dict(call) for call in response.tool_calls],
    )
