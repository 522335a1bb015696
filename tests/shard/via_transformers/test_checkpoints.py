"""Which checkpoints load through transformers, in which formats and layouts, and what the others are told."""

import json
import re
from math import prod

import pytest
import torch
import transformers

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model.via_transformers import describe
from shard_proto.progress import Progress
from tests.support import checkpoints, oracle
from tests.support.formats import quantised
from tests.support.formats.quantised import WRITERS
from tests.support.local import Local, preflight

SHAPE = {"hidden_size": 192, "intermediate_size": 64, "num_local_experts": 2, "num_experts_per_tok": 1}
IN_LAYERS = r"layers\.\d+\..*(_proj|\.w\d)$"
TOWER = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("mixtral"), "mixtral", **SHAPE)


def described(folder):
    return describe(json.loads((folder / "config.json").read_text()), ChildInterpreter(Progress(), timeout=1))


def held_bytes(local):
    return sum(each.nbytes for each in local.runner.model._runner.module.state_dict().values())


def counted_bytes(catalog):
    return sum(each.size for each in catalog.tensors.values())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "t5"}, "it is an encoder-decoder"),
        ({"model_type": "vit"}, "transformers has no class that generates text with it"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "run_me.Config"}}, "no code from a checkpoint is run"),
        ({"model_type": "olmo2", "hidden_act": "homemade"}, "cannot build it from this config.json (KeyError: 'homem"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tiny, tmp_path, settings, reason):
    (checkpoints.copy(tiny, tmp_path) / "config.json").write_text(json.dumps(settings))
    checked = preflight(tmp_path)
    assert checked.exit_code == 78
    assert reason in checked.problems[0]
    assert "docs/models.md" in checked.problems[0]


def test_an_encoder_cannot_be_made_to_generate(tiny, tmp_path):
    (checkpoints.copy(tiny, tmp_path) / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "it is an encoder," in preflight(tmp_path, {"model.task": "generate"}).problems[0]


def test_headers_are_checked_for_these_too(mixtral, tmp_path):
    folder = checkpoints.copy(mixtral, tmp_path)
    assert "must be 1" in preflight(folder, {"shards.tensor_parallel": 2}).problems[0]
    checkpoints.edit_tensors(folder, lambda tensors: tensors | {"model.layers.0.gate.weight": torch.ones(2)})
    assert "so they are ignored: model.layers.0.gate.weight" in preflight(folder).plan.notes[1]
    lost = "model.layers.1.block_sparse_moe.experts.1.w3.weight"
    checkpoints.edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if name != lost})
    (problem,) = preflight(folder).problems
    assert problem.startswith(f"tensor {lost} is missing")


def test_a_catalog_from_the_config_alone_has_the_bytes_of_the_files(tmp_path):
    folder = checkpoints.make(tmp_path, "mixtral", torch.float16, tie_word_embeddings=True, **SHAPE)
    description = described(folder)
    imagined = description.imagined_catalog()
    assert counted_bytes(imagined) == counted_bytes(description.read_catalog([folder / "model.safetensors"]))
    assert {each.dtype for each in imagined.tensors.values()} == {"float16"}


LONG_FORMATS = ("fp8 by tensor", "ct fp8 by channel", "ct int4 with zeros", "gptq act-order", "awq", "modelopt nvfp4")


@pytest.mark.parametrize(
    "name", ["fp8 by block", *(pytest.param(name, marks=pytest.mark.long) for name in LONG_FORMATS)]
)
def test_a_quantised_checkpoint_matches_its_float_twin(mixtral, tmp_path, name):
    folder, twin = quantised.write(mixtral, tmp_path, WRITERS[name], IN_LAYERS)
    local = Local(folder)
    oracle.assert_logits(twin, [local])
    assert "are decoded while they load, and save no memory" in local.plan.notes[1]


def test_an_unknown_method_gets_advice_that_works(mixtral, tmp_path):
    folder = checkpoints.copy(mixtral, tmp_path)
    checkpoints.edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    (problem,) = preflight(folder).problems
    assert "quantised with bitsandbytes, which is not supported; serve the model's float weights" in problem
    assert "model.quantize" not in problem


def make_with_a_tower(folder, model_type, text, tower):
    config = transformers.AutoConfig.for_model(model_type, text_config=checkpoints.SHAPE | text, vision_config=tower)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    checkpoints.randomized(model).to(torch.bfloat16).save_pretrained(folder)
    checkpoints.write_tokenizer(folder)
    return folder


