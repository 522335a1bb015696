"""Builds a tokenizer from any of the three forms in which checkpoints keep one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from shard.checkpoint.bad_downloads import describe_bad_download
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.listing import names_in, tokenizer_files
from shard_proto.v1.tokenizer_model_pb2 import TokenizerModel

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_Piece = TokenizerModel.Piece
_UNIGRAM, _BPE = 1, 2


def load_tokenizer(folder: Path, settings: Mapping[str, Any], special: Mapping[str, str]) -> Tokenizer:
    """`settings` is tokenizer_config.json."""
    if not (paths := [folder / name for name in tokenizer_files(names_in(folder))]):
        raise CheckpointError(
            f"{folder} has no tokenizer: neither tokenizer.json, tokenizer.model nor vocab.json with merges.txt"
        )
    try:
        for path in paths:
            if impostor := describe_bad_download(path):
                raise CheckpointError(f"{path} {impostor}")
        added = _added_tokens(folder, settings)
        if paths[0].name == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(paths[0]))
        else:
            build = _from_sentencepiece if len(paths) == 1 else _from_merges
            tokenizer = build(paths, settings, {index: token.content for index, token in added.items()})
            _add_ends(tokenizer, settings, special, bos_by_default=len(paths) == 1)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise CheckpointError(f"{paths[0]} cannot be read: {error}") from None
    tokenizer.add_tokens([token for _, token in sorted(added.items())])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens(
        [text for text in special.values() if text not in known and tokenizer.token_to_id(text) is not None]
    )
    return tokenizer


def _added_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    listed = {
        index: {"content": text} for text, index in read_json(folder / "added_tokens.json", required=False).items()
    }
    listed |= {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
    options = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {
        index: AddedToken(token["content"], **{name: bool(token.get(name)) for name in options})
        for index, token in listed.items()
    }


def _from_merges(paths: list[Path], settings: Mapping[str, Any], added: Mapping[int, str]) -> Tokenizer:
    vocabulary, merges = models.BPE.read_file(*map(str, paths))
    tokenizer = Tokenizer(models.BPE(vocabulary | {text: index for index, text in added.items()}, merges))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    if str(settings.get("tokenizer_class")).startswith("Qwen2"):
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
    return tokenizer


def _from_sentencepiece(paths: list[Path], settings: Mapping[str, Any], added: Mapping[int, str]) -> Tokenizer:
    """Parsed here, because recent releases of the sentencepiece library reject InternLM2's file."""
    model = TokenizerModel.FromString(paths[0].read_bytes())
    for index, piece in enumerate(model.pieces):  # a reserved piece may have been given another name
        piece.text = added.get(index, piece.text)
    tokenizer = Tokenizer(_piece_model(model, added))
    rules = model.normalization
    steps: list[Any] = [normalizers.Precompiled(rules.character_map)] if rules.character_map else []
    if rules.collapse_spaces:
        steps += [normalizers.Replace(Regex("^ +| +$"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    leading = rules.add_leading_space and settings.get("add_prefix_space") is not False
    scheme = "never" if not leading else "always" if settings.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    undo = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", int(leading), 0),
    ]
    tokenizer.decoder = decoders.Sequence(undo)
    whole = [piece for piece in model.pieces if piece.kind in (_Piece.UNKNOWN, _Piece.CONTROL, _Piece.USER_DEFINED)]
    tokenizer.add_tokens(
        [AddedToken(piece.text, special=piece.kind != _Piece.USER_DEFINED, normalized=False) for piece in whole]
    )
    return tokenizer


def _piece_model(model: TokenizerModel, added: Mapping[int, str]) -> Any:
    pieces, fallback = model.pieces, model.training.byte_fallback
    unknown = next(index for index, piece in enumerate(pieces) if piece.kind == _Piece.UNKNOWN)
    if model.training.algorithm == _UNIGRAM:
        return models.Unigram([(piece.text, piece.score) for piece in pieces], unknown, fallback)
    if model.training.algorithm != _BPE:
        raise ValueError("only BPE and unigram SentencePiece models are supported")
    # SentencePiece keeps no merges: it joins whichever two neighbours make the best-scoring piece.
    normal = {piece.text: piece.score for piece in pieces if piece.kind == _Piece.NORMAL}
    splits = (
        (text[:at], text[at:]) for text in sorted(normal, key=lambda text: -normal[text]) for at in range(1, len(text))
    )
    merges = [(left, right) for left, right in splits if left in normal and right in normal]
    vocabulary = {text: index for index, text in (*enumerate(piece.text for piece in pieces), *added.items())}
    return models.BPE(vocabulary, merges, unk_token=pieces[unknown].text, fuse_unk=True, byte_fallback=fallback)


def _add_ends(
    tokenizer: Tokenizer, settings: Mapping[str, Any], special: Mapping[str, str], *, bos_by_default: bool
) -> None:
    bos = [special.get("bos_token", "<s>")] if settings.get("add_bos_token", bos_by_default) else []
    eos = [special.get("eos_token", "</s>")] if settings.get("add_eos_token") else []
    ids = [(text, index) for text in {*bos, *eos} if (index := tokenizer.token_to_id(text)) is not None]
    if ids and len(ids) == len({*bos, *eos}):
        tokenizer.post_processor = processors.TemplateProcessing(single=[*bos, "$A", *eos], special_tokens=ids)
