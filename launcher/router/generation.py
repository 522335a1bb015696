"""The model that is being served: it turns a request into the token ids and sampling rules that a shard takes."""

import asyncio
import reprlib
import secrets
from collections.abc import Iterable

from launcher.router.errors import Kind, RequestError, invalid
from launcher.router.request import Chat, Prompt, Request
from launcher.text.codec import Codec
from launcher.text.template import ChatError
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Sampling

_INLINE_CHARACTERS = 2000  # anything longer is tokenized off the event loop
_CHARACTERS_PER_TOKEN = 128  # a bound that refuses a hopeless prompt before tokenizing takes gigabytes


class Generation:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.name = plan, plan.model.name
        self.codec = Codec.from_plan(plan.model)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str | Chat):
            self._check_length(len(prompt))
            self._check_ids("prompt", prompt)
            return list(prompt)
        parts = [prompt] if isinstance(prompt, str) else [str(message) for message in prompt.messages]
        if (length := sum(map(len, parts))) > (limit := self.plan.max_context * _CHARACTERS_PER_TOKEN):
            field = "prompt" if isinstance(prompt, str) else "messages"
            raise invalid(
                field, f"has {length} characters; the limit for a context of {self.plan.max_context} tokens is {limit}"
            )
        return self._encode(prompt) if length <= _INLINE_CHARACTERS else await asyncio.to_thread(self._encode, prompt)

    def check_name(self, model: str | None) -> None:
        if model is not None and model != self.name:
            message = f"model {reprlib.repr(model)} is not served here; {self.name!r} is"
            raise RequestError(Kind.NOT_FOUND, message, "model")

    def sampling(self, request: Request, prompt_tokens: int) -> Sampling:
        given, context = request.parameters, self.plan.max_context
        if not prompt_tokens or request.prompt == "":
            raise invalid("prompt", "is empty")
        self._check_length(prompt_tokens)
        room = context - prompt_tokens
        max_tokens = given.max_tokens or min(room, max(request.default_max_tokens or room, given.min_tokens))
        if max_tokens > room:
            problem = (
                f"{max_tokens} does not fit: the context holds {context} tokens and the prompt has {prompt_tokens}"
            )
            raise invalid("max_tokens", f"{problem}, which leaves {room}")
        if given.min_tokens > max_tokens:
            raise invalid("min_tokens", f"should be at most max_tokens ({max_tokens}), got {given.min_tokens}")
        self._check_ids("logit_bias", given.logit_bias)
        return Sampling(
            temperature=given.temperature,
            top_p=given.top_p,
            top_k=max(0, given.top_k),
            min_p=given.min_p,
            seed=secrets.randbits(64) if given.seed is None else given.seed % 2**64,
            repetition_penalty=given.repetition_penalty,
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logit_bias=given.logit_bias,
            logprobs=request.logprobs,
            max_tokens=max_tokens,
            min_tokens=given.min_tokens,
            stop_token_ids=[] if given.ignore_eos else self.plan.model.stop_token_ids,
        )

    def _encode(self, prompt: str | Chat) -> list[int]:
        try:
            tokens = self.codec.encode(prompt) if isinstance(prompt, str) else self.codec.encode_chat(prompt.messages)
        except ChatError as error:
            raise invalid("messages", str(error)) from None
        if (largest := max(tokens, default=0)) >= self.plan.model.vocab_size:
            raise invalid("prompt", f"holds {self.codec.spell(largest)!r}, for which the model has no embedding")
        return tokens

    def _check_length(self, tokens: int) -> None:
        if tokens >= self.plan.max_context:
            raise invalid(
                "prompt", f"has {tokens} tokens, but the context holds {self.plan.max_context}, answer included"
            )

    def _check_ids(self, field: str, tokens: Iterable[int]) -> None:
        vocabulary = range(self.plan.model.vocab_size)
        if (token := next((token for token in tokens if token not in vocabulary), None)) is not None:
            raise invalid(field, f"token ids should be from 0 to {vocabulary[-1]}, got {reprlib.repr(token)}")
