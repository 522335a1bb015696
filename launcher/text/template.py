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

_PROBE = "a probe"


class ChatError(Exception):
    pass


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML and sorts keys


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        self.source = source
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **helpers})
        except TemplateError as error:
            raise ChatError(f"it is not a valid Jinja template: {error}") from None

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None = None, image: str = ""
    ) -> str:
        """A content is text or a list of parts, and is given to the template in a form that it takes.

        `image` is written for an image part where the template does not know of them.
        """
        fitted = [{**m, "content": self._fitted(m["content"], image)} if "content" in m else m for m in messages]
        return self._render(fitted, tools)

    def _fitted(self, content: Any, image: str) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}] if not self._takes_text and self._takes_parts else content
        return content if self._takes_parts else "".join(part.get("text", f"{image}\n") for part in content)

    @cached_property
    def _takes_text(self) -> bool:
        return _PROBE in self._attempt(_PROBE)

    @cached_property
    def _takes_parts(self) -> bool:
        parts = [{"type": "text", "text": _PROBE}]
        shown = self._attempt([{"type": "image"}, *parts])
        return _PROBE in shown and repr(_PROBE) not in shown and shown != self._attempt(parts)

    def _attempt(self, content: Any) -> str:
        try:
            return self._render([{"role": "user", "content": content}], None)
        except ChatError:
            return ""

    def _render(self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] | None) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=tools, documents=None)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ChatError(str(error)) from None