def with_a_matrix_for_each_expert(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, matrix in enumerate(tensors.pop(name)):
            for part, rows in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{index}.{part}.weight"] = rows
    return tensors


def with_stacked_experts(tensors):
    for layer in range(2):
        experts = f"language_model.model.layers.{layer}.feed_forward.experts"
        for kind, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
            matrices = [[tensors.pop(f"{experts}.{index}.{part}.weight") for part in parts] for index in range(2)]
            tensors[f"{experts}.{kind}"] = torch.stack([torch.cat(each).T for each in matrices])
    return tensors


@pytest.mark.long
def test_llama4_serves_text_without_its_tower_in_floats_and_in_fp8(tmp_path):
    text = SHAPE | {"attention_chunk_size": 16, "no_rope_layers": [1, 0], "head_dim": 16, "intermediate_size_mlp": 32}
    projector = {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    floats = make_with_a_tower(tmp_path / "floats", "llama4", text, TOWER | projector)
    local = Local(floats)
    oracle.assert_logits(floats, [local])
    assert "llama4 serves only text" in local.plan.notes[1]

    separate = checkpoints.edit_tensors(checkpoints.copy(floats, tmp_path / "separate"), with_a_matrix_for_each_expert)
    folder, twin = quantised.write(separate, tmp_path, WRITERS["ct fp8 by channel"], f"language_model.*{IN_LAYERS}")
    local = Local(folder)
    oracle.assert_logits(checkpoints.edit_tensors(twin, with_stacked_experts), [local])
    assert held_bytes(local) == counted_bytes(described(folder).read_catalog([folder / "model.safetensors"]))


@pytest.mark.long
def test_a_vision_model_without_a_class_for_text_alone_serves_text(tmp_path, monkeypatch):
    tower = TOWER | {"model_type": "siglip_vision_model", "image_size": 32}
    folder = make_with_a_tower(tmp_path, "aya_vision", {"model_type": "cohere2", "sliding_window": 11}, tower)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    monkeypatch.setattr(oracle, "model", lambda _: whole)
    local = Local(folder)
    oracle.assert_logits(folder, [local])
    assert "aya_vision serves only text" in local.plan.notes[1]


@pytest.mark.long
def test_a_tower_may_have_the_names_that_were_published(tmp_path, monkeypatch):
    tower = TOWER | {"model_type": "clip_vision_model", "image_size": 32}
    folder = make_with_a_tower(tmp_path, "llava", {"model_type": "llama"}, tower)
    published = {"vision_tower.": "vision_tower.vision_model."}
    checkpoints.edit_tensors(folder, lambda tensors: checkpoints.renamed(tensors, published))
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    monkeypatch.setattr(oracle, "model", lambda _: whole)
    oracle.assert_logits(folder, [Local(folder)])


def as_deepseek_names_them(tensors):
    renamed = {}
    for name, tensor in tensors.items():
        if name.endswith(".weight_packed"):
            tensor = tensor.view(torch.int8)
        name = re.sub(r"\.weight_scale(_inv)?$", ".scale", name.removeprefix("model.").removesuffix("_packed"))
        renamed[name.replace("hc_head.hc_", "hc_head_")] = tensor
    return checkpoints.renamed(renamed, {"embed_tokens": "embed", "attn.norm.": "attn.kv_norm."})


@pytest.mark.long
def test_deepseek_v4_loads_with_its_own_names_and_fp4_experts(tmp_path):
    sizes = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "q_lora_rank": 32,
        "o_lora_rank": 32,
        "o_groups": 2,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "hc_sinkhorn_iters": 2,
        "index_topk": 4,
        "index_head_dim": 32,
        "index_n_heads": 24,
        "sliding_window": 11,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "mlp_layer_types": ["hash_moe", "moe"],
    }
    source = checkpoints.make(tmp_path / "source", "deepseek_v4", **sizes)
    table = "model.layers.0.ffn.gate.tid2eid"
    experts_of_tokens = torch.rand(checkpoints.VOCAB, 4).argsort()[:, :2]
    checkpoints.edit_tensors(source, lambda tensors: tensors | {table: experts_of_tokens})
    fp4 = {r"\.experts\.\d+\.w\d$": WRITERS["ct mxfp4"]}
    folder, twin = quantised.write(source, tmp_path, WRITERS["fp8 ue8m0"], r"attn\.w(q_.|kv|o_.)$", fp4)
    checkpoints.edit_json(folder / "config.json", expert_dtype="fp4")
    local = Local(checkpoints.edit_tensors(folder, as_deepseek_names_them))
    oracle.assert_logits(twin, [local])
    assert "MXFP4 (24), FP8 in blocks of 128 by 128 (10)" in local.plan.notes[1]
    imagined = described(folder).imagined_catalog()
    assert sum(prod(each.shape) for each in imagined.tensors.values()) == sum(
        each.numel() for each in local.runner.model._runner.module.state_dict().values()
    )


@pytest.mark.long
def test_gemma3n_serves_text_without_the_library_of_its_tower(tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "activation_sparsity_pattern": [0.9] * 4}
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "sliding_window": 11, "laurel_rank": 8}
    per_layer = {"vocab_size_per_layer_input": checkpoints.VOCAB, "hidden_size_per_layer_input": 24}
    text = checkpoints.make(tmp_path / "text", "gemma3n_text", **kinds, **sizes, **per_layer)
    folder = checkpoints.copy(text, tmp_path / "whole")
    config = {"model_type": "gemma3n", "text_config": json.loads((text / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    checkpoints.edit_tensors(folder, lambda tensors: checkpoints.renamed(tensors, {"model.": "model.language_model."}))
    oracle.assert_logits(text, [Local(folder)])
