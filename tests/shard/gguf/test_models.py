"""A GGUF file gives the scores that transformers gives for its float twin."""

import zlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from shard.formats.gguf import BLOCK_TYPES
from tests.support import checkpoints, oracle
from tests.support.formats import gguf_files
from tests.support.local import Local
from tests.support.ranks import local_ranks

FLOAT32 = {"model.dtype": "float32"}
# The family, and what sets it apart, of the checkpoint from which each architecture is converted.
SOURCES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2vl": ("qwen2", {}),
    "qwen3vl": ("qwen3", {"head_dim": 32}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 11,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "phi3": ("phi3", {"sliding_window": 11, "partial_rotary_factor": 0.75}),
    "internlm2": ("llama", {}),
    "starcoder2": ("starcoder2", {}),
    "starcoder": ("gpt_bigcode", {"multi_query": True}),
    "gpt2": ("gpt2", {}),
}
TRAINED = {"original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("wide"), "llama", **gguf_files.WIDE)


@pytest.mark.parametrize("architecture", SOURCES)
@pytest.mark.parametrize(("kind", "ranks"), [("Q8_0", 2), pytest.param("BF16", 3, marks=pytest.mark.long)])
def test_each_architecture(tmp_path, monkeypatch, architecture, kind, ranks):
    family, options = SOURCES[architecture]
    source = checkpoints.make(tmp_path / "source", family, intermediate_size=160, **options)
    path = gguf_files.convert(source, tmp_path / "model.gguf", kind, twin=tmp_path / "twin", architecture=architecture)
    oracle.assert_logits(tmp_path / "twin", local_ranks(path, ranks, monkeypatch, FLOAT32))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_mixture_of_types_in_several_files(wide, tmp_path, monkeypatch, ranks):
    kinds = ["Q4_K", "Q6_K", "Q5_K", "IQ4_XS", "Q4_0", "Q2_K", "Q3_K", "F16", "Q5_1"]

    def kind_of(name):
        return kinds[(zlib.crc32(name.encode()) + ranks) % len(kinds)]

    gguf_files.convert(wide, tmp_path / "model.gguf", kind_of, twin=tmp_path / "twin", split_max_tensors=8)
    oracle.assert_logits(
        tmp_path / "twin", local_ranks(tmp_path / "model-00002-of-00003.gguf", ranks, monkeypatch, FLOAT32)
    )


@pytest.mark.long
@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "F32", "F16", "BF16"])
def test_each_type_on_one_two_and_three_ranks(wide, tmp_path, monkeypatch, kind):
    path = gguf_files.convert(wide, tmp_path / "model.gguf", kind, twin=tmp_path / "twin")
    for ranks in (1, 2, 3):
        oracle.assert_logits(tmp_path / "twin", local_ranks(path, ranks, monkeypatch, FLOAT32))


def test_a_float_file_can_be_rounded_as_its_checkpoint_is(tiny, tmp_path):
    path = gguf_files.convert(tiny, tmp_path / "model.gguf", "BF16")
    prompts = oracle.random_prompts([20])
    from_file, from_folder = (Local(each, {"model.quantize": "int8"}).generate(prompts) for each in (path, tiny))
    assert from_file == from_folder


def test_the_scale_of_an_nvfp4_matrix_is_applied(wide, tmp_path):
    scales = {f"blk.0.ffn_up.{name}": (np.float32([3]), Type.F32) for name in ("scale", "input_scale")}
    path = gguf_files.convert(wide, tmp_path / "model.gguf", "NVFP4", twin=tmp_path / "twin", tensors=scales)
    name = "model.layers.0.mlp.up_proj.weight"
    checkpoints.edit_tensors(tmp_path / "twin", lambda tensors: tensors | {name: 3 * tensors[name]})
    oracle.assert_logits(tmp_path / "twin", [Local(path, FLOAT32)])


@pytest.mark.parametrize(
    ("parameters", "keys", "context"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"type": "linear", "factor": 4.0}, 4096),
        (
            {"rope_type": "yarn", "factor": 32.0, **TRAINED},
            {"type": "yarn", "factor": 32.0, "original_context_length": 128},
            4096,
        ),
        ({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}, {}, 4096),
        (
            {"rope_type": "longrope", "short_factor": [1.5] * 4 + [2.0] * 4, "long_factor": [9.0] * 8, **TRAINED},
            {"original_context_length": 128, "attn_factor": (1 + 5 / 7) ** 0.5},
            128,
        ),
    ],
    ids=["linear", "yarn", "llama3", "longrope"],
)
def test_rope_scaling(tmp_path, parameters, keys, context):
    source = checkpoints.make(tmp_path / "source", "llama", rope_parameters={"rope_theta": 10000.0, **parameters})
    divisors = {}
    if parameters["rope_type"] == "llama3":
        scaled = oracle.model(source).model.rotary_emb.inv_freq.numpy()
        divisors = {"rope_freqs": 10000.0 ** -(np.arange(8) / 8) / scaled}
    if parameters["rope_type"] == "longrope":
        divisors = {f"rope_factors_{each}": parameters[f"{each}_factor"] for each in ("short", "long")}
    path = gguf_files.convert(
        source,
        tmp_path / "model.gguf",
        keys={f"llama.rope.scaling.{key}": value for key, value in keys.items()},
        tensors={f"{name}.weight": (np.float32(values), Type.F32) for name, values in divisors.items()},
    )
    local = Local(path, FLOAT32)
    oracle.assert_logits(source, [local])
    assert local.plan.max_context == context
