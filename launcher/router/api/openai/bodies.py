"""OpenAI's request bodies, and the requests that they come to."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.api.openai.messages import Message
from launcher.router.api.openai.tools import Tool, read_tools
from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.request import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Parameters,
    Prompt,
    Request,
    TokenCount,
    TokenCountOrZero,
    TopCount,
)
from launcher.router.requests.validation import AcceptWholeFloat, Body, at_most
from launcher.text.grammar import Format

_DEFAULT_COMPLETION_TOKENS = 16


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class _NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced either way
    definition: Annotated[dict[str, Any], Field(alias="schema")] = {}


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json", "json_schema", "regex"]
    json_schema: _NamedSchema | None = None
    regex: str | None = None
    value: Any = None  # where TGI's clients put a schema or a pattern

    def format(self) -> Format | None:
        schema = self.json_schema.definition if self.json_schema else None
        definitions = [each for each in (schema, self.regex, self.value) if each is not None]
        if self.type == "text" and not definitions:
            return None
        if self.type == "json_object" and not definitions:
            definitions = [{"type": "object"}]
        if self.type == "text" or len(definitions) != 1:
            problem = f"of type {self.type} cannot have {len(definitions)} schemas or patterns"
            raise invalid("response_format", problem)
        if self.type == "regex":
            return regex_format("response_format", definitions[0])
        return schema_format("response_format", definitions[0])


class _CommonBody(Parameters):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), AcceptWholeFloat] = 1
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    # These do not change the result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    def _requests_for(self, prompts: Sequence[Prompt], id_prefix: str, **options: Any) -> list[Request]:
        """Gives `n` requests for each prompt in turn. `options` are further fields of a Request."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"{len(prompts)} prompts times n = {self.n} is more than {MAX_CHOICES} choices")
        request_id = f"{id_prefix}-{uuid.uuid4().hex}"
        answer_format = self.response_format.format()
        parameters_by_choice = [self._parameters_of_choice(index) for index in range(self.n)]
        return [
            Request(request_id, prompt, parameters, model=self.model, format=answer_format, **options)
            for prompt in prompts
            for parameters in parameters_by_choice
        ]

    def _parameters_of_choice(self, index: int) -> Parameters:
        """With one seed for all, the choices would be the same."""
        if self.seed is None:
            return self
        return self.model_copy(update={"seed": self.seed + index})


class CompletionBody(_CommonBody):
    prompt: Any
    max_tokens: TokenCountOrZero | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    def requests(self) -> list[Request]:
        prompts = self._prompts()
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", f"is not supported unless it equals n, got {self.best_of}")
        only_echoes = self.max_tokens == 0  # then one token is generated and left out
        if only_echoes and not self.echo:
            raise invalid("max_tokens", "should be greater than or equal to 1, got 0; only echo can do without")
        return self._requests_for(
            prompts,
            "cmpl",
            logprobs=self.logprobs,
            default_max_tokens=1 if only_echoes else _DEFAULT_COMPLETION_TOKENS,
            score_prompt=self.echo and self.logprobs is not None,
        )

    def _prompts(self) -> list[Prompt]:
        if _is_one_prompt(self.prompt):
            return [self.prompt]
        # A longer list is refused for its length, so there is no need to look through it.
        if isinstance(self.prompt, list) and all(map(_is_one_prompt, self.prompt[: MAX_CHOICES + 1])):
            return self.prompt
        raise invalid("prompt", "should be a string, a list of token ids, or a list of those")


def _is_one_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) <= {int}  # by exact type, since a bool is an int too
    return isinstance(value, str)


class ChatBody(_CommonBody):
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
        messages = [message.for_template() for message in self.messages]
        images = [url for message in self.messages for url in message.image_urls]
        logprobs = self.top_logprobs if self.logprobs else None
        return self._requests_for([Chat(messages, tools, images)], "chatcmpl", logprobs=logprobs)
