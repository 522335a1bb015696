"""Protobuf messages as the JSON that the status route, the log and the commands show."""

from typing import Any

from google.protobuf.message import Message


def as_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON, every field is present, an unset one as null, and numbers stay numbers."""
    record: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            record[field.name] = [_plain(item) for item in value]
        elif field.has_presence and not message.HasField(field.name):
            record[field.name] = None
        else:
            record[field.name] = _plain(value)
    return record


def _plain(value: Any) -> Any:
    return as_dict(value) if isinstance(value, Message) else value
