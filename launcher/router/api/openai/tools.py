"""The tools of a chat request, and its choice among them."""

import reprlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.requests.errors import invalid
from launcher.router.requests.validation import Body
from launcher.text.tools import Tools


class _Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = True  # the parameters' schema is enforced either way

    def for_template(self) -> dict[str, Any]:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in fields.items() if value is not None}


class Tool(Body):
    type: Literal["function"]
    function: _Function


def read_tools(tools: Sequence[Tool], choice: Any, *, parallel: bool) -> Tools | None:
    if not tools and choice in ("none", "auto"):
        return None
    names = [tool.function.name for tool in tools]
    if len(set(names)) < len(names):
        raise invalid("tools", "two of them have the same name")
    functions = [tool.function.for_template() for tool in tools]
    if tools and choice in ("none", "auto", "required"):
        return Tools(functions, choice, parallel=parallel)
    name = _chosen_name(choice)
    if name not in names:
        raise invalid("tool_choice", f"should be none, auto, required or one of the tools, got {reprlib.repr(choice)}")
    return Tools(functions, "required", only=name)


def _chosen_name(choice: Any) -> Any:
    """A choice is a bare name, or {"function": {"name": NAME}}."""
    if not isinstance(choice, dict):
        return choice
    function = choice.get("function")
    return function.get("name") if isinstance(function, dict) else None
