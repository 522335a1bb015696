"""What the files beside a tokenizer say about it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from shard.checkpoint.config_json import read_json

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_special_tokens(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The text of each special token, by a key such as eos_token. tokenizer_config.json has the last word."""
    special_tokens = {}
    for source in (read_json(folder / "special_tokens_map.json", required=False), tokenizer_config):
        for key, value in source.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                special_tokens[key] = text
    return special_tokens


def read_added_tokens(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[int, AddedToken]:
    """The tokens that are matched whole before the text is split, by id."""
    entries = {}
    for text, token_id in read_json(folder / "added_tokens.json", required=False).items():
        entries[token_id] = {"content": text}
    for token_id, entry in (tokenizer_config.get("added_tokens_decoder") or {}).items():
        entries[int(token_id)] = entry
    added_tokens = {}
    for token_id, entry in entries.items():
        flags = {name: bool(entry.get(name)) for name in _ADDED_TOKEN_FLAGS}
        added_tokens[token_id] = AddedToken(entry["content"], **flags)
    return added_tokens
