"""TGI's responses, whole and token by token."""

from collections.abc import Sequence

from launcher.router.api.protocol import Json
from launcher.router.api.tgi.bodies import GenerateBody
from launcher.router.requests.job import Job, OutputToken


class TgiAnswer:
    """Either call `whole` once, or `chunk` for each token in order."""

    def __init__(self, job: Job, body: GenerateBody) -> None:
        self._job = job
        self._parameters = body.parameters
        self._echoed_prompt = body.inputs if body.parameters.return_full_text else ""
        self._streamed_texts: list[str] = []  # one for each chunk so far

    def whole(self, tokens: Sequence[OutputToken]) -> Json:
        answer: Json = {"generated_text": self._echoed_prompt + "".join(token.text for token in tokens)}
        wants_details = self._job.request.logprobs is not None
        if not wants_details:
            return answer
        details = self._details(tokens[-1])
        details["prefill"] = self._prefill()
        details["tokens"] = [self._generated_token(token) for token in tokens]
        if self._parameters.top_n_tokens:
            details["top_tokens"] = [self._alternatives(token) for token in tokens]
        answer["details"] = details
        return answer

    def chunk(self, token: OutputToken) -> Json:
        self._streamed_texts.append(token.text)
        chunk: Json = {
            "index": len(self._streamed_texts),
            "token": self._generated_token(token),
            "generated_text": None,
            "details": None,
        }
        if self._parameters.top_n_tokens:
            chunk["top_tokens"] = self._alternatives(token)
        if token.finish_reason:
            chunk["generated_text"] = self._echoed_prompt + "".join(self._streamed_texts)
            chunk["details"] = {**self._details(token), "input_length": len(self._job.prompt)}
        return chunk

    def _details(self, last: OutputToken) -> Json:
        return {
            "finish_reason": self._finish_reason(last),
            "generated_tokens": len(self._job.generated),
            "seed": self._job.sampling.seed if self._parameters.samples else None,
        }

    def _finish_reason(self, last: OutputToken) -> str:
        if self._job.met_stop_string:
            return "stop_sequence"
        return "eos_token" if last.finish_reason == "stop" else "length"

    def _prefill(self) -> list[Json]:
        job = self._job
        if not job.request.score_prompt:
            return []
        logprobs = [None, *(each.logprob for each in job.prompt_logprobs)]  # nothing predicts the first token
        return [
            {"id": token_id, "text": job.codec.token_text(token_id), "logprob": logprob}
            for token_id, logprob in zip(job.prompt, logprobs, strict=False)
        ]

    def _generated_token(self, token: OutputToken) -> Json:
        logprob = token.logprobs.logprob if token.logprobs else 0.0
        described = self._describe(token.id, logprob)
        # Clients join the texts of the tokens that are not special, and that must give the whole answer.
        if token.text or not described["special"]:
            described["text"] = token.text
            described["special"] = False
        return described

    def _alternatives(self, token: OutputToken) -> list[Json]:
        if token.logprobs is None:
            return []
        pairs = zip(token.logprobs.top_token_ids, token.logprobs.top_logprobs, strict=True)
        return [self._describe(token_id, logprob) for token_id, logprob in pairs]

    def _describe(self, token_id: int, logprob: float) -> Json:
        codec = self._job.codec
        is_special = token_id in codec.special_ids
        return {"id": token_id, "text": codec.token_text(token_id), "logprob": logprob, "special": is_special}
