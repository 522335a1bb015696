"""The model of one generation: it turns a request into the token ids and sampling rules that a shard takes."""

import hashlib
import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import ErrorKind, Overflow, RequestError, invalid, too_long
from launcher.router.requests.request import USUAL_ENCODING, Chat, Encoded, Encoding, Prompt, Request
from launcher.text.codec import Codec, LocatedToken
from launcher.text.template import ChatError
from shard_proto.v1.control_pb2 import Plan
from shard_proto.v1.engine_pb2 import Sampling

if TYPE_CHECKING:
    from launcher.router.requests.image_prompts import ImagePrompts

_MAX_CHARACTERS_PER_TOKEN = 128  # a bound that refuses a hopeless prompt before tokenizing takes gigabytes
ANY_MODEL = ("tgi", "dummy")  # what TGI's and Hugging Face's clients send to a server that they know by its URL


class ServedModel:
    def __init__(self, plan: Plan) -> None:
        """Blocks while the tokenizer loads."""
        self.plan = plan
        self.name = plan.model.name
        self.generation = plan.generation
        self.codec = Codec.from_plan(plan.model)
        defaults = plan.model.requests
        self.names = list(dict.fromkeys([self.name, *defaults.aliases]))
        self._adapters = {adapter.name: adapter for adapter in defaults.adapters}
        self._sampling_defaults = json.loads(defaults.sampling_json or "{}")
        self._template_kwargs = json.loads(defaults.template_kwargs_json or "{}")
        self._image_prompts: ImagePrompts | None = None
        if self.takes_images:
            from launcher.router.requests import image_prompts  # it needs the extra `vision`

            self._image_prompts = image_prompts.ImagePrompts(plan, self.codec)

    @property
    def takes_images(self) -> bool:
        return self.plan.model.HasField("vision") and not self.plan.model.vision.refusal

    def check_name(self, name: str | None) -> None:
        if name not in (None, *self.names, *self._adapters, *ANY_MODEL):
            message = (
                f"model {reprlib.repr(name)} is not served here; {self.name!r} is, and model.aliases can name it too"
            )
            if self._adapters:
                message += f"; its adapters are {reprlib.repr(list(self._adapters))}"
            raise RequestError(ErrorKind.NOT_FOUND, message, "model")

    def reads_prompts_like(self, other: "ServedModel") -> bool:
        """Whether what was prepared for the other model is right for this one too."""
        ours = self.plan.model
        theirs = other.plan.model
        fields = ("tokenizer_checksum", "vocab_size", "chat_template", "tool_template", "stop_token_ids", "vision")
        has_same_text = all(getattr(ours, field) == getattr(theirs, field) for field in (*fields, "pooling"))
        return has_same_text and self.plan.max_context >= other.plan.max_context

    def separates_reasoning(self, request: Request) -> bool:
        asked = request.separates_reasoning
        return self.plan.model.requests.separates_reasoning if asked is None else asked

    def encode(
        self,
        prompt: Prompt,
        limits: ServerConfig,
        encoding: Encoding = USUAL_ENCODING,
        fetched: Mapping[int, bytes] = {},
    ) -> Encoded:
        if not isinstance(prompt, str | Chat):
            tokens = _truncated(prompt, encoding)
            self._check_fits_context(len(tokens))
            self.check_token_ids("prompt", tokens)
            return Encoded(tokens)
        self._check_characters(prompt)
        if isinstance(prompt, str):
            encoded = Encoded(self.codec.encode(prompt, add_special_tokens=encoding.add_special_tokens is not False))
        else:
            encoded = self._encode_chat(prompt, limits, encoding, fetched)
        largest = max(encoded.tokens, default=0)
        if largest >= self.plan.model.vocab_size:
            raise invalid("prompt", f"holds {self.codec.token_text(largest)!r}, for which the model has no embedding")
        tokens = _truncated(encoded.tokens, encoding)
        if encoded.crops and len(tokens) < len(encoded.tokens):
            raise invalid("truncate_prompt_tokens", "cannot cut a prompt that holds images")
        return Encoded(tokens, encoded.crops)

    def render(self, chat: Chat) -> str:
        """An image stands in it as the model's placeholder."""
        self._check_characters(chat)
        chat = self._with_template_kwargs(chat)
        try:
            return self.codec.render(chat.messages, chat.tools, self.plan.model.vision.placeholder, chat.options)
        except ChatError as error:
            raise invalid("messages", str(error)) from None

    def locate_tokens(self, text: str, *, add_special_tokens: bool = True) -> list[LocatedToken]:
        self._check_characters(text)
        return self.codec.locate_tokens(text, add_special_tokens=add_special_tokens)

    def sampling(self, request: Request, grammar: str, limits: ServerConfig) -> Sampling:
        """Checks the request against the model and the server's limits. A choice adds its seed and `max_tokens`."""
        given = request.parameters
        defaults = {
            name: value for name, value in self._sampling_defaults.items() if name not in given.model_fields_set
        }
        parameters = given.model_copy(update=defaults) if defaults else given
        stops = len(parameters.stop)
        if stops > limits.max_stop_sequences:
            raise invalid("stop", f"should have at most {limits.max_stop_sequences} entries, not {stops}")
        self.check_token_ids("logit_bias", parameters.logit_bias)
        self.check_token_ids("stop_token_ids", parameters.stop_token_ids)
        end_tokens = [] if parameters.ignore_eos else self.plan.model.stop_token_ids
        return Sampling(
            temperature=parameters.temperature,
            top_p=parameters.top_p,
            top_k=max(0, parameters.top_k),
            min_p=parameters.min_p,
            repetition_penalty=parameters.repetition_penalty,
            presence_penalty=parameters.presence_penalty,
            frequency_penalty=parameters.frequency_penalty,
            logit_bias=parameters.logit_bias,
            logprobs=request.logprobs,
            min_tokens=parameters.min_tokens,
            stop_token_ids=[*end_tokens, *parameters.stop_token_ids],
            grammar=grammar,
            adapter=self._adapters.get(request.model or ""),
            score_prompt=request.score_prompt,
            cache_salt=hashlib.sha256(request.cache_salt.encode()).digest() if request.cache_salt else b"",
        )

    def _encode_chat(
        self, chat: Chat, limits: ServerConfig, encoding: Encoding, fetched: Mapping[int, bytes]
    ) -> Encoded:
        chat = self._with_template_kwargs(chat)
        try:
            if self._image_prompts and self._image_prompts.handles(chat):
                return self._image_prompts.encode(chat, limits, fetched)
            if chat.images:
                refusal = self.plan.model.vision.refusal
                why = f", because {refusal}" if refusal else ""
                raise invalid("messages", f"hold an image, but {self.name} reads only text{why}")
            text = self.codec.render(chat.messages, chat.tools, options=chat.options)
        except ChatError as error:
            raise invalid("messages", str(error)) from None
        return Encoded(self.codec.encode(text, add_special_tokens=bool(encoding.add_special_tokens)))

    def _with_template_kwargs(self, chat: Chat) -> Chat:
        if not self._template_kwargs:
            return chat
        variables = {**self._template_kwargs, **chat.options.variables}
        return replace(chat, options=replace(chat.options, variables=variables))

    def _check_characters(self, prompt: str | Chat) -> None:
        if isinstance(prompt, str):
            field = "prompt"
            length = len(prompt)
        else:
            field = "messages"
            length = len(repr((prompt.messages, prompt.tools, prompt.options)))
        context = self.plan.max_context
        limit = context * _MAX_CHARACTERS_PER_TOKEN
        if length > limit:
            problem = f"has {length} characters; the limit for a context of {context} tokens is {limit}"
            raise too_long(field, problem, Overflow(length // _MAX_CHARACTERS_PER_TOKEN + 1, context))

    def max_tokens(self, request: Request, prompt_tokens: int) -> int:
        parameters = request.parameters
        context = self.plan.max_context
        room = context - prompt_tokens
        default = max(request.default_max_tokens or room, parameters.min_tokens)
        max_tokens = parameters.max_tokens or min(room, default)
        if request.clamps_max_tokens:
            max_tokens = min(max_tokens, room)
        if max_tokens > room:
            sizes = f"the context holds {context} tokens and the prompt has {prompt_tokens}, which leaves {room}"
            overflow = Overflow(prompt_tokens + max_tokens, context)
            raise too_long("max_tokens", f"{max_tokens} does not fit: {sizes}", overflow)
        if parameters.min_tokens > max_tokens:
            raise invalid("min_tokens", f"should be at most max_tokens ({max_tokens}), got {parameters.min_tokens}")
        return max_tokens

    def check_prompt_length(self, prompt: Prompt, prompt_tokens: int, limits: ServerConfig) -> None:
        if not prompt_tokens or prompt == "":  # an empty text may still have got a BOS
            raise invalid("prompt", "is empty")
        self._check_fits_context(prompt_tokens)
        if limits.max_input_tokens != "auto" and prompt_tokens > limits.max_input_tokens:
            problem = f"has {prompt_tokens} tokens; server.max_input_tokens is {limits.max_input_tokens}"
            raise too_long("prompt", problem, Overflow(prompt_tokens, limits.max_input_tokens))

    def _check_fits_context(self, prompt_tokens: int) -> None:
        context = self.plan.max_context
        if prompt_tokens >= context:
            problem = f"has {prompt_tokens} tokens, but the context holds {context}, answer included"
            raise too_long("prompt", problem, Overflow(prompt_tokens, context))

    def check_token_ids(self, field: str, tokens: Iterable[int]) -> None:
        vocab_size = self.plan.model.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise invalid(field, f"token ids should be from 0 to {vocab_size - 1}, got {reprlib.repr(token)}")


def _truncated(tokens: Sequence[int], encoding: Encoding) -> list[int]:
    if encoding.truncate is None:
        return list(tokens)
    return list(tokens[: encoding.truncate] if encoding.keeps_start else tokens[-encoding.truncate :])
