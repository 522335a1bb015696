"""The body of the Responses API, and the request that it comes to."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator
from pydantic_core import to_json

from launcher.router.api.responses.items import Item, string_as_items
from launcher.router.api.responses.tools import Origin, Tool, hosted_types, origins, read_tools
from launcher.router.requests.chats import (
    ChatBuilder,
    Effort,
    TemplateKwargs,
    ToolChoice,
    check_parts,
    template_variables,
)
from launcher.router.requests.constraints import schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Parameters,
    Priority,
    Request,
    TokenCount,
    TopCount,
)
from launcher.router.requests.validation import Body, LooseBody, also_takes, at_most, parse_body
from launcher.text.grammar import Format
from launcher.text.template import PromptOptions

_NEED_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these parts of its request, with these values for any that were not given.
_REPEATED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "prompt_cache_key": None,
    "reasoning": {"effort": None, "summary": None},
    "safety_identifier": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
    "user": None,
}


class Style(NamedTuple):
    stream: bool
    repeated: bytes  # the members of a JSON object, without its braces
    origins: dict[str, Origin]

    @property
    def size(self) -> int:
        return len(self.repeated)


def read_response(bench: Workbench, body: bytes) -> Request:
    data = parse_body(body)
    parsed = ResponseBody.parse(data, bench.ignored)
    left_out = hosted_types(parsed.tools)
    if bench.ignored is not None:
        bench.ignored.extend(f"tools.{kind}" for kind in left_out)
    repeated = {name: default if data.get(name) is None else data[name] for name, default in _REPEATED.items()}
    return parsed.request(Style(parsed.stream, to_json(repeated, inf_nan_mode="null")[1:-1], origins(parsed.tools)))


def count_tokens(bench: Workbench, body: bytes) -> bytes:
    parsed = bench.parse(ResponseBody, body)
    bench.model.check_name(parsed.model)
    return to_json({"object": "response.input_tokens", "input_tokens": len(bench.encode(parsed.chat()).tokens)})


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    strict: bool = True  # with false, a schema is enforced as far as it can be
    definition: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    def format(self) -> Format | None:
        if self.type == "text":
            return None
        schema = {"type": "object"} if self.type == "json_object" else self.definition
        return schema_format("text.format", schema, strict=self.strict)


class _TextOptions(Body):
    format: _Format = _Format(type="text")
    verbosity: Any = None


class _ReasoningOptions(LooseBody):
    effort: Effort | None = None


class ResponseBody(Parameters):
    model: str | None = None
    input: Annotated[list[Item], Field(fail_fast=True), at_most(MAX_MESSAGES), also_takes(str, string_as_items)]
    instructions: str = ""
    max_output_tokens: TokenCount | None = None
    stream: bool = False
    tools: Annotated[list[Tool], at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    include: Annotated[list[str], Field(fail_fast=True)] = []
    top_logprobs: TopCount = 0
    truncation: Literal["disabled", "auto"] = "disabled"  # a prompt that is too long is refused with either
    chat_template_kwargs: TemplateKwargs = {}
    cache_salt: str = ""
    priority: Priority | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    # These do not change the result.
    store: Any = None
    metadata: Any = None
    user: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    stream_options: Any = None
    max_tool_calls: Any = None  # it is about the tools that OpenAI runs

    @model_validator(mode="before")
    @classmethod
    def _check_before_the_items(cls, data: Any) -> Any:
        for name in _NEED_STORED_STATE:
            if data.get(name):
                raise invalid(name, "is not supported, since this server stores nothing; send the whole input")
        check_parts("input", data.get("input"), "content", "output", "summary")
        return data

    def chat(self) -> Chat:
        builder = ChatBuilder()
        if self.instructions:
            builder.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(builder)
        tools = read_tools(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)
        variables = template_variables(self.reasoning.effort, self.chat_template_kwargs)
        return builder.finish("input", tools, PromptOptions(variables))

    def request(self, style: Style) -> Request:
        self.max_tokens = self.max_output_tokens or self.max_tokens
        return Request(
            id_prefix="resp",
            prompts=[self.chat()],
            parameters=self,
            style=style,
            logprobs=self.top_logprobs if _LOGPROBS in self.include or self.top_logprobs else None,
            model=self.model,
            format=self.text.format.format(),
            separates_reasoning=True,
            clamps_max_tokens=True,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
