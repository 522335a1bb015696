"""The type of what `launcher.records.as_dict` makes of a protobuf message."""

from functools import cache
from types import GenericAlias
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from pydantic import create_model

from launcher.router.api.openapi.operation import Count

_SCALARS: dict[int, Any] = {
    FieldDescriptor.CPPTYPE_BOOL: bool,
    FieldDescriptor.CPPTYPE_STRING: str,
    FieldDescriptor.CPPTYPE_INT32: int,
    FieldDescriptor.CPPTYPE_INT64: int,
    FieldDescriptor.CPPTYPE_UINT32: Count,
    FieldDescriptor.CPPTYPE_UINT64: Count,
    FieldDescriptor.CPPTYPE_FLOAT: float,
    FieldDescriptor.CPPTYPE_DOUBLE: float,
}


def record_of(message: type[Message]) -> Any:
    return _record(message.DESCRIPTOR)


@cache
def _record(descriptor: Any) -> Any:
    return create_model(descriptor.name, **{field.name: _type_of(field) for field in descriptor.fields})


def _type_of(field: Any) -> Any:
    value = _record(field.message_type) if field.message_type else _SCALARS[field.cpp_type]
    if field.is_repeated:
        return GenericAlias(list, value)
    return value | None if field.has_presence else value
