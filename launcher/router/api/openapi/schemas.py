"""Types as JSON schemas, in the form that serves a generator of clients best."""

from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import CoreModeRef, CoreRef, DefsRef, GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from launcher.router.api.protocol import Json
from launcher.router.requests.validation import Body

_REFERENCE = "#/components/schemas/{model}"
# Several protocols have a body called `Message` or `Tool`, so each gets its protocol's name. By the folder under `api`.
_PREFIXES = {"openai": "OpenAI", "anthropic": "Anthropic", "responses": "Responses", "tgi": "Tgi", "vllm": "Vllm"}


def json_schemas(types: Iterable[Any]) -> tuple[dict[Any, Json], dict[str, Json]]:
    """Gives the schema of each type, and by name the components that those refer to."""
    inputs: Any = [(each, "validation", TypeAdapter(each)) for each in dict.fromkeys(types)]
    schemas, shared = TypeAdapter.json_schemas(inputs, ref_template=_REFERENCE, schema_generator=_Generator)
    return {each: schema for (each, _), schema in schemas.items()}, shared["$defs"]


class _Generator(GenerateJsonSchema):
    def get_defs_ref(self, core_mode_ref: CoreModeRef) -> DefsRef:
        reference, mode = core_mode_ref
        path, _, identity = reference.partition(":")
        *packages, _, name = path.split(".")
        prefix = _PREFIXES.get(packages[-1], "")
        return super().get_defs_ref((CoreRef(f"{prefix}{name.removeprefix('_')}:{identity}"), mode))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = _without(super().model_schema(schema), "title", "description")  # its docstring is about the code
        return self._as_a_body(described) if issubclass(schema["cls"], Body) else described

    def _as_a_body(self, described: JsonSchemaValue) -> JsonSchemaValue:
        """A `Body` drops nulls and most unknown fields before its own fields are validated."""
        fields = described["properties"]
        for name, field in fields.items():
            if field and name not in described.get("required", ()):
                fields[name] = self.get_union_of_schemas([field, {"type": "null"}])
        return described if described.get("additionalProperties") else _without(described, "additionalProperties")

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _without(super().typed_dict_schema(schema), "title")

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Generated clients send a schema's defaults with every request, and those would override model.sampling."""
        return self.generate_inner(schema["schema"])

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        """OpenAPI allows a discriminator only if every member requires it."""
        described = super().tagged_union_schema(schema)
        members = [self.resolve_ref_schema(member) for member in described["oneOf"]]
        if all(schema["discriminator"] in member["required"] for member in members):
            return described
        return _without(described, "discriminator")


def _without(schema: JsonSchemaValue, *keywords: str) -> JsonSchemaValue:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}
