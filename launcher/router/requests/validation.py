"""Parses and validates the JSON that clients send, with bounds on what that can cost."""

import codecs
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import pydantic_core
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetJsonSchemaHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError

from launcher.router.requests.errors import ErrorKind, RequestError, invalid
from launcher.router.requests.unknown_fields import UnknownFields

MAX_JSON_VALUES = 1_000_000
_MAX_KEYS = 100  # of one object in a body
_MAX_QUOTED_KEY = 64  # characters of a client's key that an error repeats


def parse_json(data: bytes, field: str) -> Any:
    """The parser takes its time and memory per value. It refuses a nesting deeper than 200 itself."""
    if len(data) > MAX_JSON_VALUES:
        separators = data.count(b",") + data.count(b"[") + data.count(b"{")
        if separators > MAX_JSON_VALUES:
            raise invalid(field, f"has more than {MAX_JSON_VALUES} commas and brackets")
    try:
        return pydantic_core.from_json(data)
    except ValueError as error:
        raise invalid(field, f"is not valid JSON: {error}") from None


def _whole_float_as_int(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


AcceptWholeFloat = BeforeValidator(_whole_float_as_int)
"""Lets an integer field take 3.0, since many languages cannot tell it from 3."""


def _check_entries(value: Any, limit: int) -> Any:
    if isinstance(value, list | dict) and len(value) > limit:
        raise ValueError(f"should have at most {limit} entries, not {len(value)}")
    return value


@dataclass(frozen=True)
class _AtMost(BeforeValidator):
    limit: int = 0

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        described = handler(schema)
        return {**described, "maxProperties" if described["type"] == "object" else "maxItems": self.limit}


def at_most(limit: int) -> BeforeValidator:
    """Counts the entries before they are validated, since validating a million takes seconds."""
    return _AtMost(lambda value: _check_entries(value, limit), limit=limit)


@dataclass(frozen=True)
class _OtherForm(BeforeValidator):
    form: Any = None

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        other = TypeAdapter(self.form).json_schema()
        usual = handler(schema)
        if "enum" in usual and "enum" in other:
            return {**usual, "enum": usual["enum"] + other["enum"]}
        return {"anyOf": [*other.get("anyOf", [other]), usual]}


def also_takes(form: Any, convert: Callable[[Any], Any]) -> BeforeValidator:
    """Lets a field take a value of the type `form` too, which is converted first. /openapi.json shows both forms."""
    return _OtherForm(convert, form=form)


@dataclass(frozen=True)
class DescribedAs:
    """The type that /openapi.json shows for a field that code of our own checks."""

    form: Any

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        return TypeAdapter(self.form).json_schema()


class Body(BaseModel):
    """Strict, because a value that is coerced changes the result in silence. A null means unset."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_harmless_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        _check_entries(data, _MAX_KEYS)
        fields = {key: value for key, value in data.items() if value is not None}
        if cls.model_config["extra"] != "forbid":
            return fields
        known, unknown_fields = _fields_of(cls)
        for name in [name for name in fields if name not in known]:
            shown = name[:_MAX_QUOTED_KEY]
            if objection := unknown_fields.objection(name, fields.pop(name)):
                raise PydanticCustomError("unknown_field", "{objection}", {"name": shown, "objection": objection})
            if info.context is not None:
                info.context.append(shown)
        return fields

    @classmethod
    def parse(cls, data: Any, ignored: list[str] | None = None) -> Self:
        """Raises a RequestError for the first thing that is wrong. The names of unknown fields join `ignored`."""
        if not isinstance(data, dict):
            raise RequestError(ErrorKind.INVALID, "the body should be a JSON object")
        try:
            return cls.model_validate(data, context=ignored)
        except ValidationError as errors:
            first = errors.errors(include_url=False)[0]
        raise _explain(first)


class LooseBody(Body):
    """For a part of a conversation, to which clients and their earlier servers add whatever they like."""

    model_config = ConfigDict(extra="ignore")


def parse_body(body: bytes) -> Any:
    return parse_json(body.removeprefix(codecs.BOM_UTF8), "body")


@cache
def _fields_of(body: type[Body]) -> tuple[set[str], UnknownFields]:
    names = [field.alias or name for name, field in body.model_fields.items()]
    return set(names), UnknownFields(names)


def _explain(error: pydantic_core.ErrorDetails) -> RequestError:
    path = [str(part)[:_MAX_QUOTED_KEY] for part in error["loc"]]
    if error["type"] == "unknown_field":
        return invalid(".".join([*path, error["ctx"]["name"]]), error["ctx"]["objection"])
    field = ".".join(path) or "body"
    if error["type"] == "missing":
        return invalid(field, "is required")
    if error["type"] == "union_tag_invalid":
        given = reprlib.repr(error["ctx"]["tag"])
        return invalid(f"{field}.type", f"{given} is not supported; these are: {error['ctx']['expected_tags']}")
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return invalid(field, f"{reason}, got {reprlib.repr(error['input'])}")
