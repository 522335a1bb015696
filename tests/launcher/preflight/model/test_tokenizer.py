"""Tokenizers without a tokenizer.json, against their own libraries."""

import base64
import functools
import io
import json
import sys
from pathlib import Path

import pytest
import sentencepiece
import transformers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from launcher.preflight.ask_python import ChildInterpreter
from launcher.text.codec import Codec
from shard.via_transformers.scripts.convert_tokenizer import convert
from tests.support import checkpoints
from tests.support.checkpoints import edit_json
from tests.support.local import preflight

PARAGRAPHS = [paragraph.strip() for paragraph in checkpoints.corpus()[0].split("\n\n")[:20]]
TEXTS = ["The 12345 function's  value\n\tis x.", "你好，世界 🙂 𝄞", "cafe\u0301 (naïve)", *PARAGRAPHS]


@pytest.fixture
def folder(tiny, tmp_path):
    """The tiny model without its tokenizer."""
    checkpoints.copy(tiny, tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    return tmp_path


@pytest.fixture
def questions(monkeypatch):
    """What transformers has been asked. It answers in this process, which saves importing it again."""
    asked = []

    def ask(_interpreter, _doing, *_arguments, question):
        asked.append(json.loads(question))
        return json.dumps(convert(Path(asked[-1]["main_file"]), asked[-1]["class_name"]))

    monkeypatch.setattr(ChildInterpreter, "ask", ask)
    return asked


def load(folder):
    """The tokenizer as the router gets it, and the warnings about it."""
    result = preflight(folder)
    assert not result.problems
    warnings = [warning for warning in result.plan.warnings if "tokenizer" in warning]
    return Codec.from_plan(result.plan.model), warnings


@functools.cache
def train_sentencepiece(kind):
    """With the options of Llama's."""
    lines = [line for text in checkpoints.corpus()[:20] for line in text.splitlines()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=900,
        model_type=kind,
        minloglevel=2,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    return model.getvalue()


def write_sentencepiece(folder, model, **settings):
    (folder / "tokenizer.model").write_bytes(model)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", **settings)


def write_merges(folder, class_name):
    checkpoints.byte_level_tokenizer().model.save(str(folder))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=class_name)


def test_a_tokenizer_json_is_never_converted(tiny, tmp_path, questions):
    write_merges(checkpoints.copy(tiny, tmp_path), "CohereTokenizer")
    _, warnings = load(tmp_path)
    assert (questions, warnings) == ([], [])


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece(folder, questions, kind):
    write_sentencepiece(folder, train_sentencepiece(kind))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(kind))
    ours, warnings = load(folder)
    # A unigram model scores the same pieces in another order alike, as in a run of asterisks.
    order = list if kind == "bpe" else sorted
    for text in TEXTS:
        assert order(ours.encode(text)) == order(theirs.encode(text, add_bos=True))
        assert ours.decode(ours.encode(text)) == text
    assert (questions, warnings) == ([], [])


def test_internlm2s_nul_piece_and_renamed_pieces(folder, questions):
    model = ModelProto.FromString(train_sentencepiece("bpe"))
    model.pieces.add(piece="\0", score=-9999)
    model.pieces.add(piece="[UNUSED_TOKEN_145]", type=ModelProto.SentencePiece.USER_DEFINED)
    added = {"901": {"content": "<|im_end|>", "special": True}, "905": {"content": "<img>", "special": True}}
    write_sentencepiece(
        folder, model.SerializeToString(), tokenizer_class="InternLM2Tokenizer", added_tokens_decoder=added
    )
    ours, warnings = load(folder)
    assert ours.encode("<|im_end|>\0<img>") == [1, 901, 900, 905]
    assert ours.decode([901]) == ""
    assert (questions, warnings) == ([], [])


@pytest.mark.parametrize("class_name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocabulary_and_merges_of_a_known_class(folder, questions, class_name):
    write_merges(folder, class_name)
    ours, warnings = load(folder)
    theirs = getattr(transformers, class_name).from_pretrained(folder)
    for text in [*TEXTS, "a<|im_end|>b"]:
        assert ours.encode(text) == theirs.encode(text)
    assert (questions, warnings) == ([], [])


def test_another_class_is_converted_by_transformers_in_a_real_child(folder):
    write_merges(folder, "GPT2Tokenizer")
    as_gpt2, _ = load(folder)
    write_merges(folder, "CohereTokenizerFast")
    ours, warnings = load(folder)
    theirs = transformers.CohereTokenizer.from_pretrained(folder)
    for text in [*TEXTS, "a<|im_end|>b"]:
        assert ours.encode(text) == theirs.encode(text)
    assert any(ours.encode(text) != as_gpt2.encode(text) for text in TEXTS)
    assert warnings == []


def test_sentencepiece_of_another_class_is_converted_by_transformers(folder, questions):
    write_sentencepiece(folder, train_sentencepiece("bpe"), tokenizer_class="CodeLlamaTokenizer")
    ours, warnings = load(folder)
    theirs = transformers.CodeLlamaTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
    assert (len(questions), warnings) == (1, [])


@pytest.mark.parametrize(
    ("class_name", "installed", "reason"),
    [
        ("CohereTokenizer", False, "the extra `transformers`, which has those rules, is not installed"),
        ("HomeMadeTokenizer", True, "transformers has no HomeMadeTokenizer"),
        ("LlamaTokenizer", True, "LlamaTokenizer does not read such a file"),
    ],
)
def test_what_transformers_cannot_convert_loads_with_a_warning(
    folder, questions, monkeypatch, class_name, installed, reason
):
    write_merges(folder, class_name)
    if not installed:
        monkeypatch.setitem(sys.modules, "transformers", None)
    ours, (warning,) = load(folder)
    assert reason in warning
    assert ours.encode(TEXTS[0]) == checkpoints.byte_level_tokenizer().encode(TEXTS[0]).ids


def test_no_tokenizer_at_all(folder):
    assert "has no tokenizer: neither tokenizer.json" in preflight(folder).problems[0]


def test_kimis_tiktoken_file(folder, questions):
    """The tokens are those that the tiktoken library gives for these ranks, with Kimi's rules for words."""
    words = ["bc", "ab", "abc", "cd", "aB", "12", "34", "123", "'s", " a", "你".encode()[:2], "你", "a你", "xyz"]
    tokens = [bytes([byte]) for byte in range(256)] + [each if type(each) is bytes else each.encode() for each in words]
    lines = [base64.b64encode(token) + b" %d" % rank for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_bytes(b"\r\n".join(lines) + b"\r\n")
    added = {"300": {"content": "<|im_end|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TikTokenTokenizer", added_tokens_decoder=added)
    codec, warnings = load(folder)
    text = "abcd,aB's 1234a你\nxyz<|im_end|>"
    assert codec.encode(text) == [258, 100, 44, 97, 66, 264, 32, 263, 52, 97, 267, 10, 269, 300]
    assert not warnings and not questions
