"""Which of a repository's GGUF files are chosen."""

import pytest

from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.names import choose_files

SPLIT = ["Q8_0/Model-3B-Q8_0-00001-of-00002.gguf", "Q8_0/Model-3B-Q8_0-00002-of-00002.gguf"]
NAMES = [
    "README.md",
    "Model-3B-BF16.gguf",
    "Model-3B-IQ4_XS.gguf",
    "Model-3B-Q4_K_M.gguf",
    "Model-3B-Q6_K.gguf",
    "Model-3B-Q6_K_L.gguf",
    "Model-3B-UD-Q4_K_XL.gguf",
    "model_3b_q4_0.gguf",
    "model-3b.imatrix.q5_k_m.GGUF",
    "Q2_K/model.gguf",
    "mmproj-Model-3B-F16.gguf",
    "mmproj-Model-3B-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "._Model-3B-Q4_K_M.gguf",
    *SPLIT,
]


def refusal(names, wanted):
    with pytest.raises(CheckpointError) as raised:
        choose_files("org/model", names, wanted)
    return str(raised.value)


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("", ["Model-3B-Q4_K_M.gguf"]),
        ("q4_k_m", ["Model-3B-Q4_K_M.gguf"]),
        ("Q4_0", ["model_3b_q4_0.gguf"]),
        ("Q5_K_M", ["model-3b.imatrix.q5_k_m.GGUF"]),
        ("Q6_K", ["Model-3B-Q6_K.gguf"]),
        ("IQ4_XS", ["Model-3B-IQ4_XS.gguf"]),
        ("Q4_K_XL", ["Model-3B-UD-Q4_K_XL.gguf"]),
        ("UD-Q4_K_XL", ["Model-3B-UD-Q4_K_XL.gguf"]),
        ("Q2_K", ["Q2_K/model.gguf"]),
        ("Q8_0", SPLIT),
        ("model-3b-bf16.gguf", ["Model-3B-BF16.gguf"]),
        ("Model-3B-Q8_0-00002-of-00002.gguf", SPLIT),
    ],
)
def test_a_suffix_chooses_one_model(wanted, chosen):
    assert choose_files("org/model", NAMES, wanted) == chosen


def test_the_only_model_needs_no_suffix():
    assert choose_files("org/model", [*SPLIT, "mmproj-F16.gguf", "model-imatrix.gguf", "mtp-Q8_0.gguf"], "") == SPLIT


@pytest.mark.parametrize("wanted", ["F16", "Q4_K", "mmproj-Model-3B-F16.gguf"])
def test_a_suffix_that_matches_no_model_gets_the_list(wanted):
    message = refusal(NAMES, wanted)
    assert f"has no GGUF model {wanted}" in message
    assert message.endswith("of: BF16, IQ4_XS, Q4_K_M, Q6_K, Q6_K_L, UD-Q4_K_XL, Q2_K, Q8_0, Q5_K_M, Q4_0")


def test_what_a_type_cannot_tell_apart_is_listed_by_name():
    names = ["base-Q4_0.gguf", "chat-Q4_0.gguf", "chat-Q8_0.gguf"]
    assert refusal(names, "Q4_0").endswith("org/model:base-Q4_0.gguf, of: base-Q4_0.gguf, chat-Q4_0.gguf")
    assert "none is the default, Q4_K_M" in refusal(names, "")


def test_a_missing_part_is_named():
    assert f"lacks {SPLIT[0]}" in refusal(SPLIT[1:], "Q8_0")
