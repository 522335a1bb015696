"""Finds the name of a request's model in a form or a query. It looks at nothing else, so an upload costs one scan."""

import codecs
import re
from functools import partial
from urllib.parse import unquote_plus

from python_multipart.multipart import parse_options_header

from launcher.router.intake.names import FindName, name_in_json

_LONGEST_NAME = 1024
_LONGEST_CONTENT_TYPE = 1024
_LONGEST_HEAD = 1024  # of the part that has the name
_QUERY_FIELD = re.compile(rb"(?:^|&)model=([^&]{1,%d})" % _LONGEST_NAME)
_DISPOSITION = re.compile(rb'\n(?i:content-disposition:[ \t]*form-data;[ \t]*name)=("?)model\1[ \t]*(?:;|\r|$)')


def name_finder(content_type: str) -> FindName:
    media_type, options = parse_options_header(content_type[:_LONGEST_CONTENT_TYPE])
    if media_type.lower() == b"multipart/form-data" and options.get(b"boundary"):
        return partial(_name_in_parts, options[b"boundary"])
    if media_type.lower() == b"application/x-www-form-urlencoded":
        return _name_in_form
    return name_in_json


def name_in_query(query: bytes) -> str | None:
    field = _QUERY_FIELD.search(query)
    return unquote_plus(field[1].decode(errors="replace")) if field else None


def _name_in_form(body: bytes) -> str | None:
    """curl gives a form's type to JSON too, unless it is told otherwise."""
    is_json = body.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return name_in_json(body) if is_json else name_in_query(body)


def _name_in_parts(boundary: bytes, body: bytes) -> str | None:
    delimiter = b"\r\n--" + boundary
    start = body.find(b"--" + boundary)
    while start >= 0 and (end := body.find(delimiter, start + 1)) >= 0:
        head, _, value = body[start : min(end, start + _LONGEST_HEAD + _LONGEST_NAME)].partition(b"\r\n\r\n")
        if _DISPOSITION.search(head):
            return value[:_LONGEST_NAME].decode(errors="replace") or None
        start = end
    return None
