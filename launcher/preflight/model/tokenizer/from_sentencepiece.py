"""Builds a tokenizer from SentencePiece's tokenizer.model.

Only the library's schema is used, because some releases of its loader reject InternLM2's file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from launcher.preflight.model.tokenizer.bpe import merges_by_rank

# The classes that are known to add nothing to what the file says. Others shift the ids, or edit the text first.
SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "GemmaTokenizer", "InternLM2Tokenizer")

SPACE_MARK = "\u2581"


def from_sentencepiece(path: Path, added_ids: Mapping[str, int], tokenizer_config: Mapping[str, Any]) -> Tokenizer:
    # Other tokenizers do not pay for this import.
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(path.read_bytes())
    for text, token_id in added_ids.items():
        if 0 <= token_id < len(proto.pieces):  # A reserved piece has been given another name.
            proto.pieces[token_id].piece = text

    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        tokenizer = Tokenizer(_unigram_model(proto))
    elif proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        tokenizer = Tokenizer(_bpe_model(proto, added_ids))
    else:
        raise ValueError("only BPE and unigram SentencePiece models are supported")

    adds_space = proto.normalizer_spec.add_dummy_prefix and tokenizer_config.get("add_prefix_space") is not False
    scheme = _prepend_scheme(adds_space, is_legacy=bool(tokenizer_config.get("legacy")))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = sentencepiece_decoder(adds_space=adds_space)
    tokenizer.add_tokens(_whole_tokens(proto))
    return tokenizer


def sentencepiece_decoder(*, adds_space: bool) -> decoders.Sequence:
    return decoders.Sequence(
        [
            decoders.Replace(SPACE_MARK, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1 if adds_space else 0, right=0),
        ]
    )


def _unknown_id(proto: Any) -> int:
    return next(index for index, piece in enumerate(proto.pieces) if piece.type == piece.UNKNOWN)


def _unigram_model(proto: Any) -> models.Unigram:
    scores = [(piece.piece, piece.score) for piece in proto.pieces]
    return models.Unigram(scores, _unknown_id(proto), proto.trainer_spec.byte_fallback)


def _bpe_model(proto: Any, added_ids: Mapping[str, int]) -> models.BPE:
    """SentencePiece keeps no merges: it joins whichever two neighbours make the piece with the best score."""
    ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    vocabulary = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    return models.BPE(
        {**vocabulary, **added_ids},
        merges_by_rank(ranks),
        unk_token=proto.pieces[_unknown_id(proto)].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
    )


def _normalizer(spec: Any) -> normalizers.Sequence:
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex("^ +| +$"), ""))
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    return normalizers.Sequence(steps)


def _prepend_scheme(adds_space: bool, *, is_legacy: bool) -> str:
    """Where a space is added: nowhere, at the start of the text, or also after each special token."""
    if not adds_space:
        return "never"
    return "always" if is_legacy else "first"


def _whole_tokens(proto: Any) -> list[AddedToken]:
    """The pieces that are matched in the text as they are, and never split."""
    return [
        AddedToken(piece.piece, special=piece.type != piece.USER_DEFINED, normalized=False)
        for piece in proto.pieces
        if piece.type in (piece.UNKNOWN, piece.CONTROL, piece.USER_DEFINED)
    ]
