"""What preflight takes from a GGUF file besides its weights, and how model.id names one."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from launcher.cli.options import config_source
from launcher.preflight.model.tokenizer.from_gguf import from_gguf
from launcher.preflight.model.tokenizer.gguf_words import WORD_RULES
from launcher.text.codec import Codec
from shard.checkpoint.gguf.header import Metadata
from tests.support import checkpoints
from tests.support.formats import gguf_files
from tests.support.local import config, preflight

TEXTS = [
    "",
    " ",
    " a",
    "It's 1234567 o'clock!\n\n\tdef f():\n        pass  ",
    "你好，世界 🙂 naïve ℵ",
    "a" + " " * 23 + "b",
]


def planned(path, settings=None):
    result = preflight(path, settings)
    assert not result.problems
    return result.plan


def built(keys):
    return from_gguf(Metadata(Path("model.gguf"), keys))


def with_tokens(kinds):
    """The tiny tokenizer, with these in the place of its padding."""
    keys = gguf_files.tokenizer_keys()
    for token_id, (text, kind) in enumerate(kinds.items(), 1024):
        keys["tokenizer.ggml.tokens"][token_id] = text
        keys["tokenizer.ggml.token_type"][token_id] = int(kind)
    return keys


@pytest.fixture(scope="module")
def pieces():
    """A real SentencePiece model, and the keys that hold it."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(checkpoints.corpus()).splitlines()[:3000]),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 641]
    return processor, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [processor.id_to_piece(token) for token in range(900)],
        "tokenizer.ggml.scores": [processor.get_score(token) for token in range(900)],
        "tokenizer.ggml.token_type": list(map(int, kinds)),
    }


def test_byte_level_bpe_gives_the_tokens_of_the_tokenizer_that_was_converted():
    tokenizer = built(gguf_files.tokenizer_keys()).tokenizer
    for text in [*TEXTS, checkpoints.corpus()[0], "<|im_start|>user\nHi<|im_end|>"]:
        tokens = tokenizer.encode(text).ids
        assert tokens == checkpoints.byte_level_tokenizer().encode(text).ids
        assert tokenizer.decode(tokens, skip_special_tokens=False) == text


def test_sentencepiece_gives_the_tokens_of_its_own_library(pieces):
    processor, keys = pieces
    tokenizer = built(keys).tokenizer
    for text in [*TEXTS, checkpoints.corpus()[0]]:
        assert tokenizer.encode(text).ids == [1, *processor.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert tokenizer.encode("a</s> b").ids == [1, *processor.encode("a"), 2, *processor.encode(" b")]


def test_the_flags_for_bos_eos_and_the_first_space(pieces):
    processor, keys = pieces
    flags = {"add_bos_token": False, "add_eos_token": True, "add_space_prefix": False}
    tokenizer = built(keys | {f"tokenizer.ggml.{key}": value for key, value in flags.items()}).tokenizer
    assert tokenizer.encode(" the").ids == [*processor.encode("the"), 2]


def test_only_phi3s_markers_swallow_the_space_after_them(pieces):
    _, keys = pieces
    phi3 = built(keys | {"general.name": "Phi-3 Mini"}).tokenizer
    other = built(keys).tokenizer
    assert phi3.encode("</s>\na").ids == other.encode("</s>a").ids != other.encode("</s>\na").ids


def test_of_equal_scores_the_leftmost_pair_is_joined():
    """As for the runs of spaces in Llama 2's vocabulary."""
    runs = ["▁" * length for length in range(1, 5)]
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *runs]}
    assert built(keys).tokenizer.encode(" " * 5).tokens == ["<s>", "▁" * 4, "▁" * 2]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|LL| getURL|(|12345|);|\n|\n|é"),
        ("smollm", "I|'|LL| getURL|(|1|2|3|4|5|);|\n|\n|é"),
        ("llama-bpe", "I|'LL| getURL|(|123|45|);\n\n|é"),
        ("qwen2", "I|'LL| getURL|(|1|2|3|4|5|);\n\n|é"),
        ("tekken", "I|'LL| get|URL|(|1|2|3|4|5|);\n\n|é"),
        ("gpt-4o", "I'LL| get|URL|(|123|45|);\n\n|é"),
    ],
)
def test_the_name_of_the_rules_decides_the_words(name, words):
    tokenizer = built(gguf_files.tokenizer_keys() | {"tokenizer.ggml.pre": name}).tokenizer
    text = words.replace("|", "")
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words.split("|")


