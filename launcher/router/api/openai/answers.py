"""OpenAI's responses, whole and in chunks."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Generic, TypeVar

from launcher.router.api.openai.bodies import ChatBody, CompletionBody
from launcher.router.api.protocol import Json
from launcher.router.requests.job import Job, OutputToken
from launcher.text.calls import CallDelta, CallParser
from launcher.text.stream import REPLACEMENT_CHARACTER
from shard_proto import VERSION
from shard_proto.v1.inference_pb2 import TokenLogprobs

_Body = TypeVar("_Body", CompletionBody, ChatBody)
_ScoredToken = tuple[int, TokenLogprobs | None]
_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class OpenAIAnswer(ABC, Generic[_Body]):
    """The answer to one call, with a choice for each job. It must be given each token once, and in order."""

    whole_object: str
    chunk_object: str

    def __init__(self, jobs: Sequence[Job], body: _Body) -> None:
        self._body: _Body = body
        self._codec = jobs[0].codec
        self._choice_indexes = {job: index for index, job in enumerate(jobs)}
        one_job_per_prompt = jobs[:: body.n]
        self._prompt_tokens = sum(len(job.prompt) for job in one_job_per_prompt)
        self._completion_tokens = 0  # those spelt so far
        self._envelope = {
            "id": jobs[0].request.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": jobs[0].model.name,
            "system_fingerprint": f"shardkeeper-{VERSION}",
        }

    def whole(self, all_tokens: Mapping[Job, Sequence[OutputToken]]) -> Json:
        choices = [self._choice(job, tokens, streamed=False) for job, tokens in all_tokens.items()]
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        return []

    def chunks(self, new_tokens: Mapping[Job, Sequence[OutputToken]]) -> Iterator[Json]:
        """One for each token."""
        for job, tokens in new_tokens.items():
            for token in tokens:
                chunk: Json = {**self._envelope, "choices": [self._choice(job, [token], streamed=True)]}
                if self._body.stream_options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                yield chunk

    def closing_chunks(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [{**self._envelope, "choices": [], "usage": self._usage()}]

    def _choice(self, job: Job, tokens: Sequence[OutputToken], *, streamed: bool) -> Json:
        finish_reason = tokens[-1].finish_reason or None
        if self._body.max_tokens == 0:  # one token was generated only so that the prompt could be echoed
            finish_reason = "length"
            tokens = []
        self._completion_tokens += len(tokens)
        choice = {"index": self._choice_indexes[job], "finish_reason": finish_reason}
        self._fill_choice(choice, job, tokens, streamed=streamed)
        return choice

    @abstractmethod
    def _fill_choice(self, choice: Json, job: Job, tokens: Sequence[OutputToken], *, streamed: bool) -> None: ...

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _alternatives(self, logprobs: TokenLogprobs) -> list[tuple[str, float]]:
        """The likeliest comes first."""
        pairs = zip(logprobs.top_token_ids, logprobs.top_logprobs, strict=True)
        return [(self._codec.token_text(token_id), max(logprob, _LEAST_LOGPROB)) for token_id, logprob in pairs]


class CompletionAnswer(OpenAIAnswer[CompletionBody]):
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, jobs: Sequence[Job], body: CompletionBody) -> None:
        super().__init__(jobs, body)
        self._yet_to_echo = set(jobs) if body.echo else set()
        self._text_offsets: Counter[Job] = Counter()

    def _fill_choice(self, choice: Json, job: Job, tokens: Sequence[OutputToken], *, streamed: bool) -> None:
        text = "".join(token.text for token in tokens)
        scored: list[_ScoredToken] = [(token.id, token.logprobs) for token in tokens]
        if job in self._yet_to_echo:
            self._yet_to_echo.remove(job)
            text = self._prompt_text(job) + text
            scored = _scored_prompt(job) + scored
        choice["text"] = text
        choice["logprobs"] = None if job.request.logprobs is None else self._logprobs(job, scored)

    def _prompt_text(self, job: Job) -> str:
        if isinstance(job.request.prompt, str):
            return job.request.prompt
        return self._codec.decode(job.prompt, with_special=True)

    def _logprobs(self, job: Job, scored: Sequence[_ScoredToken]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprobs in scored:
            text = self._codec.token_text(token_id)
            columns["tokens"].append(text)
            columns["text_offset"].append(self._text_offsets[job])
            self._text_offsets[job] += len(text)
            if logprobs is None:
                columns["token_logprobs"].append(None)
                columns["top_logprobs"].append(None)
            else:
                columns["token_logprobs"].append(max(logprobs.logprob, _LEAST_LOGPROB))
                # Reversed, so that of two tokens that are spelt alike the likelier one stays.
                columns["top_logprobs"].append(dict(reversed(self._alternatives(logprobs))))
        return columns


def _scored_prompt(job: Job) -> list[_ScoredToken]:
    logprobs = chain([None], job.prompt_logprobs)  # nothing predicts the first token
    return list(zip(job.prompt, logprobs, strict=False))


class ChatAnswer(OpenAIAnswer[ChatBody]):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, jobs: Sequence[Job], body: ChatBody) -> None:
        super().__init__(jobs, body)
        self._call_parsers: dict[Job, CallParser] = {}
        if tools := jobs[0].request.offered_tools:
            self._call_parsers = {job: CallParser(job.codec.dialect, tools) for job in jobs}

    def opening_chunks(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{**self._envelope, "choices": [{"index": index, **choice}]} for index in self._choice_indexes.values()]

    def _fill_choice(self, choice: Json, job: Job, tokens: Sequence[OutputToken], *, streamed: bool) -> None:
        text = "".join(token.text for token in tokens)
        message: Json
        if streamed:
            message = {"content": text}
            choice["delta"] = message
        else:
            message = {"role": "assistant", "content": text}
            choice["message"] = message
        choice["logprobs"] = self._logprobs(tokens)

        parser = self._call_parsers.get(job)
        if parser is None:
            return
        finish_reason = tokens[-1].finish_reason
        content, call_deltas = parser.push(text, last=bool(finish_reason))
        message["content"] = content
        if call_deltas:
            message["content"] = content or None
            message["tool_calls"] = _tool_calls(call_deltas, streamed=streamed)
        is_ended_by_model = finish_reason == "stop" and not job.met_stop_string
        if parser.call_count and is_ended_by_model:
            choice["finish_reason"] = "tool_calls"

    def _logprobs(self, tokens: Sequence[OutputToken]) -> Json | None:
        entries = []
        for token in tokens:
            if token.logprobs is None:
                continue
            entry = _logprob_entry(self._codec.token_text(token.id), max(token.logprobs.logprob, _LEAST_LOGPROB))
            alternatives = self._alternatives(token.logprobs)
            entry["top_logprobs"] = [_logprob_entry(text, logprob) for text, logprob in alternatives]
            entries.append(entry)
        return {"content": entries} if entries else None


def _logprob_entry(text: str, logprob: float) -> Json:
    # Part of a character has no text, and so no bytes that could be derived from one.
    token_bytes = None if REPLACEMENT_CHARACTER in text else list(text.encode())
    return {"token": text, "logprob": logprob, "bytes": token_bytes}


def _tool_calls(deltas: Sequence[CallDelta], *, streamed: bool) -> list[Json]:
    """Merges the deltas of each call."""
    calls: dict[int, Json] = {}
    for delta in deltas:
        call = calls.setdefault(delta.number, {})
        if streamed:
            call["index"] = delta.number
        function = call.setdefault("function", {"arguments": ""})
        function["arguments"] += delta.arguments
        if delta.name:
            call["id"] = delta.id
            call["type"] = "function"
            function["name"] = delta.name
    return list(calls.values())
