"""Renders a model's chat template in a sandbox, with the helpers that transformers gives templates."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

ChatMessage = Mapping[str, Any]

_SAMPLE = "a sample"  # a content with which to find out what a template takes
_CUT_HERE = "CUT7HERE4"


class ChatError(Exception):
    """The model cannot take this conversation, or any."""


@dataclass(frozen=True)
class PromptOptions:
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    add_generation_prompt: bool = True
    continues: bool = False  # the model goes on with the last message


USUAL_OPTIONS = PromptOptions()


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML and sorts keys


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        variables = {**special_tokens, "raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(source, variables)
        except TemplateError as error:
            raise ChatError(f"it is not a valid Jinja template: {error}") from None

    def render(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[Mapping[str, Any]] | None = None,
        image_placeholder: str = "",
        options: PromptOptions = USUAL_OPTIONS,
    ) -> str:
        """A message's content is text or a list of parts, and is given to the template in a form that it takes.

        `image_placeholder` is written for an image part if the template does not know of those.
        """
        if options.continues:
            messages = [*messages[:-1], _with_cut(messages[-1])]
        adapted = [self._adapt(message, image_placeholder) for message in messages]
        prompt = self.render_as_given(adapted, tools or self._no_tools, options)
        if not options.continues:
            return prompt
        if _CUT_HERE not in prompt:
            raise ChatError("the last cannot be continued, since the chat template leaves it out")
        return prompt.rpartition(_CUT_HERE)[0]

    def _adapt(self, message: ChatMessage, image_placeholder: str) -> ChatMessage:
        if message.get("content") is None or _has_thinking_part(message["content"]):
            return message
        content = message["content"]
        if isinstance(content, str):
            if not self._takes_text and self._takes_parts:
                content = [{"type": "text", "text": content}]
        elif not self._takes_parts:
            text_for_an_image = f"{image_placeholder}\n"
            content = "".join(part.get("text", text_for_an_image) for part in content)
        return {**message, "content": content}

    @cached_property
    def _no_tools(self) -> list[Mapping[str, Any]] | None:
        """A template that is meant only for chats with tools fails on None."""
        with suppress(ChatError):
            self.render_as_given([{"role": "user", "content": _SAMPLE}], tools=None)
            return None
        with suppress(ChatError):
            self.render_as_given([{"role": "user", "content": _SAMPLE}], tools=[])
            return []
        return None

    @cached_property
    def _takes_text(self) -> bool:
        return _SAMPLE in self._try_content(_SAMPLE)

    @cached_property
    def _takes_parts(self) -> bool:
        text_part = {"type": "text", "text": _SAMPLE}
        with_image = self._try_content([{"type": "image"}, text_part])
        without_image = self._try_content([text_part])
        prints_the_list = repr(_SAMPLE) in with_image
        return _SAMPLE in with_image and not prints_the_list and with_image != without_image

    def _try_content(self, content: Any) -> str:
        """The prompt for one message with this content, or "" if the template fails on it."""
        try:
            return self.render_as_given([{"role": "user", "content": content}], self._no_tools)
        except ChatError:
            return ""

    def render_as_given(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[Mapping[str, Any]] | None,
        options: PromptOptions = USUAL_OPTIONS,
    ) -> str:
        variables = {
            "documents": None,
            **options.variables,
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": options.add_generation_prompt and not options.continues,
        }
        try:
            return self._template.render(variables)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ChatError(str(error)) from None


def _has_thinking_part(content: Any) -> bool:
    return isinstance(content, list) and any(part["type"] == "thinking" for part in content)


def _with_cut(message: ChatMessage) -> ChatMessage:
    content = message.get("content") or ""
    if isinstance(content, str):
        return {**message, "content": content + _CUT_HERE}
    return {**message, "content": [*content, {"type": "text", "text": _CUT_HERE}]}
