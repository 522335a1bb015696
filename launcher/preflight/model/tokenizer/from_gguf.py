"""Builds the tokenizer of a GGUF file, so that it gives the tokens that llama.cpp gives."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from launcher.preflight.model.tokenizer.bpe import byte_level_words
from launcher.preflight.model.tokenizer.from_sentencepiece import SPACE_MARK, sentencepiece_decoder
from launcher.preflight.model.tokenizer.gguf_words import WORD_RULES
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import Metadata

# A file names at most three tokens that end an answer, and often only the end of a document. So these count too.
_END_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "[EOT]",
    "[EOS]",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# By the name that a chat template knows each by. The format itself misspells the last.
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_MATCHED_WHOLE = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_ADVICE = "serve the model's safetensors checkpoint, which has its own tokenizer.json"


@dataclass(frozen=True)
class GgufTokenizer:
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by keys such as eos_token
    end_tokens: list[str]
    warnings: list[str]


def from_gguf(metadata: Metadata) -> GgufTokenizer:
    vocabulary = _Vocabulary(metadata.under("tokenizer.ggml"))
    try:
        tokenizer, adds_bos, warnings = _build(vocabulary)
    except CheckpointError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise CheckpointError(f"the tokenizer in {metadata.path} is damaged: {error}") from None
    tokenizer.add_tokens(_whole_tokens(vocabulary, metadata.text("general.name", "")))
    _add_bos_and_eos(tokenizer, vocabulary, bos_by_default=adds_bos)

    named = {f"{name}_token": vocabulary.named(key) for name, key in _SPECIAL_KEYS.items()}
    special_tokens = {name: text for name, text in named.items() if text}
    return GgufTokenizer(tokenizer, special_tokens, vocabulary.end_tokens, warnings)


class _Vocabulary:
    def __init__(self, keys: Metadata) -> None:
        self.keys = keys
        self.model = keys.text("model")
        self.texts: list[str] = keys.array("tokens", str)
        self.kinds = self.per_token("token_type", int(TokenType.NORMAL))
        # The converter pads the list to the rows of the embedding. Those rows must not read as "[PAD151665]".
        size = len(self.texts)
        while size and self.kinds[size - 1] == TokenType.UNUSED:
            size -= 1
        self.ids: dict[str, int] = {}
        for token_id, text in enumerate(self.texts[:size]):
            if not text or text in self.ids:
                self.texts[token_id] = f"[EMPTY_{token_id}]"
            self.ids[self.texts[token_id]] = token_id
        declared = [self.named(key) for key in ("eos", "eot", "eom")]
        self.end_tokens = [text for text in dict.fromkeys([*declared, *_END_TOKENS]) if text in self.ids]
        if {"<|return|>", "<|call|>", "<|end|>"} <= self.ids.keys():
            self.end_tokens.remove("<|end|>")  # for gpt-oss it ends the reasoning, and the answer follows

    def per_token(self, key: str, default: Any) -> list[Any]:
        values = self.keys.array(key, type(default), [default] * len(self.texts))
        if len(values) < len(self.texts):
            raise CheckpointError(
                f"{self.keys.path} has {len(self.texts):,} tokens, but {len(values):,} in tokenizer.ggml.{key}"
            )
        return values

    def named(self, key: str) -> str:
        """The token that the file names for a purpose such as "bos", or ""."""
        default = _SENTENCEPIECE_IDS.get(key) if self.model == "llama" else None
        token_id = self.keys.get(f"{key}_token_id", default)
        return self.texts[token_id] if type(token_id) is int and 0 <= token_id < len(self.ids) else ""

    def listed_merges(self) -> list[tuple[str, str]]:
        merges = []
        for line in self.keys.array("merges", str):
            cut = line.find(" ", 1)
            left = line[:cut]
            right = line[cut + 1 :]
            if cut > 0 and left in self.ids and right in self.ids and left + right in self.ids:
                merges.append((left, right))
        return list(dict.fromkeys(merges))


def _build(vocabulary: _Vocabulary) -> tuple[Tokenizer, bool, list[str]]:
    """The tokenizer, whether its kind adds a BOS, and any warnings."""
    if vocabulary.model == "gpt2":
        return _byte_level(vocabulary)
    if vocabulary.model == "llama":
        adds_space = vocabulary.keys.flag("add_space_prefix", True)
        return _sentencepiece(vocabulary, _merges_by_score(vocabulary), adds_space=adds_space), True, []
    if vocabulary.model == "gemma4":
        return _sentencepiece(vocabulary, vocabulary.listed_merges(), adds_space=False), True, []
    raise CheckpointError(
        f"{vocabulary.keys.path} has a tokenizer of the kind {vocabulary.model!r}, and only byte-level BPE and "
        f"SentencePiece's BPE are supported; {_ADVICE}"
    )


def _byte_level(vocabulary: _Vocabulary) -> tuple[Tokenizer, bool, list[str]]:
    path = vocabulary.keys.path
    name = vocabulary.keys.text("pre", "") or "default"
    if name not in WORD_RULES:
        raise CheckpointError(
            f"{path} splits text into words by the rules named {name!r} (tokenizer.ggml.pre), which are not known "
            f"here; {_ADVICE}"
        )
    warnings = []
    if name == "default":
        warnings.append(
            f"{path} does not say how text is split into words (tokenizer.ggml.pre), so llama.cpp's default rules "
            "are used. The model may get other tokens than it was trained on; use a newer conversion"
        )
    rules = WORD_RULES[name]
    model = models.BPE(vocabulary.ids, vocabulary.listed_merges(), ignore_merges=rules.takes_whole_words)
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = byte_level_words(rules.patterns)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, rules.adds_bos, warnings


def _sentencepiece(vocabulary: _Vocabulary, merges: list[tuple[str, str]], *, adds_space: bool) -> Tokenizer:
    unknown = vocabulary.named("unknown") or None
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    # These see each stretch between special tokens, so that each gets its space, even if it starts with one.
    steps: list[Any] = [normalizers.Prepend(SPACE_MARK)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE_MARK)])
    tokenizer.decoder = sentencepiece_decoder(adds_space=adds_space)
    return tokenizer


def _merges_by_score(vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """Of pairs with equal scores the leftmost is joined. In a run of spaces, that has the longest left half."""
    scores = vocabulary.per_token("scores", 0.0)
    ids = vocabulary.ids
    ranked = [
        (-scores[token_id], -cut, text[:cut], text[cut:])
        for text, token_id in ids.items()
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _whole_tokens(vocabulary: _Vocabulary, model_name: str) -> list[AddedToken]:
    """The tokens that are matched in the text as they are. Those that are special are left out of an answer."""
    # Phi-3's markers swallow the white space after them. A file has no key for that, so llama.cpp goes by the name.
    is_phi3 = "phi-3" in model_name.lower() or "phi3" in model_name.lower()
    tokens = []
    for text, token_id in vocabulary.ids.items():
        kind = vocabulary.kinds[token_id]
        is_end = text in vocabulary.end_tokens  # which older converters took for ordinary
        if kind in _MATCHED_WHOLE or is_end:
            strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            is_special = is_end or kind != TokenType.USER_DEFINED
            tokens.append(AddedToken(text, special=is_special, normalized=False, rstrip=strips))
    return tokens


def _add_bos_and_eos(tokenizer: Tokenizer, vocabulary: _Vocabulary, *, bos_by_default: bool) -> None:
    # Gemma 4 needs its BOS, though its first files say otherwise.
    adds_bos = vocabulary.model == "gemma4" or vocabulary.keys.flag("add_bos_token", bos_by_default)
    before = ["bos"] if adds_bos else []
    after = ["eos"] if vocabulary.keys.flag("add_eos_token", False) else []
    special_tokens = []
    for key in before + after:
        text = vocabulary.named(key)
        if not text:
            raise CheckpointError(
                f"{vocabulary.keys.path} adds a token to each text, but has no valid tokenizer.ggml.{key}_token_id"
            )
        special_tokens.append({"id": key, "ids": [vocabulary.ids[text]], "tokens": [text]})
    if special_tokens:
        # The template names them by key, since its syntax would misread a token with a colon or a space.
        template = [*before, "$A", *after]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special_tokens)
