"""Renders a model's chat template in a sandbox, with the helpers that transformers gives templates."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

ChatMessage = Mapping[str, Any]

_SAMPLE = "a sample"  # a content with which to find out what a template takes


class ChatError(Exception):
    """The model cannot take this conversation, or any."""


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
    ) -> str:
        """A message's content is text or a list of parts, and is given to the template in a form that it takes.

        `image_placeholder` is written for an image part if the template does not know of those.
        """
        adapted = [self._adapt(message, image_placeholder) for message in messages]
        return self._render(adapted, tools)

    def _adapt(self, message: ChatMessage, image_placeholder: str) -> ChatMessage:
        if "content" not in message:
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
            return self._render([{"role": "user", "content": content}], tools=None)
        except ChatError:
            return ""

    def _render(self, messages: Sequence[ChatMessage], tools: Sequence[Mapping[str, Any]] | None) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=tools, documents=None)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ChatError(str(error)) from None
