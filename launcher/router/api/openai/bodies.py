"""OpenAI's request bodies."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.api.openai.messages import Message, Tool, read_tools
from launcher.router.requests.errors import invalid
from launcher.router.requests.request import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Chat,
    Parameters,
    Prompt,
    Request,
    TokenCount,
    TopCount,
    Whole,
    at_most,
    regex_format,
    schema_format,
)
from launcher.text.grammar import Format


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class _NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # it always is
    definition: Annotated[dict[str, Any], Field(alias="schema")] = {}


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json", "json_schema", "regex"]
    json_schema: _NamedSchema | None = None
    regex: str | None = None
    value: Any = None  # where TGI's clients put either

    def format(self) -> Format | None:
        given = [
            each
            for each in (self.json_schema and self.json_schema.definition, self.regex, self.value)
            if each is not None
        ]
        if len(given) > (self.type != "text") or (not given and self.type not in ("text", "json_object")):
            raise invalid("response_format", f"of type {self.type} cannot have {len(given)} schemas or patterns")
        if self.type == "text":
            return None
        make = regex_format if self.type == "regex" else schema_format
        return make("response_format", given[0] if given else {"type": "object"})


class _Common(Parameters):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), Whole] = 1
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    # These do not change the result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    def _requests(self, kind: str, prompts: Sequence[Prompt], logprobs: int | None, **more: Any) -> list[Request]:
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"{len(prompts)} prompts times n = {self.n} is more than {MAX_CHOICES} choices")
        identifier, wanted = f"{kind}-{uuid.uuid4().hex}", self.response_format.format()
        variants = [
            self.model_copy(update={"seed": self.seed + choice}) if self.seed is not None else self
            for choice in range(self.n)
        ]
        return [
            Request(identifier, prompt, parameters, logprobs, self.model, format=wanted, **more)
            for prompt in prompts
            for parameters in variants
        ]


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class CompletionBody(_Common):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0, le=2**31 - 1), Whole] | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    def requests(self) -> list[Request]:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not isinstance(prompts, list) or not all(map(_is_prompt, prompts[: MAX_CHOICES + 1])):
            raise invalid("prompt", "should be a string, a list of token ids, or a list of those")
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", f"is not supported unless it equals n, got {self.best_of}")
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "should be greater than or equal to 1, got 0; only echo can do without")
        # To echo alone, one token is generated and left out.
        default, scored = 1 if self.max_tokens == 0 else 16, self.echo and self.logprobs is not None
        return self._requests("cmpl", prompts, self.logprobs, default_max_tokens=default, score_prompt=scored)


class ChatBody(_Common):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], at_most(MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        tools = read_tools(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)
        images = [url for message in self.messages for url in message.images]
        chat = Chat([message.for_template() for message in self.messages], tools, images)
        return self._requests("chatcmpl", [chat], self.top_logprobs if self.logprobs else None)
