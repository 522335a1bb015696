"""OpenAI's responses, whole and in chunks."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.requests.constraints import offered_tools
from launcher.router.requests.job import Job, Piece
from launcher.text.calls import CallDelta, CallParser
from shard_proto import VERSION
from shard_proto.v1.inference_pb2 import TokenLogprobs

Json = dict[str, Any]
Asked = TypeVar("Asked", CompletionBody, ChatBody)
_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class Answer(ABC, Generic[Asked]):
    whole_object: str
    chunk_object: str

    def __init__(self, jobs: Sequence[Job], body: Asked) -> None:
        self._indexes = {job: index for index, job in enumerate(jobs)}
        self._body: Asked = body
        self._codec, self._prompt_tokens = jobs[0].codec, sum(len(job.prompt) for job in jobs[:: body.n])
        self._completion_tokens = 0
        self._head = {
            "id": jobs[0].request.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": jobs[0].generation.name,
            "system_fingerprint": f"shardkeeper-{VERSION}",
        }

    @abstractmethod
    def _content(self, job: Job, pieces: Sequence[Piece], *, streamed: bool) -> Json: ...

    def opening(self) -> list[Json]:
        return []

    def whole(self, found: Mapping[Job, Sequence[Piece]]) -> Json:
        choices = [self._choice(job, pieces, streamed=False) for job, pieces in found.items()]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, found: Mapping[Job, Sequence[Piece]]) -> Iterator[Json]:
        for job, pieces in found.items():
            for piece in pieces:
                chunk = {**self._head, "choices": [self._choice(job, [piece], streamed=True)]}
                yield {**chunk, "usage": self._usage()} if self._body.stream_options.continuous_usage_stats else chunk

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def _choice(self, job: Job, pieces: Sequence[Piece], *, streamed: bool) -> Json:
        reason = pieces[-1].finish_reason or None
        if self._body.max_tokens == 0:
            reason, pieces = "length", []
        self._completion_tokens += len(pieces)
        return {"index": self._indexes[job], "finish_reason": reason, **self._content(job, pieces, streamed=streamed)}

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _alternatives(self, scores: TokenLogprobs) -> list[tuple[str, float]]:
        pairs = zip(scores.top_token_ids, scores.top_logprobs, strict=True)
        return [(self._codec.spell(token), max(logprob, _LEAST_LOGPROB)) for token, logprob in pairs]


class CompletionAnswer(Answer[CompletionBody]):
    whole_object = chunk_object = "text_completion"

    def __init__(self, jobs: Sequence[Job], body: CompletionBody) -> None:
        super().__init__(jobs, body)
        self._unechoed = set(jobs) if body.echo else set()
        self._offsets: Counter[Job] = Counter()

    def _content(self, job: Job, pieces: Sequence[Piece], *, streamed: bool) -> Json:
        text, scored = "".join(piece.text for piece in pieces), [(piece.token, piece.logprobs) for piece in pieces]
        if job in self._unechoed:
            self._unechoed.remove(job)
            given = job.request.prompt
            text = (given if isinstance(given, str) else self._codec.decode(job.prompt, with_special=True)) + text
            scored[:0] = zip(job.prompt, [None, *job.prompt_logprobs], strict=False)
        return {"text": text, "logprobs": None if job.request.logprobs is None else self._logprobs(job, scored)}

    def _logprobs(self, job: Job, scored: Sequence[tuple[int, TokenLogprobs | None]]) -> Json:
        tokens, offsets = [self._codec.spell(token) for token, _ in scored], []
        for token in tokens:
            offsets.append(self._offsets[job])
            self._offsets[job] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [scores and max(scores.logprob, _LEAST_LOGPROB) for _, scores in scored],
            # Reversed, so that of two tokens that are spelt alike the likelier one stays.
            "top_logprobs": [scores and dict(reversed(self._alternatives(scores))) for _, scores in scored],
            "text_offset": offsets,
        }


class ChatAnswer(Answer[ChatBody]):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, jobs: Sequence[Job], body: ChatBody) -> None:
        super().__init__(jobs, body)
        tools = offered_tools(jobs[0].request)
        self._parsers = {job: CallParser(job.codec.dialect, tools) for job in jobs} if tools else {}

    def opening(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{**self._head, "choices": [{"index": index, **choice}]} for index in self._indexes.values()]

    def _content(self, job: Job, pieces: Sequence[Piece], *, streamed: bool) -> Json:
        text, reason = "".join(piece.text for piece in pieces), pieces[-1].finish_reason
        message: Json = {"content": text} if streamed else {"role": "assistant", "content": text}
        content = {"delta" if streamed else "message": message, "logprobs": self._logprobs(pieces)}
        if not (parser := self._parsers.get(job)):
            return content
        message["content"], deltas = parser.push(text, last=bool(reason))
        if deltas:
            message["tool_calls"] = _calls(deltas, streamed=streamed)
            message["content"] = message["content"] or None
        is_complete = parser.count and reason == "stop" and not job.met_stop_string
        return {**content, "finish_reason": "tool_calls"} if is_complete else content

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        def entry(token: str, logprob: float) -> Json:
            # Part of a character has no spelling, and so no bytes that could be derived from one.
            return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}

        content = [
            entry(self._codec.spell(piece.token), max(piece.logprobs.logprob, _LEAST_LOGPROB))
            | {"top_logprobs": [entry(*each) for each in self._alternatives(piece.logprobs)]}
            for piece in pieces
            if piece.logprobs is not None
        ]
        return {"content": content} if content else None


def _calls(deltas: Sequence[CallDelta], *, streamed: bool) -> list[Json]:
    calls: dict[int, Json] = {}
    for delta in deltas:
        call = calls.setdefault(delta.number, {"index": delta.number} if streamed else {})
        function = call.setdefault("function", {"arguments": ""})
        function["arguments"] += delta.arguments
        if delta.name:
            call["id"], call["type"], function["name"] = delta.id, "function", delta.name
    return list(calls.values())
