"""What the protocols share in making a `Chat`: its tools, its template's variables, and its turns."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.requests.errors import RequestError, invalid
from launcher.router.requests.request import MAX_MESSAGE_PARTS, MAX_TOOLS, Chat
from launcher.router.requests.validation import Body, DescribedAs, also_takes, at_most, parse_json
from launcher.text.template import PromptOptions
from launcher.text.tools import FUNCTION_NAME, Tools

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TemplateKwargs = Annotated[dict[str, Any], at_most(100)]
FunctionName = Annotated[str, Field(pattern=f"^{FUNCTION_NAME}$")]
ToolChoice = Annotated[Any, DescribedAs(str | dict[str, Any])]
Part = dict[str, Any]
IMAGE_PART: Part = {"type": "image"}

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # as templates call it


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # without it, a schema is enforced as far as it can be

    def for_template(self) -> dict[str, Any]:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in fields.items() if value is not None}


def make_tools(
    functions: Sequence[Function], choice: Any, *, parallel: bool, allowed: Collection[Any] | None = None
) -> Tools | None:
    """`choice` is none, auto, required, or the name of the one function that must be called, once."""
    if not functions and choice in ("none", "auto"):
        return None
    names = [function.name for function in functions]
    if len(names) > MAX_TOOLS:
        raise invalid("tools", f"should have at most {MAX_TOOLS} entries, not {len(names)}")
    if len(set(names)) < len(names):
        raise invalid("tools", "two of them have the same name")
    if unfit := [name for name in names if not re.fullmatch(FUNCTION_NAME, name)]:
        raise invalid("tools", f"{reprlib.repr(unfit[0])} is no name that a model can write")
    if not functions or choice not in ("none", "auto", "required"):
        allowed = [choice]
        choice = "required"
        parallel = False
    if unknown := [name for name in allowed or () if name not in names]:
        problem = f"should be none, auto, required or one of the tools, got {reprlib.repr(unknown[0])}"
        raise invalid("tool_choice", problem)
    if allowed is not None and not allowed:
        raise invalid("tool_choice", "allows no tool")
    strict = [function.name for function in functions if function.strict]
    return Tools([function.for_template() for function in functions], choice, allowed, parallel, strict)


def template_variables(effort: str | None, kwargs: Mapping[str, Any], thinks: bool | None = None) -> dict[str, Any]:
    """An effort also turns thinking on or off, unless `thinks` does. The `kwargs` have the last word."""
    variables: dict[str, Any] = {}
    if effort:
        variables["reasoning_effort"] = effort
    if effort or thinks is not None:
        variables |= dict.fromkeys(_THINKING_SWITCHES, effort != "none" if thinks is None else thinks)
    return {**variables, **kwargs}


def parse_arguments(arguments: Any) -> Any:
    """Templates expect an object. Text that a token limit cut short stays as it is."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_json(arguments.encode() or b"{}", "arguments")
    except RequestError:
        return arguments


def check_parts(field: str, turns: Any, *keys: str) -> None:
    """Counts the lists under these keys before they are validated. Limits on turns and on parts would multiply."""
    parts = 0
    while isinstance(turns, list) and turns:
        values = [each.get(key) for each in turns if isinstance(each, dict) for key in keys]
        turns = [part for value in values if isinstance(value, list) for part in value]
        parts += len(turns)
    if parts > MAX_MESSAGE_PARTS:
        raise invalid(field, f"have {parts} parts and tool calls in all; the limit is {MAX_MESSAGE_PARTS}")


def _string_as_parts(content: Any) -> Any:
    return [text_part(content)] if isinstance(content, str) else content


AcceptStringAsParts = also_takes(str, _string_as_parts)


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ChatBuilder:
    """For the protocols that send a conversation as items or blocks. Those that follow each other make one turn."""

    def __init__(self) -> None:
        self._turns: list[dict[str, Any]] = []  # their content and reasoning are still lists
        self._images: list[bytes | str] = []
        # Templates take images only from the user, so those in results wait until the last result of their turn.
        self._images_of_results: list[bytes | str] = []

    def add_text(self, role: str, text: str) -> None:
        """Many templates take a system message only at the start, so a later one becomes the user's."""
        if role == "system" and self._turns and self._turns[-1]["role"] != "system":
            role = "user"
        self._turn(role)["content"].append(text_part(text))

    def add_image(self, source: bytes | str) -> None:
        self._turn("user")["content"].append(IMAGE_PART)
        self._images.append(source)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        self._turn("assistant").setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, texts: Sequence[str], images: Sequence[bytes | str] = ()) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": list(map(text_part, texts))})
        self._images_of_results += images

    def finish(self, field: str, tools: Tools | None, options: PromptOptions) -> Chat:
        self._place_images_of_results()
        if not self._turns:
            raise invalid(field, "is empty")
        for turn in self._turns:
            if IMAGE_PART not in turn["content"]:
                turn["content"] = "\n".join(part["text"] for part in turn["content"])
            if "reasoning_content" in turn:
                turn["reasoning_content"] = "\n".join(turn["reasoning_content"])
        return Chat(self._turns, tools, self._images, options)

    def _turn(self, role: str) -> dict[str, Any]:
        self._place_images_of_results()
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]

    def _place_images_of_results(self) -> None:
        waiting = self._images_of_results
        self._images_of_results = []
        for source in waiting:
            self.add_image(source)
