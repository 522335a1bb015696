"""GGUF files of the families with experts, recurrent layers, latent attention or layers that differ."""

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from launcher.preflight.model.gguf_model import identify_gguf
from shard.architecture.gguf.families import ARCHITECTURES
from shard.checkpoint.errors import CheckpointError
from tests.shard.gguf.test_models import FLOAT32, SOURCES
from tests.support import checkpoints, oracle
from tests.support.families import tiny
from tests.support.formats import gguf_files, gguf_layout
from tests.support.local import Local
from tests.support.ranks import local_ranks

WHOLE_BLOCKS = {"intermediate_size": 64}
QWEN3_MOE = {"num_hidden_layers": 2, "mlp_only_layers": []}
DELTA_NET = {"linear_value_head_dim": 48}  # ranks and rounds cut the output's blocks in half
GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 16}
# The tiny model, what is changed in it, and the architecture if its model_type does not tell.
CASES = {
    "qwen3moe": ("qwen3_moe", QWEN3_MOE, None),
    "qwen3vlmoe": ("qwen3_moe", QWEN3_MOE, "qwen3vlmoe"),
    "qwen35": ("qwen3_5", DELTA_NET, None),
    "qwen35moe": ("qwen3_5_moe", DELTA_NET, None),
    "granite": ("granite", {}, None),
    "granite-4": ("granite4", {}, None),
    "granitemoe": ("granitemoe", {}, None),
    "granitemoe-4": ("granite4", {"num_local_experts": 4}, "granitemoe"),
    "mistral3": ("ministral3", {}, None),
    "gemma3": ("gemma3", GEMMA3, None),
    "gemma4": ("gemma4_31b", {}, None),
    "gemma4-26b": ("gemma4_26b", {}, None),
    "gemma4-e4b": ("gemma4_e4b", {}, None),
    "gpt-oss": ("gpt_oss", {}, None),
    "glm4moe": ("glm4_moe", {}, None),
    "deepseek2": ("deepseek_v3", {"qk_nope_head_dim": 32}, None),
    "deepseek2-flash": ("glm4_moe_lite", {"qk_nope_head_dim": 32}, None),
}
QUICK = ("qwen35moe", "granite-4", "gemma4-26b", "gemma4-e4b", "gpt-oss", "deepseek2")


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    made = {}

    def source(case):
        name, options, _ = CASES[case]
        if case not in made:
            made[case] = tiny.make(tmp_path_factory.mktemp(case), name, stacked=True, **WHOLE_BLOCKS, **options)
        return made[case]

    return source


def spec_of(source, tmp_path, **changes):
    return identify_gguf(gguf_files.convert(source, tmp_path / "model.gguf", **changes), lambda: None).spec


def test_no_architecture_goes_untested():
    assert set(ARCHITECTURES) <= {*SOURCES, *CASES}


@pytest.mark.parametrize(
    ("case", "kind", "ranks"),
    [
        *(pytest.param(case, "Q8_0", 2, marks=() if case in QUICK else pytest.mark.long) for case in CASES),
        *(pytest.param(case, "BF16", 1, marks=pytest.mark.long) for case in CASES),
    ],
)
def test_each_family(source_of, tmp_path, monkeypatch, case, kind, ranks):
    def kind_of(name):
        return "MXFP4" if case == "gpt-oss" and "_exps." in name else kind

    twin = tmp_path / "twin"
    path = gguf_files.convert(source_of(case), tmp_path / "m.gguf", kind_of, twin=twin, architecture=CASES[case][2])
    oracle.assert_logits(twin, local_ranks(path, ranks, monkeypatch, FLOAT32))


@pytest.mark.long
def test_mixtral_with_k_types_that_three_ranks_cut(tmp_path, monkeypatch):
    import transformers

    config = transformers.MixtralConfig(**checkpoints.SHAPE | gguf_files.WIDE, num_local_experts=3)
    torch.manual_seed(0)
    model = tiny.randomized(transformers.MixtralForCausalLM(config))
    model.save_pretrained(tmp_path / "source", save_original_format=False)
    path = gguf_files.convert(
        tmp_path / "source",
        tmp_path / "model.gguf",
        lambda name: "Q6_K" if "down" in name else "Q4_K",
        twin=tmp_path / "twin",
    )
    oracle.assert_logits(tmp_path / "twin", local_ranks(path, 3, monkeypatch, FLOAT32))


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen3moe", "gemma4-26b"])
def test_the_scale_of_each_nvfp4_expert_is_applied_once(source_of, tmp_path, case):
    scales = np.linspace(0.5, 3, 6, dtype=np.float32)
    is_gemma = case == "gemma4-26b"  # whose router has such scales already
    path = gguf_files.convert(
        source_of(case),
        tmp_path / "model.gguf",
        lambda name: "NVFP4" if "down_exps" in name else "F32",
        twin=tmp_path / "twin",
        tensors={} if is_gemma else {"blk.0.ffn_down_exps.scale": (scales, Type.F32)},
    )
    if not is_gemma:
        name = "model.layers.0.mlp.experts.down_proj"
        factors = torch.from_numpy(scales)[:, None, None]
        checkpoints.edit_tensors(tmp_path / "twin", lambda tensors: tensors | {name: factors * tensors[name]})
    oracle.assert_logits(tmp_path / "twin", [Local(path, FLOAT32)])


