"""The model that is being served: it turns a request into the token ids and sampling rules that a shard takes."""

import asyncio
import reprlib
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import Kind, RequestError, invalid
from launcher.router.requests.request import Chat, Encoded, Prompt, Request
from launcher.text.codec import Codec
from launcher.text.template import ChatError
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Sampling

_INLINE_CHARACTERS = 2000  # anything longer is tokenized off the event loop
_CHARACTERS_PER_TOKEN = 128  # a bound that refuses a hopeless prompt before tokenizing takes gigabytes
_ANY_MODEL = ("tgi", "dummy")  # what TGI's and Hugging Face's clients send to a server that they know by its URL
_tokenizers = ThreadPoolExecutor(4, "tokenizer")
T = TypeVar("T")


class Generation:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.name, self.number = plan, plan.model.name, plan.generation
        self.codec, self._illustrator = Codec.from_plan(plan.model), None
        if plan.model.HasField("vision"):
            from launcher.router.requests.images import Illustrator

            self._illustrator = Illustrator(plan, self.codec)

    async def encode(self, prompt: Prompt, limits: ServerConfig, truncate: int | None = None) -> Encoded:
        if not isinstance(prompt, str | Chat):
            self._check_length(len(prompt))
            self._check_ids("prompt", prompt)
            return Encoded(list(prompt))
        try:
            tokens, crops = await self._encode(prompt, limits)
        except ChatError as error:
            raise invalid("messages", str(error)) from None
        if (largest := max(tokens, default=0)) >= self.plan.model.vocab_size:
            raise invalid("prompt", f"holds {self.codec.spell(largest)!r}, for which the model has no embedding")
        return Encoded(tokens[-truncate:] if truncate else tokens, crops)

    async def _encode(self, prompt: str | Chat, limits: ServerConfig) -> Encoded:
        if isinstance(prompt, str):
            return Encoded(await self._on_text(self.codec.encode, prompt))
        if self._illustrator:
            return await self._illustrator.encode(prompt, await self._on_text(self._illustrator.render, prompt), limits)
        if prompt.images:
            raise invalid("messages", f"hold an image, but {self.name} reads only text")
        return Encoded(await self._on_text(lambda chat: self.codec.encode_chat(chat.messages, chat.tools), prompt))

    async def locate(self, text: str) -> list[tuple[int, int, int]]:
        return await self._on_text(self.codec.locate, text)

    async def _on_text(self, work: Callable[[Any], T], prompt: str | Chat) -> T:
        length = len(prompt if isinstance(prompt, str) else repr((prompt.messages, prompt.tools)))
        if length > (limit := self.plan.max_context * _CHARACTERS_PER_TOKEN):
            field = "prompt" if isinstance(prompt, str) else "messages"
            raise invalid(
                field, f"has {length} characters; the limit for a context of {self.plan.max_context} tokens is {limit}"
            )
        if length <= _INLINE_CHARACTERS:
            return work(prompt)
        return await asyncio.get_running_loop().run_in_executor(_tokenizers, work, prompt)

    def check_name(self, model: str | None) -> None:
        if model not in (None, self.name, *_ANY_MODEL):
            message = f"model {reprlib.repr(model)} is not served here; {self.name!r} is"
            raise RequestError(Kind.NOT_FOUND, message, "model")

    def sampling(self, request: Request, prompt_tokens: int, grammar: str, limits: ServerConfig) -> Sampling:
        given, context = request.parameters, self.plan.max_context
        if not prompt_tokens or request.prompt == "":
            raise invalid("prompt", "is empty")
        self._check_length(prompt_tokens)
        if limits.max_input_tokens != "auto" and prompt_tokens > limits.max_input_tokens:
            raise invalid("prompt", f"has {prompt_tokens} tokens; server.max_input_tokens is {limits.max_input_tokens}")
        if len(given.stop) > limits.max_stop_sequences:
            raise invalid("stop", f"should have at most {limits.max_stop_sequences} entries, not {len(given.stop)}")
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
            grammar=grammar,
            score_prompt=request.score_prompt,
        )

    def _check_length(self, tokens: int) -> None:
        if tokens >= self.plan.max_context:
            raise invalid(
                "prompt", f"has {tokens} tokens, but the context holds {self.plan.max_context}, answer included"
            )

    def _check_ids(self, field: str, tokens: Iterable[int]) -> None:
        vocabulary = range(self.plan.model.vocab_size)
        if (token := next((token for token in tokens if token not in vocabulary), None)) is not None:
            raise invalid(field, f"token ids should be from 0 to {vocabulary[-1]}, got {reprlib.repr(token)}")
