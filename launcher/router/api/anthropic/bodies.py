"""The bodies of Anthropic's routes, and the request that one comes to."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator
from pydantic_core import to_json

from launcher.router.api.anthropic.content import Message, Texts
from launcher.router.requests.chats import (
    ChatBuilder,
    Effort,
    Function,
    FunctionName,
    TemplateKwargs,
    check_parts,
    make_tools,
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
    Stops,
    TokenCount,
)
from launcher.router.requests.validation import Body, LooseBody, at_most
from launcher.text.template import PromptOptions
from launcher.text.tools import Tools

# One agent opens its system prompt with a line that differs in every request, and would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header"
_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class Style(NamedTuple):
    stream: bool
    max_tokens: int  # as the client asked


def read_messages(bench: Workbench, body: bytes) -> Request:
    return bench.parse(MessagesBody, body).request()


def count_tokens(bench: Workbench, body: bytes) -> bytes:
    parsed = bench.parse(CountBody, body)
    bench.model.check_name(parsed.model)
    return to_json({"input_tokens": len(bench.encode(parsed.chat()).tokens)})


class _Tool(LooseBody):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's servers, or have schemas that only it knows
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    def function(self) -> Function:
        return Function(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class _ToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(LooseBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(Body):
    type: Literal["json_schema"]
    definition: Annotated[dict[str, Any], Field(alias="schema")]


class _OutputConfig(Body):
    effort: Effort | None = None
    format: _Format | None = None


class CountBody(Parameters):
    """It has the parameters too, since clients count with the body that they are about to send."""

    model: str | None = None
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True), at_most(MAX_MESSAGES)]
    system: Texts = []
    tools: Annotated[list[_Tool], at_most(MAX_TOOLS)] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older place of output_config.format
    chat_template_kwargs: TemplateKwargs = {}
    stop_sequences: Stops = []
    stream: bool = False
    priority: Priority | None = None
    # These do not change the result.
    metadata: Any = None
    service_tier: Any = None
    cache_control: Any = None
    inference_geo: Any = None
    speed: Any = None

    @model_validator(mode="before")
    @classmethod
    def _check_parts_of_all_messages(cls, data: Any) -> Any:
        check_parts("messages", data.get("messages"), "content")
        return data

    def chat(self) -> Chat:
        builder = ChatBuilder()
        for block in self.system:
            text = block.text.partition("\n")[2] if block.text.startswith(_BILLING_LINE) else block.text
            if text:
                builder.add_text("system", text)
        for message in self.messages:
            message.add_to(builder)
        last = self.messages[-1]
        is_prefilled = last.role == "assistant" and [block.type for block in last.content[-1:]] == ["text"]
        thinks = self.thinking.type != "disabled" if self.thinking else None
        variables = template_variables(self.output_config.effort, self.chat_template_kwargs, thinks)
        return builder.finish("messages", self._tools(), PromptOptions(variables, continues=is_prefilled))

    def _tools(self) -> Tools | None:
        choice = self.tool_choice
        is_named = choice.type == "tool"
        if is_named and choice.name is None:
            raise invalid("tool_choice.name", "is required")
        return make_tools(
            [tool.function() for tool in self.tools],
            _MODES[choice.type],
            parallel=not (is_named or choice.disable_parallel_tool_use),
            allowed=[choice.name] if is_named else None,
        )


class MessagesBody(CountBody):
    max_tokens: TokenCount

    def request(self) -> Request:
        self.stop = self.stop_sequences or self.stop
        wanted = self.output_config.format or self.output_format
        return Request(
            id_prefix="msg",
            prompts=[self.chat()],
            parameters=self,
            style=Style(self.stream, self.max_tokens),
            model=self.model,
            format=schema_format("output_config.format", wanted.definition) if wanted else None,
            separates_reasoning=True,
            clamps_max_tokens=True,
            priority=self.priority,
        )
