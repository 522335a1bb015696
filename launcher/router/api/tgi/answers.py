"""TGI's responses, whole and token by token."""

import time

from launcher.router.answers.answer import Answer
from launcher.router.answers.events import Delta, Event, Finish, PromptToken
from launcher.router.api.json_text import JsonArray, json_with_arrays
from launcher.router.api.protocol import Json, Speller, sse_event
from launcher.router.api.tgi.bodies import Style

_FINISH_REASONS = {Finish.END_TOKEN: "eos_token", Finish.STOP_STRING: "stop_sequence", Finish.LENGTH: "length"}
_BYTES_PER_TOKEN = 20  # of its text


class TgiSpeller(Speller):
    def __init__(self, answer: Answer) -> None:
        call = answer.call
        self._style: Style = call.style
        self.is_stream = self._style.stream
        (self._choice,) = call.choices
        self._answer = answer
        self._codec = answer.codec
        self._has_details = call.sampling.HasField("logprobs")
        self._has_alternatives = call.sampling.logprobs > 0
        self._texts: list[str] = []  # one for each token so far
        self._finish = Finish.LENGTH
        self._prefill = JsonArray()
        self._tokens = JsonArray()
        self._top_tokens = JsonArray()

    def headers(self) -> dict[str, str]:
        headers = {
            "x-compute-type": self._answer.model.plan.device,
            "x-compute-characters": str(self._style.input_characters),
        }
        if self.is_stream:
            return headers
        (job,) = self._answer.jobs
        now = time.monotonic()
        submitted_at = job.submitted_at[0] if job.submitted_at else now
        total = now - self._answer.arrived_at
        prepared_at = min(self._answer.prepared_at, submitted_at)
        seconds = {
            "x-total-time": total,
            "x-validation-time": prepared_at - self._answer.arrived_at,
            "x-queue-time": submitted_at - prepared_at,
            "x-inference-time": now - submitted_at,
            "x-time-per-token": (now - submitted_at) / len(self._texts),
        }
        return {
            **headers,
            **{name: str(int(value * 1000)) for name, value in seconds.items()},
            "x-compute-time": str(total),
            "x-prompt-tokens": str(len(self._choice.prompt.tokens)),
            "x-generated-tokens": str(len(self._texts)),
        }

    def size(self) -> int:
        return len(self._texts) * _BYTES_PER_TOKEN + self._prefill.size + self._tokens.size + self._top_tokens.size

    def spell(self, event: Event) -> bytes:
        if isinstance(event, PromptToken):
            logprob = None if event.logprobs is None else event.logprobs.logprob
            self._prefill.append({"id": event.token, "text": self._codec.token_text(event.token), "logprob": logprob})
            return b""
        if not isinstance(event, Delta):
            return b"" if self.is_stream else self._whole()
        self._texts.append(event.text)
        self._finish = event.finish or self._finish
        if self.is_stream:
            return sse_event(self._chunk(event))
        if self._has_details:
            self._tokens.append(self._generated_token(event))
            self._top_tokens.append(self._alternatives(event))
        return b""

    def _whole(self) -> bytes:
        answer: Json = {"generated_text": self._text()}
        if self._has_details:
            answer["details"] = {**self._details(), "prefill": self._prefill, "tokens": self._tokens}
            if self._has_alternatives:
                answer["details"]["top_tokens"] = self._top_tokens
        return json_with_arrays([answer] if self._style.in_a_list else answer)

    def _chunk(self, delta: Delta) -> Json:
        chunk: Json = {
            "index": len(self._texts),
            "token": self._generated_token(delta),
            "generated_text": None,
            "details": None,
        }
        if self._has_alternatives:
            chunk["top_tokens"] = self._alternatives(delta)
        if delta.finish:
            chunk["generated_text"] = self._text()
            chunk["details"] = {**self._details(), "input_length": len(self._choice.prompt.tokens)}
        return chunk

    def _text(self) -> str:
        return self._choice.prompt.echo + "".join(self._texts)

    def _details(self) -> Json:
        return {
            "finish_reason": _FINISH_REASONS[self._finish],
            "generated_tokens": len(self._texts),
            "seed": self._choice.seed if self._style.shows_seed else None,
        }

    def _generated_token(self, delta: Delta) -> Json:
        logprob = delta.logprobs.logprob if delta.logprobs else 0.0
        described = self._describe(delta.token, logprob)
        # Clients join the texts of the tokens that are not special, and that must give the whole answer.
        if delta.text or not described["special"]:
            described["text"] = delta.text
            described["special"] = False
        return described

    def _alternatives(self, delta: Delta) -> list[Json]:
        if delta.logprobs is None:
            return []
        pairs = zip(delta.logprobs.top_token_ids, delta.logprobs.top_logprobs, strict=True)
        return [self._describe(token_id, logprob) for token_id, logprob in pairs]

    def _describe(self, token_id: int, logprob: float) -> Json:
        is_special = token_id in self._codec.special_ids
        return {"id": token_id, "text": self._codec.token_text(token_id), "logprob": logprob, "special": is_special}
