"""The regular expressions, in llguidance's Lark syntax, for a string that is written without quotes or escapes."""

import json
import re

from launcher.text.grammar import ANY_TEXT, regex_rule
from launcher.text.schemas.keywords import Schema

_DATE = (
    "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"  # 29 February too
)
_HOURS_AND_MINUTES = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_HOURS_AND_MINUTES})"
_LABEL = "[a-zA-Z0-9]+(?:-+[a-zA-Z0-9]+)*"
_URI_CHARACTER = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[a-zA-Z0-9_%+'-]+(?:\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_CHARACTER}*(?:#{_URI_CHARACTER}*)?",
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]", re.DOTALL)
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_MAX_GROUP_DEPTH = 16


def bare_string(keywords: Schema) -> str | None:
    """What a string with these keywords must match, or None if only a JSON string can be held to them."""
    if "enum" in keywords:
        return "(" + " | ".join(json.dumps(each, ensure_ascii=False) for each in keywords["enum"]) + ")"
    terms: list[str | None] = []
    if "minLength" in keywords or "maxLength" in keywords:
        least = int(keywords.get("minLength", 0))
        most = int(keywords["maxLength"]) if "maxLength" in keywords else ""
        terms.append(f"/(?s:.){{{least},{most}}}/")
    if "format" in keywords:
        known = _FORMATS.get(keywords["format"])
        terms.append(regex_rule(known) if known else None)
    if "pattern" in keywords:
        terms.append(_found_anywhere(keywords["pattern"]))
    if None in terms:
        return None
    return "(" + " & ".join(map(str, terms)) + ")" if terms else ANY_TEXT


def _found_anywhere(pattern: str) -> str | None:
    """A schema's pattern need not match the whole string, unless it has anchors. A grammar knows no anchors."""
    outline = _ESCAPE_OR_CLASS.sub("x", pattern)
    has_start = outline.startswith("^")
    has_end = outline.endswith("$")
    outline = outline.removeprefix("^").removesuffix("$")
    if "^" in outline or "$" in outline or re.search(r"\\[AzZbB]", pattern):
        return None
    for _ in range(_MAX_GROUP_DEPTH):
        outline = _INNERMOST_GROUP.sub("x", outline)
    if "|" in outline and (has_start or has_end):
        return None
    inner = pattern.removeprefix("^")
    if has_end:  # otherwise any last $ is escaped
        inner = inner.removesuffix("$")
    inner = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), inner)
    before = "" if has_start else "(?s:.*)"
    after = "" if has_end else "(?s:.*)"
    return regex_rule(f"{before}(?:{inner}){after}")