def test_an_older_deepseek_file_with_one_expansion(source_of, tmp_path):
    source = source_of("deepseek2")
    tensors = {}
    for index, layer in enumerate(oracle.model(source).model.layers):
        tensors[f"blk.{index}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy(), Type.F32
        tensors |= {f"blk.{index}.attn_{letter}_b.weight": None for letter in "kv"}
    sizes = {"key_length": 40, "value_length": 16, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 6}
    keys = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    path = gguf_files.convert(source, tmp_path / "model.gguf", keys=keys, tensors=tensors)
    oracle.assert_logits(source, [Local(path, FLOAT32)])


@pytest.mark.parametrize(
    ("case", "keys", "unused"),
    [
        ("qwen35moe", {"qwen35moe.block_count": 5, "qwen35moe.nextn_predict_layers": 1}, "blk.4.nextn.enorm.weight"),
        ("gemma4-e4b", {}, "blk.4.attn_k_norm.weight"),
    ],
)
def test_tensors_that_are_known_to_be_unused(source_of, tmp_path, case, keys, unused):
    tensors = {unused: (np.ones(32, np.float32), Type.F32)}
    expected = spec_of(source_of(case), tmp_path).layers
    assert spec_of(source_of(case), tmp_path, keys=keys, tensors=tensors).layers == expected


def test_the_quantiser_may_drop_a_dimension_of_one(source_of, tmp_path):
    path = gguf_files.convert(source_of("qwen35moe"), tmp_path / "whole.gguf")
    gates = [each for each in gguf.GGUFReader(path).tensors if "ffn_gate_inp_shexp" in each.name]
    tensors = {each.name: (each.data.reshape(96), Type.F32) for each in gates}
    path = gguf_files.convert(source_of("qwen35moe"), tmp_path / "model.gguf", tensors=tensors)
    oracle.assert_logits(source_of("qwen35moe"), [Local(path, FLOAT32)])


@pytest.mark.parametrize(
    ("case", "keys", "tensors", "message"),
    [
        ("deepseek2", {"expert_gating_func": 1}, {}, "by a softmax, as DeepSeek V2 does"),
        ("deepseek2", {"expert_gating_func": None}, {"blk.2.exp_probs_b.bias": None}, "by a softmax"),
        ("deepseek2", {"attention.temperature_scale": 0.1}, {}, "scales its queries by their position"),
        ("deepseek2", {"expert_group_count": 5}, {}, "model.gguf takes the best 2 of 5 groups"),
        ("gpt-oss", {"expert_count": 2**31 - 1}, {}, "no ffn_down_exps that stacks so many"),
        ("gpt-oss", {"expert_feed_forward_length": 32}, {}, r"shape \[6, 64, 96\], but .* calls for \[6, 32, 96\]"),
        ("gpt-oss", {}, {"blk.1.ffn_up_exps.bias": None}, "blk.1.ffn_up_exps.bias is missing"),
        ("qwen35moe", {"nextn_predict_layers": 4}, {}, r"only blocks for predicting several tokens at once \(MTP\)"),
        ("gemma4-26b", {}, {"rope_freqs.weight": None}, "needs 16 numbers in rope_freqs.weight"),
        ("gemma4-26b", {"attention.head_count_kv": [2, 2]}, {}, "head_count_kv for each of its 3 layers"),
        ("gemma4-26b", {"attention.sliding_window_pattern": [True]}, {}, "pattern for each of its 3 layers"),
    ],
)
def test_a_file_that_is_inconsistent_or_not_supported(source_of, tmp_path, case, keys, tensors, message):
    architecture = gguf_layout.ARCHITECTURES[tiny.TEXT_MODELS[CASES[case][0]][0]]
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    with pytest.raises(CheckpointError, match=message):
        spec_of(source_of(case), tmp_path, keys=keys, tensors=tensors)