def test_all_rules_compile_and_lose_no_text():
    text = "".join(TEXTS)
    for rules in set(WORD_RULES.values()):
        splits = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(each), "isolated") for each in rules.patterns])
        assert "".join(word for word, _ in splits.pre_tokenize_str(text)) == text


def test_llama_3_takes_a_word_that_no_merge_makes_and_adds_a_bos():
    keys = with_tokens({"zqzq": TokenType.NORMAL})
    assert built(keys | {"tokenizer.ggml.pre": "llama-bpe"}).tokenizer.encode("zqzq").ids == [1, 1024]
    assert 1024 not in built(keys).tokenizer.encode("zqzq").ids


def test_a_file_without_rules_is_served_with_a_warning(tiny, tmp_path):
    path = gguf_files.convert(tiny, tmp_path / "model.gguf", keys={"tokenizer.ggml.pre": None})
    assert any("does not say how text is split" in warning for warning in planned(path).warnings)


def test_special_tokens_and_the_ends_of_a_turn(tiny, tmp_path):
    kinds = {"<think>": TokenType.USER_DEFINED, "<|eot_id|>": TokenType.NORMAL, "[DONE]": TokenType.CONTROL}
    keys = with_tokens(kinds) | {"tokenizer.ggml.eom_token_id": 1026}
    model = planned(gguf_files.convert(tiny, tmp_path / "model.gguf", keys=keys)).model
    codec = Codec.from_plan(model)
    assert list(model.stop_token_ids) == [0, checkpoints.EOS, 1025, 1026]
    assert dict(model.special_tokens) == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    assert codec.encode("".join(kinds)) == [1024, 1025, 1026]
    assert codec.decode([1024, 1025, 1026, 1027]) == "<think>"


def test_templates_and_sampling_come_from_the_file_and_not_from_its_folder(tiny, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("stray {{ messages }}")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7, "top_p": 0.5}')
    keys = {
        "tokenizer.chat_template.tool_use": "{{ tools }}{{ messages }}",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    model = planned(gguf_files.convert(tiny, tmp_path / "model.gguf", keys=keys), {"model.sampling": "model"}).model
    assert (model.chat_template, model.tool_template) == (checkpoints.TEMPLATE, "{{ tools }}{{ messages }}")
    assert json.loads(model.requests.sampling_json) == {"temperature": 0.6, "top_k": 20}
    assert 7 not in model.stop_token_ids


def test_a_folder_serves_its_safetensors_unless_it_has_none_or_a_suffix_asks(tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path / "both")
    (folder / "F32").mkdir()
    for name in ("F32/model.gguf", "model-Q4_K_M.gguf"):
        gguf_files.convert(tiny, folder / name)

    def served(model_id):
        (weights,) = planned(model_id).model.weights
        return str(Path(weights.path).relative_to(folder))

    assert served(folder) == "model.safetensors"
    assert served(f"{folder}:f32") == "F32/model.gguf"
    (folder / "model.safetensors").unlink()
    assert served(folder) == "model-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("written", "is_local"),
    [
        ("org/model:Q4_K_M", False),
        ("org/model:UD-Q4_K_XL", False),
        ("org/model:Q8_0/model.gguf", False),
        ("org/model.gguf", False),
        ("missing.gguf", True),
        ("models/missing.GGUF", True),
        ("models:Q4_K_M", True),
    ],
)
def test_a_path_is_told_from_a_hub_id_and_is_served_by_the_name_as_written(tmp_path, monkeypatch, written, is_local):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for model in (config(written).model, config_source([written], None, None).load().model):
        assert model.id == (str(tmp_path / written) if is_local else written)
        assert model.served_name == written
