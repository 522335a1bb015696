"""Each format, written by its own library, against transformers on its float twin."""

import json

import pytest
import torch

from tests.support import checkpoints, oracle
from tests.support.formats import quantised
from tests.support.formats.loading import assert_loads_as_foretold
from tests.support.formats.quantised import WRITERS
from tests.support.local import Local, preflight
from tests.support.ranks import local_ranks

EXACT = {"model.dtype": "float32"}


@pytest.fixture
def assert_twins(monkeypatch):
    def check(folder, twin, rank_counts=(3,), settings=None):
        for count in rank_counts:
            ranks = local_ranks(folder, count, monkeypatch, EXACT | (settings or {}))
            assert not [note for note in ranks[0].plan.notes if "ignored" in note]
            oracle.assert_logits(twin, ranks)
            assert_loads_as_foretold(folder, count)

    return check


@pytest.mark.parametrize(
    ("rank_counts", "backend"),
    [
        pytest.param((3,), "cpu", id="3"),
        pytest.param((1, 2), "cpu", id="1 and 2", marks=pytest.mark.long),
        pytest.param((2,), "sdpa", id="sdpa", marks=pytest.mark.long),
    ],
)
@pytest.mark.parametrize("name", WRITERS)
def test_a_format_gives_the_scores_of_its_twin(floats, tmp_path, assert_twins, name, rank_counts, backend):
    assert_twins(*quantised.write(floats, tmp_path, WRITERS[name]), rank_counts, {"shards.backend": backend})


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "ct nvfp4"])
def test_ranks_may_cut_at_heads_that_fit_no_group(tmp_path, assert_twins, name):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 24}
    source = checkpoints.make(tmp_path / "source", "llama", **quantised.SHAPE, **heads, attention_bias=True)
    assert_twins(*quantised.write(source, tmp_path, WRITERS[name]))


@pytest.mark.parametrize("name", ["awq", "ct int4 with zeros", "fp8 by block"])
def test_fused_modules_are_cut_like_others(tmp_path, assert_twins, name):
    source = checkpoints.make(tmp_path / "source", "phi3", **quantised.SHAPE)
    assert_twins(*quantised.write(source, tmp_path, WRITERS[name]))


@pytest.mark.parametrize("name", ["fp8 by tensor", "modelopt nvfp4"])
def test_a_fused_module_may_have_a_scale_for_each_part(floats, tmp_path, assert_twins, name):
    def fuse(tensors):
        for first, others, fused in (("q", ("k", "v"), "qkv"), ("gate", ("up",), "gate_up")):
            for key in [key for key in tensors if f".{first}_proj." in key]:
                parts = [tensors.pop(key.replace(f".{first}_", f".{each}_")) for each in (first, *others)]
                tensors[key.replace(f".{first}_", f".{fused}_")] = torch.cat(torch.atleast_1d(parts))
        return tensors

    folder, twin = quantised.write(floats, tmp_path, WRITERS[name])
    checkpoints.edit_tensors(folder, fuse)
    checkpoints.edit_json(folder / "config.json", model_type="phi3")
    assert_twins(folder, twin)


@pytest.mark.parametrize("name", ["gptq act-order", "ct nvfp4"])
def test_internlm2_has_its_heads_in_several_places(tiny, tmp_path, monkeypatch, name):
    source = checkpoints.as_internlm2(tiny, tmp_path / "source")
    checkpoints.edit_json(source / "config.json", model_type="internlm2", bias=False)
    folder, twin = quantised.write(source, tmp_path, WRITERS[name], modules=r"attention\.w")
    prompts = oracle.random_prompts([20])
    (expected,) = Local(twin, EXACT).generate(prompts)
    (output,) = Local(folder, EXACT).generate(prompts)
    assert output.tokens == expected.tokens
    assert output.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_modelopt_mixes_formats_and_quantises_the_head(floats, tmp_path, assert_twins):
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4"}, "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"}}
    writer = WRITERS["modelopt nvfp4"].changed(quant_algo="MIXED_PRECISION", quantized_layers=layers)
    others = {r"[qo]_proj": WRITERS["modelopt fp8"]}  # and the values stay floats, so one product has three forms
    folder, twin = quantised.write(floats, tmp_path, writer, "lm_head|k_proj|mlp", others)
    assert_twins(folder, twin)
    assert "the matrices are NVFP4 (9), FP8 by tensor (4), floats (3)" in preflight(folder).plan.notes


def test_compressed_tensors_mixes_its_groups(floats, tmp_path, assert_twins):
    writers = {"gate": WRITERS["ct int4"], "up": WRITERS["ct int4 with zeros"], "down": WRITERS["ct fp8 by channel"]}
    groups = {
        name: each.settings["config_groups"]["group_0"] | {"format": each.settings["format"]}
        for name, each in writers.items()
    }
    writer = WRITERS["ct int4"].changed(format="mixed-precision", config_groups=groups)
    assert_twins(*quantised.write(floats, tmp_path, writer, others=writers))


def test_gptq_follows_dynamic_and_reads_quantize_config(floats, tmp_path, assert_twins):
    dynamic = {r"+:.*\.mlp\..*": {"bits": 8, "group_size": 32, "sym": False}, r"-:.*\.o_proj": {}}
    writer = quantised.gptq(symmetric=True, version=2).changed(dynamic=dynamic)
    others = {r"\.mlp\.": quantised.gptq(bits=8, group=32, version=2)}
    folder, twin = quantised.write(floats, tmp_path, writer, "[qkv]_proj", others)
    settings = quantised.take_settings(folder)
    del settings["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    assert_twins(folder, twin)


def test_gptq_v1_has_a_zero_point_of_0_as_gptqmodel_writes_it(floats, tmp_path, assert_twins):
    def as_v1(tensors):
        bias = torch.zeros(tensors[".scales"].shape[1], dtype=torch.float16)  # which AutoGPTQ always adds
        return tensors | {".qzeros": tensors[".qzeros"] - 0x11111111, ".bias": bias}

    assert_twins(*quantised.write(floats, tmp_path, WRITERS["gptq v2"].changed(as_v1, checkpoint_format="gptq")), [1])


def test_modelopts_settings_may_stand_only_in_its_own_file(floats, tmp_path, assert_twins):
    folder, twin = quantised.write(floats, tmp_path, WRITERS["modelopt fp8"])
    checkpoints.edit_tensors(folder, lambda all: all | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    quantised.take_settings(folder)
    checkpoints.edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "FP8"})
    assert_twins(folder, twin, [1])


def test_a_tied_embedding_may_be_quantised(tmp_path, assert_twins):
    source = checkpoints.make(tmp_path / "source", "qwen2", **quantised.SHAPE, tie_word_embeddings=True)
    assert_twins(*quantised.write(source, tmp_path, WRITERS["ct int4 with zeros"], "embed_tokens|_proj"))


def test_a_quantised_head_is_used_although_config_json_ties_it(floats, tmp_path, assert_twins):
    folder, twin = quantised.write(floats, tmp_path, WRITERS["gptq"], "lm_head|_proj")
    checkpoints.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_twins(folder, twin)


def test_floats_that_kept_a_quantization_config_are_served_with_a_note(floats, tmp_path):
    config = checkpoints.copy(floats, tmp_path) / "config.json"
    checkpoints.edit_json(config, quantization_config=WRITERS["awq"].settings)
    notes = preflight(tmp_path).plan.notes
    assert "config.json names the quantisation awq, but every matrix is stored as floats" in notes
