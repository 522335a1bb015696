"""What the tokenizers of gpt-oss, Gemma 4 and Kimi need beyond what their GGUF files say."""

import pytest
from gguf import TokenType

from tests.launcher.preflight.model.test_gguf import built, with_tokens
from tests.support.formats import gguf_files


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (["<|end|>"], {"<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
        (["<turn|>", "<|tool_response>", "<tool_response|>"], {"<turn|>", "<|tool_response>"}),
    ],
    ids=["phi3", "gpt-oss", "gemma4"],
)
def test_the_markers_that_end_an_answer(markers, ends):
    tokenizer = built(with_tokens(dict.fromkeys(markers, TokenType.CONTROL)))
    assert set(tokenizer.end_tokens) & set(markers) == ends


def test_gemma_4_gets_its_bos_whatever_the_file_says():
    keys = gguf_files.tokenizer_keys() | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.add_bos_token": False}
    assert built(keys).tokenizer.encode("").ids == [keys["tokenizer.ggml.bos_token_id"]]


def test_kimi_keeps_chinese_apart_from_other_words():
    words = ["I'LL", " getURL", "你好", "é", "(", "123", "45", ");\n\n", " ", "世界"]
    text = "".join(words)
    tokenizer = built(gguf_files.tokenizer_keys() | {"tokenizer.ggml.pre": "kimi-k2"}).tokenizer
    assert [text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words
