"""Builds a byte-level BPE tokenizer from vocab.json and merges.txt."""

from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from launcher.preflight.model.tokenizer.bpe import byte_level_words

# The two files do not say how text is split into words. For these classes of transformers, this module knows.
MERGES_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def from_merges(folder: Path, added_ids: Mapping[str, int], class_name: str, *, add_prefix_space: bool) -> Tokenizer:
    """Splits words as Qwen2 does for that class, and as GPT-2 does for any other."""
    vocabulary, merges = models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    tokenizer = Tokenizer(models.BPE({**vocabulary, **added_ids}, merges))
    tokenizer.decoder = decoders.ByteLevel()
    if class_name.startswith("Qwen2"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = byte_level_words([_QWEN2_WORDS])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    return tokenizer
