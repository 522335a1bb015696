"""Builds a WordPiece tokenizer from vocab.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

WORDPIECE_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")

_SPECIAL_TOKENS = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")


def from_wordpiece(path: Path, config: Mapping[str, Any], special_tokens: Mapping[str, str]) -> Tokenizer:
    named: dict[str, Any] = {key: special_tokens[key] for key in _SPECIAL_TOKENS if key in special_tokens}
    built = BertWordPieceTokenizer(
        str(path),
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        **named,
    )
    return Tokenizer.from_str(built.to_str())
