"""The model of one generation: it turns a request into the token ids and sampling rules that a shard takes."""

import asyncio
import reprlib
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import ErrorKind, RequestError, invalid
from launcher.router.requests.request import Chat, Encoded, Prompt, Request
from launcher.text.codec import Codec, LocatedToken
from launcher.text.template import ChatError
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Sampling

if TYPE_CHECKING:
    from launcher.router.requests.image_prompts import ImagePrompts

_INLINE_CHARACTERS = 2000  # anything longer is tokenized off the event loop
_MAX_CHARACTERS_PER_TOKEN = 128  # a bound that refuses a hopeless prompt before tokenizing takes gigabytes
_ANY_MODEL = ("tgi", "dummy")  # what TGI's and Hugging Face's clients send to a server that they know by its URL
_SEED_BITS = 64
_tokenizer_threads = ThreadPoolExecutor(4, "tokenizer")
_Text = TypeVar("_Text", str, Chat)
_Result = TypeVar("_Result")


class ServedModel:
    def __init__(self, plan: Plan) -> None:
        """Blocks while the tokenizer loads."""
        self.plan = plan
        self.name = plan.model.name
        self.generation = plan.generation
        self.codec = Codec.from_plan(plan.model)
        self._image_prompts: ImagePrompts | None = None
        if self.takes_images:
            from launcher.router.requests import image_prompts  # it needs the extra `vision`

            self._image_prompts = image_prompts.ImagePrompts(plan, self.codec)

    @property
    def takes_images(self) -> bool:
        return self.plan.model.HasField("vision")

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, *_ANY_MODEL):
            message = f"model {reprlib.repr(name)} is not served here; {self.name!r} is"
            raise RequestError(ErrorKind.NOT_FOUND, message, "model")

    async def encode(self, prompt: Prompt, limits: ServerConfig, truncate: int | None = None) -> Encoded:
        if not isinstance(prompt, str | Chat):
            self._check_fits_context(len(prompt))
            self._check_token_ids("prompt", prompt)
            return Encoded(list(prompt))
        if isinstance(prompt, str):
            encoded = Encoded(await self._process_text(self.codec.encode, prompt))
        else:
            encoded = await self._encode_chat(prompt, limits)
        largest = max(encoded.tokens, default=0)
        if largest >= self.plan.model.vocab_size:
            raise invalid("prompt", f"holds {self.codec.token_text(largest)!r}, for which the model has no embedding")
        if truncate:
            return Encoded(encoded.tokens[-truncate:], encoded.crops)
        return encoded

    async def locate_tokens(self, text: str) -> list[LocatedToken]:
        return await self._process_text(self.codec.locate_tokens, text)

    def sampling(self, request: Request, prompt_tokens: int, grammar: str, limits: ServerConfig) -> Sampling:
        """Checks the request against the model and the server's limits, and settles what it left open."""
        parameters = request.parameters
        self._check_prompt_length(request, prompt_tokens, limits)
        stops = len(parameters.stop)
        if stops > limits.max_stop_sequences:
            raise invalid("stop", f"should have at most {limits.max_stop_sequences} entries, not {stops}")
        max_tokens = self._max_tokens(request, prompt_tokens)
        self._check_token_ids("logit_bias", parameters.logit_bias)
        seed = secrets.randbits(_SEED_BITS) if parameters.seed is None else parameters.seed % 2**_SEED_BITS
        return Sampling(
            temperature=parameters.temperature,
            top_p=parameters.top_p,
            top_k=max(0, parameters.top_k),
            min_p=parameters.min_p,
            seed=seed,
            repetition_penalty=parameters.repetition_penalty,
            presence_penalty=parameters.presence_penalty,
            frequency_penalty=parameters.frequency_penalty,
            logit_bias=parameters.logit_bias,
            logprobs=request.logprobs,
            max_tokens=max_tokens,
            min_tokens=parameters.min_tokens,
            stop_token_ids=[] if parameters.ignore_eos else self.plan.model.stop_token_ids,
            grammar=grammar,
            score_prompt=request.score_prompt,
        )

    async def _encode_chat(self, chat: Chat, limits: ServerConfig) -> Encoded:
        try:
            if self._image_prompts:
                texts = await self._process_text(self._image_prompts.render, chat)
                return await self._image_prompts.encode(chat, texts, limits)
            if chat.images:
                raise invalid("messages", f"hold an image, but {self.name} reads only text")
            return Encoded(await self._process_text(self._tokenize_chat, chat))
        except ChatError as error:
            raise invalid("messages", str(error)) from None

    def _tokenize_chat(self, chat: Chat) -> list[int]:
        return self.codec.encode_chat(chat.messages, chat.tools)

    async def _process_text(self, work: Callable[[_Text], _Result], prompt: _Text) -> _Result:
        """Does work whose cost grows with the prompt: at once if that is short, and on a thread if it is long."""
        if isinstance(prompt, str):
            field = "prompt"
            length = len(prompt)
        else:
            field = "messages"
            length = len(repr((prompt.messages, prompt.tools)))
        context = self.plan.max_context
        limit = context * _MAX_CHARACTERS_PER_TOKEN
        if length > limit:
            raise invalid(field, f"has {length} characters; the limit for a context of {context} tokens is {limit}")
        if length <= _INLINE_CHARACTERS:
            return work(prompt)
        return await asyncio.get_running_loop().run_in_executor(_tokenizer_threads, work, prompt)

    def _max_tokens(self, request: Request, prompt_tokens: int) -> int:
        parameters = request.parameters
        context = self.plan.max_context
        room = context - prompt_tokens
        default = max(request.default_max_tokens or room, parameters.min_tokens)
        max_tokens = parameters.max_tokens or min(room, default)
        if max_tokens > room:
            sizes = f"the context holds {context} tokens and the prompt has {prompt_tokens}, which leaves {room}"
            raise invalid("max_tokens", f"{max_tokens} does not fit: {sizes}")
        if parameters.min_tokens > max_tokens:
            raise invalid("min_tokens", f"should be at most max_tokens ({max_tokens}), got {parameters.min_tokens}")
        return max_tokens

    def _check_prompt_length(self, request: Request, prompt_tokens: int, limits: ServerConfig) -> None:
        if not prompt_tokens or request.prompt == "":  # an empty text may still have got a BOS
            raise invalid("prompt", "is empty")
        self._check_fits_context(prompt_tokens)
        if limits.max_input_tokens != "auto" and prompt_tokens > limits.max_input_tokens:
            raise invalid("prompt", f"has {prompt_tokens} tokens; server.max_input_tokens is {limits.max_input_tokens}")

    def _check_fits_context(self, prompt_tokens: int) -> None:
        context = self.plan.max_context
        if prompt_tokens >= context:
            raise invalid("prompt", f"has {prompt_tokens} tokens, but the context holds {context}, answer included")

    def _check_token_ids(self, field: str, tokens: Iterable[int]) -> None:
        vocab_size = self.plan.model.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise invalid(field, f"token ids should be from 0 to {vocab_size - 1}, got {reprlib.repr(token)}")
