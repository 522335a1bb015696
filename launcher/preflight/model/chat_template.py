"""Finds the chat template, and makes sure that it works."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.preflight.model.chat_formats import ChatFormat
from launcher.text.template import ChatError, ChatTemplate
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import TOOL_TEMPLATE

_TRIAL_MESSAGE = "Is this question still here?"
_ADVICE = "set model.chat_template to a Jinja file, or use completions"


def find_template(
    folder: Path | None,
    chosen: str | None,
    tokenizer_config: Mapping[str, Any],
    special_tokens: Mapping[str, str],
    built_in: ChatFormat,
) -> tuple[str, str]:
    """The template, or else the reason why there is none. Only a template that the operator chose must work.

    Without a folder, only `tokenizer_config` can hold the model's own.
    """
    if chosen:
        try:
            template = _read_chosen(Path(chosen))
            _try_out(template, special_tokens)
        except ChatError as error:
            raise CheckpointError(f"model.chat_template {chosen} cannot be used: {error}") from None
        return template, ""
    try:
        if built_in.overrides:
            template = built_in.template
        else:
            template = _read_checkpoints_own(folder, tokenizer_config) or built_in.template
        if not template:
            return "", f"this model has no chat template; {_ADVICE}"
        _try_out(template, special_tokens)
    except ChatError as error:
        return "", f"this model's chat template cannot be used: {error}; {_ADVICE}"
    return template, ""


def find_tool_template(folder: Path | None, chosen: str | None, tokenizer_config: Mapping[str, Any]) -> str:
    """The one named tool_use, which transformers takes for a chat with tools, or else ""."""
    try:
        if chosen:
            text = _read_text(Path(chosen))
            template = _template_in(json.loads(text), "tool_use")
        elif folder and (folder / TOOL_TEMPLATE).exists():
            template = _read_text(folder / TOOL_TEMPLATE)
        else:
            template = _template_in(tokenizer_config, "tool_use")
        ChatTemplate(template, {})
    except (ChatError, ValueError):
        return ""
    return template


def _read_checkpoints_own(folder: Path | None, tokenizer_config: Mapping[str, Any]) -> str:
    if folder is None:
        return _template_in(tokenizer_config)
    jinja_file = folder / "chat_template.jinja"
    if jinja_file.exists():
        return _read_text(jinja_file)
    template_json = read_json(folder / "chat_template.json", required=False)
    return _template_in(template_json) or _template_in(tokenizer_config)


def _read_chosen(path: Path) -> str:
    """The file holds either a Jinja template, or JSON with a template inside."""
    text = _read_text(path)
    try:
        content = json.loads(text)
    except ValueError:
        return text
    template = _template_in(content) if isinstance(content, dict) else ""
    if not template:
        raise ChatError("it is JSON without a chat_template key, perhaps another tool's format; give a Jinja template")
    return template


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ChatError(f"it cannot be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise ChatError("it cannot be read (not UTF-8)") from None


def _template_in(config: Mapping[str, Any], name: str = "default") -> str:
    """The key holds the default template, or a list of named ones."""
    template = config.get("chat_template")
    if isinstance(template, list):
        named = [entry for entry in template if isinstance(entry, dict) and entry.get("name") == name]
        template = named[0].get("template") if named else None
    elif name != "default":
        return ""
    return template if isinstance(template, str) else ""


def _try_out(template: str, special_tokens: Mapping[str, str]) -> None:
    prompt = ChatTemplate(template, special_tokens).render([{"role": "user", "content": _TRIAL_MESSAGE}])
    if _TRIAL_MESSAGE not in prompt:
        raise ChatError("it drops the user's message")
