"""Reads the JSON log of another launcher."""

import json
import logging
from typing import Any, NamedTuple


class Line(NamedTuple):
    level: int
    event: str
    fields: dict[str, Any]


def parse_line(text: str | bytes) -> Line | None:
    """Gives None for anything else that the launcher printed, such as a traceback of its own."""
    try:
        fields = json.loads(text)
        level = getattr(logging, fields.pop("level").upper())
        event = fields.pop("event")
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return Line(level, event, fields)
