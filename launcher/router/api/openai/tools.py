"""The tools of a chat request, and its choice among them."""

from collections.abc import Sequence
from typing import Any, Literal

from launcher.router.requests.chats import Function, make_tools
from launcher.router.requests.errors import invalid
from launcher.router.requests.validation import Body
from launcher.text.tools import Tools


class Tool(Body):
    type: Literal["function"]
    function: Function


def read_tools(functions: Sequence[Function], choice: Any, *, parallel: bool) -> Tools | None:
    """A choice is a mode, a bare name, an object that names a function, or one that lists the allowed tools."""
    if not isinstance(choice, dict):
        return make_tools(functions, choice, parallel=parallel)
    if choice.get("type") != "allowed_tools":
        return make_tools(functions, "required", parallel=False, allowed=[_name_in(choice)])
    limits = choice.get("allowed_tools")
    if not isinstance(limits, dict) or limits.get("mode") not in ("auto", "required"):
        raise invalid("tool_choice", "needs allowed_tools, with a mode of auto or required")
    if not isinstance(limits.get("tools"), list):
        raise invalid("tool_choice", "needs allowed_tools, with a list of tools")
    return make_tools(functions, limits["mode"], parallel=parallel, allowed=list(map(_name_in, limits["tools"])))


def _name_in(reference: Any) -> Any:
    """Takes {"function": {"name": NAME}}, or the older {"name": NAME}."""
    function = reference.get("function", reference) if isinstance(reference, dict) else None
    return function.get("name") if isinstance(function, dict) else None
