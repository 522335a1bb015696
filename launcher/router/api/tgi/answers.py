"""TGI's responses, whole and token by token."""

from collections.abc import Sequence
from typing import Any

from launcher.router.api.tgi.bodies import GenerateBody
from launcher.router.requests.job import Job, Piece

Json = dict[str, Any]


class Answer:
    def __init__(self, job: Job, body: GenerateBody) -> None:
        self._job, self._asked = job, body.parameters
        self._texts, self._count = [body.inputs] * self._asked.return_full_text, 0

    def whole(self, pieces: Sequence[Piece]) -> Json:
        job, answer = self._job, {"generated_text": "".join([*self._texts, *(piece.text for piece in pieces)])}
        if job.request.logprobs is None:
            return answer
        scores = [None, *(each.logprob for each in job.prompt_logprobs)] if job.request.score_prompt else []
        prefill = [
            {"id": token, "text": job.codec.spell(token), "logprob": logprob}
            for token, logprob in zip(job.prompt, scores, strict=False)
        ]
        details = {**self._details(pieces[-1]), "prefill": prefill, "tokens": list(map(self._token, pieces))}
        if self._asked.top_n_tokens:
            details["top_tokens"] = list(map(self._alternatives, pieces))
        return {**answer, "details": details}

    def chunk(self, piece: Piece) -> Json:
        self._texts.append(piece.text)
        self._count += 1
        chunk = {"index": self._count, "token": self._token(piece), "generated_text": None, "details": None}
        if self._asked.top_n_tokens:
            chunk["top_tokens"] = self._alternatives(piece)
        if piece.finish_reason:
            chunk["generated_text"] = "".join(self._texts)
            chunk["details"] = {**self._details(piece), "input_length": len(self._job.prompt)}
        return chunk

    def _details(self, last: Piece) -> Json:
        job = self._job
        reason = "stop_sequence" if job.met_stop_string else "eos_token" if last.finish_reason == "stop" else "length"
        seed = job.sampling.seed if self._asked.samples else None
        return {"finish_reason": reason, "generated_tokens": len(job.generated), "seed": seed}

    def _token(self, piece: Piece) -> Json:
        token = self._described(piece.token, piece.logprobs.logprob if piece.logprobs else 0.0)
        # What the token released, so that the texts of those that are not special add up to the whole.
        return token if token["special"] and not piece.text else {**token, "text": piece.text, "special": False}

    def _alternatives(self, piece: Piece) -> list[Json]:
        scores = piece.logprobs
        return list(map(self._described, scores.top_token_ids, scores.top_logprobs)) if scores else []

    def _described(self, token: int, logprob: float) -> Json:
        codec = self._job.codec
        return {"id": token, "text": codec.spell(token), "logprob": logprob, "special": token in codec.special}
