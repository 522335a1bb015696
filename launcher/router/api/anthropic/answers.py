"""Anthropic's message, whole and as events."""

from pydantic_core import to_json

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Event, Finish, Usage
from launcher.router.api.anthropic.bodies import Style
from launcher.router.api.blocks import Block, Blocks, Change, Kind, arguments_of
from launcher.router.api.protocol import Json, Speller, named_event

_STOP_REASONS = {
    Finish.END_TOKEN: "end_turn",
    Finish.TOOL_CALLS: "tool_use",
    Finish.STOP_STRING: "stop_sequence",
    Finish.LENGTH: "max_tokens",
}
_DELTAS = {
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessageSpeller(Speller):
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._style: Style = answer.call.style
        self.is_stream = self._style.stream
        self._id = answer.call.id.replace("-", "_")
        self._blocks = Blocks()
        self._latest: Delta | None = None

    def headers(self) -> dict[str, str]:
        return {"request-id": self._answer.call.id}

    def size(self) -> int:
        return self._blocks.size

    def failure(self, error_body: Json) -> bytes:
        return named_event(error_body)

    def spell(self, event: Event) -> bytes:
        if isinstance(event, Usage):
            return self._end(event)
        assert isinstance(event, Delta)
        # The start waits for the first token, with which comes the count of cached ones.
        events = [] if self._latest else [{"type": "message_start", "message": self._message([], output_tokens=0)}]
        self._latest = event
        for change, block in self._blocks.add(event):
            if self.is_stream:
                events += self._events(change, block)
        return b"".join(map(named_event, events)) if self.is_stream else b""

    def _events(self, change: Change, block: Block) -> list[Json]:
        def delta(kind: str, key: str, text: str) -> Json:
            return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

        if change is Change.OPENED:
            return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block, "")}]
        if change is Change.GREW:
            return [delta(*_DELTAS[block.kind], block.pieces[-1])]
        stop = {"type": "content_block_stop", "index": block.index}
        return [delta("signature_delta", "signature", self._id), stop] if block.kind is Kind.REASONING else [stop]

    def _end(self, usage: Usage) -> bytes:
        assert self._latest and self._latest.finish
        reason = _STOP_REASONS[self._latest.finish]
        if self._latest.finish is Finish.LENGTH and usage.completion_tokens < self._style.max_tokens:
            reason = "model_context_window_exceeded"
        if self._latest.finish is Finish.STOP_STRING and self._latest.stop is None:
            reason = "end_turn"
        ending = {"stop_reason": reason, "stop_sequence": self._latest.stop}
        # Some clients drop thinking that has no signature. Nothing here checks one.
        content = [] if self.is_stream else [self._content(block, signature=self._id) for block in self._blocks.all]
        message = self._message(content, usage.completion_tokens)
        message["usage"]["output_tokens_details"] = {"thinking_tokens": usage.reasoning_tokens}
        if not self.is_stream:
            return to_json({**message, **ending})
        delta = {"type": "message_delta", "delta": ending, "usage": message["usage"]}
        return named_event(delta) + named_event({"type": "message_stop"})

    def _message(self, content: list[Json], output_tokens: int) -> Json:
        call = self._answer.call
        cached_tokens = self._answer.cached_tokens
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": call.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": call.prompt_tokens - cached_tokens,
                "cache_read_input_tokens": cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": output_tokens,
            },
        }

    def _content(self, block: Block, signature: str) -> Json:
        if block.kind is Kind.REASONING:
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        if block.kind is Kind.TEXT:
            return {"type": "text", "text": block.text}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments_of(block)}
