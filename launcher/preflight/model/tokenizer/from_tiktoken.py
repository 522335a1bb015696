"""Builds a byte-level BPE tokenizer from tiktoken.model, which is all that Kimi's checkpoints have."""

import base64
from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

from launcher.preflight.model.tokenizer.bpe import byte_level_words, merges_by_rank
from launcher.text.codec import BYTE_OF_CHARACTER

# The file does not say how text is split into words. This is the name of Kimi's class, whose rules these are.
TIKTOKEN_CLASSES = ("TikTokenTokenizer",)

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'[stmd]|'re|'ve|'ll)?"
_KIMI_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_CAPITAL}*{_SMALL}+{_CONTRACTION}",
    f"{_LEAD}{_CAPITAL}+{_SMALL}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def from_tiktoken(path: Path, added_ids: Mapping[str, int]) -> Tokenizer:
    """Each line has a token's bytes in base64, and its rank, which is also its id."""
    spellings = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    ranks = {}
    for line in filter(None, path.read_bytes().splitlines()):
        token, rank = line.split()
        text = "".join(spellings[byte] for byte in base64.b64decode(token, validate=True))
        ranks[text] = int(rank)

    tokenizer = Tokenizer(models.BPE({**ranks, **added_ids}, merges_by_rank(ranks), ignore_merges=True))
    tokenizer.pre_tokenizer = byte_level_words(["|".join(_KIMI_WORDS)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
