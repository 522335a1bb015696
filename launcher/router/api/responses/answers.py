"""A response, whole and as events."""

from collections import defaultdict
from collections.abc import Iterator

from pydantic_core import to_json

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Event, Finish, Usage
from launcher.router.api.blocks import Block, Blocks, Change, Kind, arguments_of, has_whole_arguments
from launcher.router.api.json_text import JsonArray, JsonText, json_with_arrays
from launcher.router.api.openai.logprobs import LogprobWriter
from launcher.router.api.protocol import Json, Speller
from launcher.router.api.responses.bodies import Style
from launcher.router.api.responses.tools import CUSTOM_INPUT

_NamedEvent = tuple[str, Json]
_PART_TYPES = {Kind.REASONING: "reasoning_text", Kind.TEXT: "output_text"}
_ID_PREFIXES = {Kind.REASONING: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}


class ResponseSpeller(Speller):
    def __init__(self, answer: Answer) -> None:
        self._call = answer.call
        self._style: Style = answer.call.style
        self.is_stream = self._style.stream
        self._unique = answer.call.id.partition("-")[2]
        self._blocks = Blocks()
        self._is_cut_short = False
        self._sequence_number = 0
        self._logprob_writer = LogprobWriter(answer.codec)
        self._logprobs: defaultdict[int, JsonArray] = defaultdict(JsonArray)  # by the index of a block of text
        self._unsent_logprobs: list[Json] = []  # of tokens whose text is not certain yet

    def size(self) -> int:
        return self._blocks.size + sum(array.size for array in self._logprobs.values())

    def opening(self) -> bytes:
        response = {"response": self._response("in_progress")}
        return self._event("response.created", response) + self._event("response.in_progress", response)

    def failure(self, error_body: Json) -> bytes:
        error = error_body["error"]
        fields = {"code": error["code"], "message": error["message"], "param": error["param"], "error": error}
        failed = self._response("failed", error={"code": "server_error", "message": error["message"]})
        return self._event("error", fields) + self._event("response.failed", {"response": failed})

    def spell(self, event: Event) -> bytes:
        if isinstance(event, Usage):
            return self._end(event)
        assert isinstance(event, Delta)
        self._is_cut_short = event.finish is Finish.LENGTH
        if event.logprobs is not None and not event.is_reasoning and not event.calls:
            entry = self._logprob_writer.for_chat(event.token, event.logprobs, self._call.sampling.logprobs)
            self._unsent_logprobs.append(entry)
        spelt = b""
        for change, block in self._blocks.add(event):
            logprobs = self._take_logprobs(block) if change is Change.GREW else []
            if self.is_stream:
                spelt += b"".join(self._event(*each) for each in self._events(change, block, logprobs))
        return spelt

    def _take_logprobs(self, block: Block) -> list[Json]:
        entries = self._unsent_logprobs if block.kind is Kind.TEXT else []
        self._unsent_logprobs = []
        for entry in entries:
            self._logprobs[block.index].append(entry)
        return entries

    def _events(self, change: Change, block: Block, logprobs: list[Json]) -> Iterator[_NamedEvent]:
        if change is Change.OPENED:
            yield "response.output_item.added", {"output_index": block.index, "item": self._item(block, is_done=False)}
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind is Kind.CALL:
            yield from self._call_events(change, block, place)
        else:
            yield from self._text_events(change, block, {**place, "content_index": 0}, logprobs)
        if change is Change.CLOSED:
            yield "response.output_item.done", {"output_index": block.index, "item": self._item(block, is_done=True)}

    def _text_events(self, change: Change, block: Block, place: Json, logprobs: list[Json]) -> Iterator[_NamedEvent]:
        name = f"response.{_PART_TYPES[block.kind]}"
        is_text = block.kind is Kind.TEXT
        if change is Change.OPENED:
            yield "response.content_part.added", {**place, "part": self._part(block)}
        elif change is Change.GREW:
            yield f"{name}.delta", {**place, "delta": block.pieces[-1], **({"logprobs": logprobs} if is_text else {})}
        else:
            part = self._part(block)
            yield f"{name}.done", {**place, **{key: part[key] for key in ("text", "logprobs") if key in part}}
            yield "response.content_part.done", {**place, "part": part}

    def _call_events(self, change: Change, block: Block, place: Json) -> Iterator[_NamedEvent]:
        origin = self._style.origins[block.name]
        if origin.is_custom and change is Change.CLOSED:
            yield "response.custom_tool_call_input.delta", {**place, "delta": _custom_input(block)}
            yield "response.custom_tool_call_input.done", {**place, "input": _custom_input(block)}
        elif change is Change.CLOSED:
            yield "response.function_call_arguments.done", {**place, "name": origin.name, "arguments": block.text}
        elif change is Change.GREW and not origin.is_custom:
            yield "response.function_call_arguments.delta", {**place, "delta": block.pieces[-1]}

    def _end(self, usage: Usage) -> bytes:
        status = "incomplete" if self._is_cut_short else "completed"
        response = self._response(
            status,
            output=[self._item(block, is_done=True) for block in self._blocks.all],
            incomplete_details={"reason": "max_output_tokens"} if self._is_cut_short else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )
        return self._event(f"response.{status}", {"response": response}) if self.is_stream else response.text

    def _response(self, status: str, **fields: object) -> JsonText:
        call = self._call
        response = {
            "id": f"resp_{self._unique}",
            "object": "response",
            "created_at": call.created,
            "status": status,
            "model": call.model_name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": call.sampling.temperature,
            "top_p": call.sampling.top_p,
            "store": False,
            "background": False,
            "previous_response_id": None,
            **fields,
        }
        return JsonText(b"%s,%s}" % (json_with_arrays(response)[:-1], self._style.repeated))

    def _item(self, block: Block, *, is_done: bool) -> Json:
        item: Json = {"id": self._item_id(block), "status": "in_progress"}
        if is_done:
            item["status"] = "completed" if self._is_whole(block) else "incomplete"
        if block.kind is not Kind.CALL:
            item["content"] = [self._part(block)] if is_done else []
        if block.kind is Kind.REASONING:
            return {**item, "type": "reasoning", "summary": []}
        if block.kind is Kind.TEXT:
            return {**item, "type": "message", "role": "assistant"}
        origin = self._style.origins[block.name]
        item |= {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            item["namespace"] = origin.namespace
        if origin.is_custom:
            return {**item, "type": "custom_tool_call", "input": _custom_input(block)}
        return {**item, "type": "function_call", "arguments": block.text}

    def _is_whole(self, block: Block) -> bool:
        if block.kind is Kind.CALL:
            return has_whole_arguments(block)
        return not (self._is_cut_short and block is self._blocks.all[-1])

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _PART_TYPES[block.kind], "text": block.text}
        if block.kind is Kind.TEXT:
            part |= {"annotations": [], "logprobs": self._logprobs[block.index]}
        return part

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._unique}{block.index}"

    def _event(self, name: str, fields: Json) -> bytes:
        payload = {"type": name, "sequence_number": self._sequence_number, **fields}
        self._sequence_number += 1
        encode = to_json if name.endswith(".delta") else json_with_arrays  # the first is quicker
        return b"event: %s\ndata: %s\n\n" % (name.encode(), encode(payload))


def _custom_input(block: Block) -> str:
    return str(arguments_of(block, with_unfinished_string=True).get(CUSTOM_INPUT, ""))
