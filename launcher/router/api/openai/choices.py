"""One choice of an OpenAI answer. It gathers events: all of them for a whole answer, and one token's for a chunk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Finish, PromptToken
from launcher.router.api.json_text import JsonArray
from launcher.router.api.openai.bodies import Style
from launcher.router.api.protocol import Json
from launcher.text.calls import CallDelta
from launcher.text.stream import REPLACEMENT_CHARACTER
from shard_proto.v1.inference_pb2 import TokenLogprobs

_LEAST_LOGPROB = -9999.0  # JSON has no -inf
_FINISH_REASONS = {
    None: None,
    Finish.END_TOKEN: "stop",
    Finish.STOP_STRING: "stop",
    Finish.TOOL_CALLS: "tool_calls",
    Finish.LENGTH: "length",
}


class Choice(ABC):
    def __init__(self, answer: Answer, index: int) -> None:
        self._style: Style = answer.call.style
        self._codec = answer.codec
        self._index = index
        self._has_logprobs = answer.call.sampling.HasField("logprobs")
        self._texts: list[str] = []
        self._token_ids = JsonArray()
        self._finish: Finish | None = None

    @property
    def arrays_size(self) -> int:
        return self._token_ids.size

    def add_prompt_token(self, event: PromptToken) -> None:  # noqa: B027 - only a completion scores its prompt
        pass

    def add(self, delta: Delta) -> None:
        if self._style.only_echoes:
            self._finish = Finish.LENGTH
            return
        self._finish = delta.finish
        self._texts.append(delta.text)
        if self._style.has_token_ids:
            self._token_ids.append(delta.token)
        self._add_details(delta)

    def take(self) -> Json:
        """All that it has gathered since the last time. Only with logprobs or token ids does that hold a JsonArray."""
        choice: Json = {"index": self._index, "finish_reason": _FINISH_REASONS[self._finish]}
        self._fill(choice, "".join(self._texts))
        self._texts.clear()
        if self._style.has_token_ids:
            choice["token_ids"] = self._token_ids
            self._token_ids = JsonArray()
        return choice

    @abstractmethod
    def _add_details(self, delta: Delta) -> None: ...

    @abstractmethod
    def _fill(self, choice: Json, text: str) -> None: ...

    def _alternatives(self, logprobs: TokenLogprobs) -> list[tuple[str, float]]:
        """The likeliest comes first."""
        pairs = zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True)
        return [(self._codec.token_text(token_id), max(logprob, _LEAST_LOGPROB)) for token_id, logprob in pairs]


class CompletionChoice(Choice):
    def __init__(self, answer: Answer, index: int) -> None:
        super().__init__(answer, index)
        self._texts.append(answer.call.choices[index].prompt.echo)
        self._columns = _new_columns()
        self._text_offset = 0

    @property
    def arrays_size(self) -> int:
        return super().arrays_size + sum(column.size for column in self._columns.values())

    def add_prompt_token(self, event: PromptToken) -> None:
        self._add_row(event.token, event.logprobs)

    def _add_details(self, delta: Delta) -> None:
        if self._has_logprobs:
            self._add_row(delta.token, delta.logprobs)

    def _add_row(self, token: int, logprobs: TokenLogprobs | None) -> None:
        columns = self._columns
        text = self._codec.token_text(token)
        columns["tokens"].append(text)
        columns["text_offset"].append(self._text_offset)
        self._text_offset += len(text)
        if logprobs is None:
            columns["token_logprobs"].append(None)
            columns["top_logprobs"].append(None)
        else:
            columns["token_logprobs"].append(max(logprobs.logprob, _LEAST_LOGPROB))
            # Reversed, so that of two tokens that are spelt alike the likelier one stays.
            columns["top_logprobs"].append(dict(reversed(self._alternatives(logprobs))))

    def _fill(self, choice: Json, text: str) -> None:
        choice["text"] = text
        choice["logprobs"] = None
        if self._has_logprobs:
            choice["logprobs"] = self._columns
            self._columns = _new_columns()


def _new_columns() -> dict[str, JsonArray]:
    return {name: JsonArray() for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")}


class ChatChoice(Choice):
    def __init__(self, answer: Answer, index: int) -> None:
        super().__init__(answer, index)
        self._call_deltas: list[CallDelta] = []
        self._logprobs = JsonArray()

    @property
    def arrays_size(self) -> int:
        return super().arrays_size + self._logprobs.size

    def _add_details(self, delta: Delta) -> None:
        self._call_deltas += delta.calls
        if delta.logprobs is not None:
            entry = _logprob_entry(self._codec.token_text(delta.token), max(delta.logprobs.logprob, _LEAST_LOGPROB))
            entry["top_logprobs"] = [_logprob_entry(*each) for each in self._alternatives(delta.logprobs)]
            self._logprobs.append(entry)

    def _fill(self, choice: Json, text: str) -> None:
        message: Json
        if self._style.stream:
            message = {"content": text}
            choice["delta"] = message
        else:
            message = {"role": "assistant", "content": text}
            choice["message"] = message
        choice["logprobs"] = None
        if self._has_logprobs and self._logprobs:
            choice["logprobs"] = {"content": self._logprobs}
            self._logprobs = JsonArray()
        if self._call_deltas:
            message["content"] = text or None
            message["tool_calls"] = _tool_calls(self._call_deltas, streamed=self._style.stream)
            self._call_deltas = []


def _logprob_entry(text: str, logprob: float) -> Json:
    # Part of a character has no text, and so no bytes that could be derived from one.
    token_bytes = None if REPLACEMENT_CHARACTER in text else list(text.encode())
    return {"token": text, "logprob": logprob, "bytes": token_bytes}


def _tool_calls(deltas: Sequence[CallDelta], *, streamed: bool) -> list[Json]:
    """Merges the deltas of each call."""
    calls = []
    for number, group in groupby(deltas, key=lambda delta: delta.number):
        first, *rest = group
        call: Json = {"index": number} if streamed else {}
        call["function"] = {"arguments": "".join(delta.arguments for delta in (first, *rest))}
        if first.name:
            call["id"] = first.id
            call["type"] = "function"
            call["function"]["name"] = first.name
        calls.append(call)
    return calls
