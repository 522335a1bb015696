"""The ways in which a body can ask for a format: OpenAI's, TGI's and vLLM's."""

from typing import Annotated, Any, Literal

from pydantic import Field

from launcher.router.requests.constraints import choice_format, regex_format, schema_format
from launcher.router.requests.errors import invalid
from launcher.router.requests.validation import Body, at_most
from launcher.text.grammar import Format

_MAX_CHOICES = 4096
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), at_most(_MAX_CHOICES)]


class _NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # with false, a schema is enforced as far as it can be
    definition: Annotated[dict[str, Any], Field(alias="schema")] = {}


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json", "json_schema", "regex"]
    json_schema: _NamedSchema | None = None
    regex: str | None = None
    value: Any = None  # where TGI's clients put a schema or a pattern
    bare_schema: Annotated[Any, Field(alias="schema")] = None  # and llama.cpp's

    def format(self, field: str = "response_format") -> Format | None:
        schema = self.json_schema.definition if self.json_schema else None
        value = self.value
        if self.type == "json_schema" and isinstance(value, dict) and "schema" in value:
            value = value["schema"]
        definitions = [each for each in (schema, self.regex, value, self.bare_schema) if each is not None]
        if self.type == "text" and not definitions:
            return None
        if self.type == "json_object" and not definitions:
            definitions = [{"type": "object"}]
        if self.type == "text" or len(definitions) != 1:
            raise invalid(field, f"of type {self.type} cannot have {len(definitions)} schemas or patterns")
        if self.type == "regex":
            return regex_format(field, definitions[0])
        return schema_format(field, definitions[0], strict=not self.json_schema or self.json_schema.strict)


class StructuredOutputs(Body):
    json_schema: Annotated[Any, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_additional_properties: Literal[False] = False
    # JSON here is always on one line.
    disable_any_whitespace: Any = None
    whitespace_pattern: Any = None

    def formats(self, prefix: str) -> list[Format]:
        """`prefix` is what stands before each of these names in the body."""
        found = []
        if self.json_schema is not None:
            found.append(schema_format(f"{prefix}json", self.json_schema))
        if self.json_object:
            found.append(schema_format(f"{prefix}json_object", {"type": "object"}))
        if self.regex is not None:
            found.append(regex_format(f"{prefix}regex", self.regex))
        if self.choice is not None:
            found.append(choice_format(f"{prefix}choice", self.choice))
        if self.grammar is not None:
            found.append(Format(f"{prefix}grammar", self.grammar, notation="grammar"))
        return found


class FormatFields(Body):
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: Any = None
    guided_whitespace_pattern: Any = None

    def format(self) -> Format | None:
        guided = StructuredOutputs.model_construct(
            json_schema=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
        formats = guided.formats("guided_")
        if self.structured_outputs:
            formats += self.structured_outputs.formats("structured_outputs.")
        if len(formats) > 1:
            raise invalid(formats[0].field, f"cannot be combined with {formats[1].field}")
        response_format = self.response_format.format()
        if not formats:
            return response_format
        asks_only_for_json = response_format and response_format.definition == {"type": "object"}
        if response_format and not (asks_only_for_json and isinstance(formats[0].definition, dict)):
            raise invalid(formats[0].field, "cannot be combined with response_format")
        return formats[0]
