"""Tokenizers without a tokenizer.json, against their own libraries."""

import io

import pytest
import sentencepiece
import transformers

from launcher.text.codec import Codec
from shard_proto.v1.tokenizer_model_pb2 import TokenizerModel
from tests.support import checkpoints
from tests.support.local import preflight

TEXTS = [
    "The 12345 function's  value\n\tis x.",
    "你好，世界 🙂 𝄞",
    "cafe\u0301 (naïve)",
    *checkpoints.corpus()[0].split("\n\n")[:20],
]
TEXTS = [text.strip() for text in TEXTS]


@pytest.fixture
def folder(tiny, tmp_path):
    (checkpoints.copy(tiny, tmp_path) / "tokenizer.json").unlink()
    return tmp_path


def codec(folder):
    checked = preflight(folder)
    assert not checked.problems
    return Codec.from_plan(checked.plan.model)


def train(folder, kind):
    like_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    lines = [line for text in checkpoints.corpus()[:20] for line in text.splitlines()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(out := io.BytesIO()),
        vocab_size=900,
        model_type=kind,
        minloglevel=2,
        **like_llama,
    )
    (folder / "tokenizer.model").write_bytes(out.getvalue())
    checkpoints.edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    return sentencepiece.SentencePieceProcessor(model_proto=out.getvalue())


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece(folder, kind):
    theirs = train(folder, kind)
    ours = codec(folder)
    for text in TEXTS:
        # A unigram model scores the same pieces in another order alike, as in a run of asterisks.
        order = list if kind == "bpe" else sorted
        assert order(ours.encode(text)) == order(theirs.encode(text, add_bos=True))
        assert ours.decode(ours.encode(text)) == text


def test_internlm2s_nul_piece_and_renamed_pieces(folder):
    train(folder, "bpe")
    model = TokenizerModel.FromString((folder / "tokenizer.model").read_bytes())
    model.pieces.add(text="\0", score=-9999)
    model.pieces.add(text="[UNUSED_TOKEN_145]", kind=TokenizerModel.Piece.USER_DEFINED)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    added = {"901": {"content": "<|im_end|>", "special": True}, "905": {"content": "<img>", "special": True}}
    checkpoints.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    ours = codec(folder)
    assert ours.encode("<|im_end|>\0<img>") == [1, 901, 900, 905]
    assert ours.decode([901]) == ""


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocabulary_and_merges(folder, kind):
    checkpoints.byte_level_tokenizer().model.save(str(folder))
    checkpoints.edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    ours, theirs = codec(folder), getattr(transformers, kind).from_pretrained(folder)
    for text in [*TEXTS, "a<|im_end|>b"]:
        assert ours.encode(text) == theirs.encode(text)


def test_no_tokenizer_at_all(folder):
    assert "has no tokenizer: neither tokenizer.json" in preflight(folder).problems[0]
