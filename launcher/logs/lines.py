"""Reads the JSON log of another launcher."""

import json
import logging
from typing import Any, NamedTuple


class Line(NamedTuple):
    level: int
    event: str
    fields: dict[str, Any]


def parse_line(text: str | bytes) -> Line | None:
    """None for anything else that it printed, such as a traceback of its own."""
    try:
        fields = json.loads(text)
        return Line(getattr(logging, fields.pop("level").upper()), fields.pop("event"), fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
