"""Finds the chat template, and makes sure that it works."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.preflight.model.chat_formats import ChatFormat
from launcher.text.template import ChatError, ChatTemplate
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError

_PROBE = "Is this question still here?"
_ADVICE = "set model.chat_template to a Jinja file, or use completions"


def find_template(
    folder: Path,
    chosen: str | None,
    tokenizer_config: Mapping[str, Any],
    special_tokens: Mapping[str, str],
    built_in: ChatFormat,
) -> tuple[str, str]:
    """The template, or the reason why there is none. Only a template that the operator chose must work."""
    if chosen:
        try:
            return _proven(_read_chosen(Path(chosen)), special_tokens), ""
        except ChatError as error:
            raise CheckpointError(f"model.chat_template {chosen} cannot be used: {error}") from None
    try:
        if built_in.overrides:
            source = ""
        elif (folder / "chat_template.jinja").exists():
            source = _read(folder / "chat_template.jinja")
        else:
            source = _default(read_json(folder / "chat_template.json", required=False)) or _default(tokenizer_config)
        if not (source := source or built_in.template):
            return "", f"this model has no chat template; {_ADVICE}"
        return _proven(source, special_tokens), ""
    except ChatError as error:
        return "", f"this model's chat template cannot be used: {error}; {_ADVICE}"


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ChatError(f"it cannot be read ({getattr(error, 'strerror', 'not UTF-8')})") from None


def _read_chosen(path: Path) -> str:
    text = _read(path)
    try:
        content = json.loads(text)
    except ValueError:
        return text
    if not isinstance(content, dict) or not (source := _default(content)):
        raise ChatError("it is JSON without a chat_template key, perhaps another tool's format; give a Jinja template")
    return source


def _default(config: Mapping[str, Any]) -> str:
    found = config.get("chat_template")
    if isinstance(found, list):
        found = next(
            (each.get("template") for each in found if isinstance(each, dict) and each.get("name") == "default"), ""
        )
    return found if isinstance(found, str) else ""


def _proven(source: str, special_tokens: Mapping[str, str]) -> str:
    if _PROBE not in ChatTemplate(source, special_tokens).render([{"role": "user", "content": _PROBE}]):
        raise ChatError("it drops the user's message")
    return source
