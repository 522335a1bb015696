"""The format that each module is expected to have, from the lists in quantization_config alone."""

import json

import pytest

from launcher.preflight.model.imagined_catalog import imagine_catalog
from shard.architecture.families import read_spec
from shard.checkpoint.errors import CheckpointError
from shard_proto.progress import Progress
from tests.support.formats import quantised
from tests.support.formats.loading import open_checkpoint
from tests.support.hardware import shape

TEXT = shape("qwen3_5_moe_text", 256, 256, 12, 4, 2, 1000, 512, num_experts=8, moe_intermediate_size=128)
FP8 = "FP8 in blocks of 128 by 128"
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
MODULES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "router": "model.layers.1.mlp.gate",
    "recurrent": "model.layers.1.linear_attn.out_proj",
    "query": "model.layers.3.self_attn.q_proj",
    "late query": "model.layers.11.self_attn.q_proj",
    "expert 0": "model.layers.1.mlp.experts.0.gate_proj",
    "expert 5": "model.layers.1.mlp.experts.5.gate_proj",
    "shared": "model.layers.1.mlp.shared_expert.gate_proj",
}
IN_LAYERS = ["recurrent", "query", "late query", "expert 0", "expert 5", "shared"]


def formats_by(settings):
    """Of those of MODULES that are quantised."""
    config = {"model_type": "qwen3_5_moe", "text_config": TEXT, "quantization_config": settings}
    formats = imagine_catalog(read_spec(config), config).formats
    return {key: str(formats[module]) for key, module in MODULES.items() if module in formats}


def compressed(*groups, **more):
    sections = {f"group_{i}": {"targets": targets, "weights": weights} for i, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": sections, **more}


@pytest.mark.parametrize(
    ("entry", "floats"),
    [
        ("gate", []),
        ("model.layers.1.mlp.gate", []),
        ("self_attn", ["query", "late query"]),
        ("model.layers.*.self_attn", ["query", "late query"]),
        ("model.language_model.layers.1", ["recurrent", "expert 0", "expert 5", "shared"]),
        ("model.language_model.layers.3.self_attn*", ["query"]),
        ("language_model.model.layers.11.self_attn.q_proj", ["late query"]),
        ("model.visual.layers.3.self_attn.q_proj", []),
        ("re:.*shared_expert.*", ["shared"]),
        ("model.language_model.layers.1.mlp.experts.5.gate_proj", ["expert 5"]),
        (r"re:.*experts\.0\.", ["expert 0"]),
    ],
)
def test_what_an_entry_leaves_as_floats(entry, floats):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [entry]}
    assert formats_by(settings) == {key: FP8 for key in IN_LAYERS if key not in floats}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "mxfp4"}, {"expert 0": "MXFP4", "expert 5": "MXFP4"}),
        (compressed((["Linear"], INT8)), dict.fromkeys([*IN_LAYERS, "head"], "int8 by row")),
        (
            compressed((["Linear"], INT8), (["re:.*q_proj$"], INT4), ignore=["language_model.lm_head", "re:.*mlp.*"]),
            {"recurrent": "int8 by row", "query": "int4 in groups of 32", "late query": "int4 in groups of 32"},
        ),
        (compressed((["Embedding"], INT8)), {"embedding": "int8 by row"}),
        (
            {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*attn*"]}},
            dict.fromkeys(["expert 0", "expert 5", "shared"], "NVFP4"),
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.language_model.layers.1.linear_attn.out_proj": {"quant_algo": "FP8"},
                    "model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
                    "lm_head": {"quant_algo": "W4A16_NVFP4"},
                },
            },
            {"recurrent": "FP8 by tensor", "expert 0": "NVFP4", "expert 5": "NVFP4", "head": "NVFP4"},
        ),
        (
            {
                "quant_method": "gptq",
                "bits": 4,
                "lm_head": True,
                "dynamic": {"-:.*mlp.*": {}, r"+:.*\.3\.self_attn.*": {"bits": 8}, ".*linear_attn.*": {"bits": 16}},
            },
            {
                "query": "GPTQ 8-bit in groups of 128",
                "late query": "GPTQ 4-bit in groups of 128",
                "head": "GPTQ 4-bit in groups of 128",
            },
        ),
        (
            {
                "quant_method": "auto-round",
                "bits": 4,
                "extra_config": {".*mlp.*": {"bits": 16}, "self_attn": {"bits": 16}, "lm_head": {"bits": 8}},
            },
            {"recurrent": "GPTQ 4-bit in groups of 128", "head": "GPTQ 8-bit in groups of 128"},
        ),
    ],
)
def test_each_method_has_its_own_way_to_list_modules(settings, expected):
    assert formats_by(settings) == expected


@pytest.mark.parametrize(
    ("ignore", "message"), [("lm_head", "should be a list of names"), (["re:("], "is no regular expression")]
)
def test_a_bad_list_is_named_and_does_not_hinder_serving(ignore, message):
    settings = compressed((["Linear"], INT8), ignore=ignore)
    assert read_spec(TEXT | {"quantization_config": settings}).quantization
    with pytest.raises(CheckpointError, match=message):
        formats_by(settings)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in quantised.WRITERS if name != "mxfp4"])  # that is for experts
def test_the_config_foretells_the_formats_of_the_files(floats, tmp_path, name):
    def described(catalog):
        # Only the tensors tell whether act-order has moved any input.
        return {module: str(each).removesuffix(" with act-order") for module, each in catalog.formats.items()}

    folder, _ = quantised.write(floats, tmp_path, quantised.WRITERS[name])
    stored, _ = open_checkpoint(folder, Progress())
    config = json.loads((folder / "config.json").read_text())
    if name.startswith("ct"):  # These writers leave the head alone, and do not say so as llm-compressor does.
        config["quantization_config"]["ignore"] = ["lm_head"]
    assert described(imagine_catalog(stored.spec, config)) == described(stored)
