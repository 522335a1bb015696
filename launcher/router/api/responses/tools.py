"""The tools of the Responses API that a client runs itself. To the model, each is a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from launcher.router.requests.chats import Function, FunctionName, make_tools
from launcher.router.requests.errors import invalid
from launcher.router.requests.request import MAX_TOOLS
from launcher.router.requests.validation import LooseBody, at_most
from launcher.text.tools import Tools

CUSTOM_INPUT = "input"  # the one argument of a custom tool
_BY_TYPE = Field(discriminator="type")


class Origin(NamedTuple):
    """The tool behind a function."""

    namespace: str
    name: str
    is_custom: bool


def full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _Function(LooseBody):
    type: Literal["function"]
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def function(self, name: str) -> Function:
        return Function.model_construct(name=name, **self.model_dump(include={"description", "parameters", "strict"}))


class _InputFormat(LooseBody):
    syntax: str = ""
    definition: str = ""


class _Custom(LooseBody):
    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: _InputFormat = _InputFormat()

    def function(self, name: str) -> Function:
        """A regular expression is enforced. Any other grammar is only shown to the model."""
        text: dict[str, Any] = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        if self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        return Function.model_construct(name=name, description=self.description, parameters=parameters)


class _Namespace(LooseBody):
    type: Literal["namespace"]
    name: FunctionName
    tools: Annotated[list[Annotated[_Function | _Custom, _BY_TYPE]], at_most(MAX_TOOLS)]


class _Hosted(LooseBody):
    """One that OpenAI would run. An agent offers it beside its own tools, and the model can do without it."""

    type: Literal[
        "web_search", "web_search_preview", "file_search", "code_interpreter", "image_generation", "tool_search"
    ]


Tool = Annotated[_Function | _Custom | _Namespace | _Hosted, _BY_TYPE]


def hosted_types(tools: Sequence[Tool]) -> list[str]:
    """Raises if there are no others, since the request then depends on them."""
    types = [tool.type for tool in tools if isinstance(tool, _Hosted)]
    if types and len(types) == len(tools):
        raise invalid("tools.0.type", f"{types[0]!r} is not supported, since this server runs no tools itself")
    return list(types)


def origins(tools: Sequence[Tool]) -> dict[str, Origin]:
    """By the name that the model writes."""
    return {
        full_name(namespace, tool.name): Origin(namespace, tool.name, isinstance(tool, _Custom))
        for namespace, tool in _with_namespaces(tools)
    }


def read_tools(tools: Sequence[Tool], choice: Any, *, parallel: bool) -> Tools | None:
    functions = [tool.function(full_name(namespace, tool.name)) for namespace, tool in _with_namespaces(tools)]
    if not isinstance(choice, dict):
        return make_tools(functions, choice, parallel=parallel)
    if choice.get("type") != "allowed_tools":
        return make_tools(functions, "required", parallel=False, allowed=[_name_in(choice)])
    if choice.get("mode") not in ("auto", "required") or not isinstance(choice.get("tools"), list):
        raise invalid("tool_choice", "needs a mode of auto or required, and a list of tools")
    return make_tools(functions, choice["mode"], parallel=parallel, allowed=list(map(_name_in, choice["tools"])))


def _with_namespaces(tools: Sequence[Tool]) -> Iterator[tuple[str, _Function | _Custom]]:
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from ((tool.name, each) for each in tool.tools)
        elif not isinstance(tool, _Hosted):
            yield "", tool


def _name_in(reference: Any) -> Any:
    if not isinstance(reference, dict) or "name" not in reference:
        return reference
    return full_name(reference.get("namespace") or "", reference["name"])
