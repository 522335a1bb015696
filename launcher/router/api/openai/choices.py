"""One choice of an OpenAI answer. It gathers events: all of them for a whole answer, and one token's for a chunk."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Finish, PromptToken, merge_calls
from launcher.router.api.json_text import JsonArray
from launcher.router.api.openai.bodies import Style
from launcher.router.api.openai.logprobs import CompletionLogprobs, LogprobWriter
from launcher.router.api.protocol import Json
from launcher.text.parsing.answer import CallDelta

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
        self._index = index
        self._end_tokens = answer.model.plan.model.stop_token_ids
        self._writer = LogprobWriter(answer.codec, names_tokens_by_id=self._style.names_tokens_by_id)
        self._texts: list[str] = []
        self._token_ids = JsonArray()
        self._finish: Finish | None = None
        self._stop_reason: str | int | None = None
        self.prompt_logprobs = JsonArray()

    @property
    def arrays_size(self) -> int:
        return self._token_ids.size + self.prompt_logprobs.size

    def add_prompt_token(self, event: PromptToken) -> None:
        if (alternatives := self._style.prompt_alternatives) is not None:
            self.prompt_logprobs.append(self._writer.for_prompt(event.token, event.logprobs, alternatives))

    def add(self, delta: Delta) -> None:
        if self._style.only_echoes:
            self._finish = Finish.LENGTH
            return
        if delta.finish:
            self._finish = delta.finish
            is_clients_token = delta.finish is Finish.END_TOKEN and delta.token not in self._end_tokens
            self._stop_reason = delta.token if is_clients_token else delta.stop
        self._texts.append(delta.text)
        if self._style.has_token_ids:
            self._token_ids.append(delta.token)
        self._add_details(delta)

    def take(self) -> Json:
        """All that it has gathered since the last time. Only with logprobs or token ids does that hold a JsonArray."""
        choice: Json = {"index": self._index, "finish_reason": _FINISH_REASONS[self._finish]}
        if self._stop_reason is not None:
            choice["stop_reason"] = self._stop_reason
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


class CompletionChoice(Choice):
    def __init__(self, answer: Answer, index: int) -> None:
        super().__init__(answer, index)
        prompt = answer.call.choices[index].prompt
        self._texts.append(prompt.echo)
        self._is_echoed = bool(prompt.echo)
        self._unsent_prompt = prompt.tokens if self._style.has_token_ids else None
        self._logprobs: CompletionLogprobs | None = None
        if (alternatives := self._style.alternatives) is not None:
            shows_special = answer.call.text_rules.shows_special_tokens
            self._logprobs = CompletionLogprobs(self._writer, alternatives, prompt.echo, shows_special=shows_special)

    @property
    def arrays_size(self) -> int:
        return super().arrays_size + (self._logprobs.size if self._logprobs else 0)

    def add_prompt_token(self, event: PromptToken) -> None:
        super().add_prompt_token(event)
        if self._logprobs and self._is_echoed:
            self._logprobs.add_prompt_token(event.token, event.logprobs)

    def _add_details(self, delta: Delta) -> None:
        if self._logprobs:
            self._logprobs.add_generated(delta.token, delta.logprobs)

    def _fill(self, choice: Json, text: str) -> None:
        choice["text"] = text
        choice["logprobs"] = self._logprobs.take() if self._logprobs else None
        if self.prompt_logprobs:
            choice["prompt_logprobs"] = self.prompt_logprobs
        if self._unsent_prompt:
            choice["prompt_token_ids"] = JsonArray(self._unsent_prompt)
            self._unsent_prompt = None


class ChatChoice(Choice):
    def __init__(self, answer: Answer, index: int) -> None:
        super().__init__(answer, index)
        self._reasoning: list[str] = []
        self._call_deltas: list[CallDelta] = []
        self._logprobs = JsonArray()

    @property
    def arrays_size(self) -> int:
        return super().arrays_size + self._logprobs.size

    def _add_details(self, delta: Delta) -> None:
        self._call_deltas += delta.calls
        if delta.reasoning and self._style.has_reasoning:
            self._reasoning.append(delta.reasoning)
        if delta.logprobs is not None and self._style.alternatives is not None:
            self._logprobs.append(self._writer.for_chat(delta.token, delta.logprobs, self._style.alternatives))

    def _fill(self, choice: Json, text: str) -> None:
        message: Json
        if self._style.stream:
            message = {"content": text}
            choice["delta"] = message
        else:
            message = {"role": "assistant", "content": text, "refusal": None}
            choice["message"] = message
        choice["logprobs"] = None
        if self._logprobs:
            choice["logprobs"] = {"content": self._logprobs, "refusal": None}
            self._logprobs = JsonArray()
        if self._reasoning:
            message["content"] = (text or None) if self._style.stream else text
            message["reasoning"] = "".join(self._reasoning)
            message["reasoning_content"] = message["reasoning"]
            self._reasoning = []
        if self._call_deltas:
            message["content"] = text or None
            calls = _tool_calls(self._call_deltas, streamed=self._style.stream)
            message |= (
                {"function_call": calls[0]["function"]} if self._style.has_function_call else {"tool_calls": calls}
            )
            self._call_deltas = []
        if self._finish is Finish.TOOL_CALLS and self._style.has_function_call:
            choice["finish_reason"] = "function_call"


def _tool_calls(deltas: Sequence[CallDelta], *, streamed: bool) -> list[Json]:
    calls = []
    for delta in merge_calls(deltas):
        call: Json = {"index": delta.number} if streamed else {}
        call["function"] = {"arguments": delta.arguments}
        if delta.name:
            call["id"] = delta.id
            call["type"] = "function"
            call["function"]["name"] = delta.name
        calls.append(call)
    return calls
