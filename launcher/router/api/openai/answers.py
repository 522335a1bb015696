"""OpenAI's responses, whole and in chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from launcher.router.job import Job, Piece
from shard_proto.v1.inference_pb2 import TokenLogprobs

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class Answer(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, model: str) -> None:
        self._job = job
        self._head = {"id": job.request.id, "object": self.chunk_object, "created": int(time.time()), "model": model}

    @abstractmethod
    def _content(self, text: str, *, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: Sequence[tuple[Piece, TokenLogprobs]]) -> Json: ...

    def opening(self) -> list[Json]:
        return []

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = [self._choice(pieces, streamed=False)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self, pieces: Sequence[Piece]) -> Iterator[Json]:
        for piece in pieces:
            yield {**self._head, "choices": [self._choice([piece], streamed=True)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def _choice(self, pieces: Sequence[Piece], *, streamed: bool) -> Json:
        scored = [(piece, piece.logprobs) for piece in pieces if piece.logprobs is not None]
        return {
            "index": 0,
            **self._content("".join(piece.text for piece in pieces), streamed=streamed),
            "logprobs": self._logprobs(scored) if scored else None,
            "finish_reason": pieces[-1].finish_reason or None,
        }

    def _usage(self) -> Json:
        prompt, completion = len(self._job.prompt), len(self._job.generated)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _alternatives(self, scores: TokenLogprobs) -> list[tuple[str, float]]:
        pairs = zip(scores.top_token_ids, scores.top_logprobs, strict=True)
        return [(self._job.codec.spell(token), max(logprob, _LEAST_LOGPROB)) for token, logprob in pairs]


class CompletionAnswer(Answer):
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, pieces: Sequence[tuple[Piece, TokenLogprobs]]) -> Json:
        tokens, offsets = [self._job.codec.spell(piece.token) for piece, _ in pieces], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [max(scores.logprob, _LEAST_LOGPROB) for _, scores in pieces],
            # Reversed, so that of two tokens that are spelt alike the likelier one stays.
            "top_logprobs": [dict(reversed(self._alternatives(scores))) for _, scores in pieces],
            "text_offset": offsets,
        }


class ChatAnswer(Answer):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{**self._head, "choices": [choice]}]

    def _content(self, text: str, *, streamed: bool) -> Json:
        return {"delta": {"content": text}} if streamed else {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, pieces: Sequence[tuple[Piece, TokenLogprobs]]) -> Json:
        def entry(token: str, logprob: float) -> Json:
            # Part of a character has no spelling, and so no bytes that could be derived from one.
            return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}

        content = [
            entry(self._job.codec.spell(piece.token), max(scores.logprob, _LEAST_LOGPROB))
            | {"top_logprobs": [entry(*each) for each in self._alternatives(scores)]}
            for piece, scores in pieces
        ]
        return {"content": content}
