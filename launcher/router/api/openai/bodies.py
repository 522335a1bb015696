"""OpenAI's request bodies, and the requests that they come to."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator

from launcher.router.api.openai.messages import Message
from launcher.router.api.openai.tools import Tool, read_tools
from launcher.router.requests.constraints import regex_format, schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import (
    MAX_CHOICES,
    MAX_MESSAGE_PARTS,
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Parameters,
    Prompt,
    Request,
    TokenCount,
    TokenCountOrZero,
    TokenIds,
    TopCount,
)
from launcher.router.requests.validation import AcceptWholeFloat, Body, at_most
from launcher.text.grammar import Format

_DEFAULT_COMPLETION_TOKENS = 16


class Style(NamedTuple):
    """What a body says about the form of its answer."""

    stream: bool
    ends_with_usage: bool
    always_has_usage: bool
    has_token_ids: bool
    only_echoes: bool  # one token is generated so that the prompt is scored, and is left out


def read_completion(_: Workbench, body: bytes) -> Request:
    return CompletionBody.parse_bytes(body).request()


def read_chat(_: Workbench, body: bytes) -> Request:
    return ChatBody.parse_bytes(body).request()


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
    return_token_ids: bool = False
    resume_token_ids: Annotated[list[TokenIds], Field(fail_fast=True), at_most(MAX_CHOICES)] = []
    # These do not change the result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    def _request_for(self, prompts: Sequence[Prompt], id_prefix: str, **options: Any) -> Request:
        """`options` are further fields of a Request."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"{len(prompts)} prompts times n = {self.n} is more than {MAX_CHOICES} choices")
        if self.resume_token_ids and not self.stream:
            raise invalid("resume_token_ids", "is only for a stream")
        style = Style(
            stream=self.stream,
            ends_with_usage=self.stream_options.include_usage,
            always_has_usage=self.stream_options.continuous_usage_stats,
            has_token_ids=self.return_token_ids,
            only_echoes=self.max_tokens == 0,
        )
        return Request(
            id_prefix,
            prompts,
            parameters=self,
            n=self.n,
            style=style,
            model=self.model,
            format=self.response_format.format(),
            resumed=self.resume_token_ids,
            **options,
        )


class CompletionBody(_CommonBody):
    prompt: Any
    max_tokens: TokenCountOrZero | None = None
    logprobs: TopCount | None = None
    best_of: int | None = None
    echo: bool = False
    suffix: Literal[""] = ""

    def request(self) -> Request:
        prompts = self._prompts()
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", f"is not supported unless it equals n, got {self.best_of}")
        only_echoes = self.max_tokens == 0
        if only_echoes and not self.echo:
            raise invalid("max_tokens", "should be greater than or equal to 1, got 0; only echo can do without")
        return self._request_for(
            prompts,
            "cmpl",
            logprobs=self.logprobs,
            default_max_tokens=1 if only_echoes else _DEFAULT_COMPLETION_TOKENS,
            echo=self.echo,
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

    @model_validator(mode="before")
    @classmethod
    def _check_parts_of_all_messages(cls, data: Any) -> Any:
        """The limits on messages and on the parts of each would multiply."""
        messages = data.get("messages")
        if not isinstance(messages, list):
            return data
        values = [each.get(key) for each in messages if isinstance(each, dict) for key in ("content", "tool_calls")]
        parts = sum(len(value) for value in values if isinstance(value, list))
        if parts > MAX_MESSAGE_PARTS:
            raise invalid("messages", f"have {parts} parts and tool calls in all; the limit is {MAX_MESSAGE_PARTS}")
        return data

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        tools = read_tools(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)
        messages = [message.for_template() for message in self.messages]
        images = [url for message in self.messages for url in message.image_urls]
        logprobs = self.top_logprobs if self.logprobs else None
        return self._request_for([Chat(messages, tools, images)], "chatcmpl", logprobs=logprobs)
