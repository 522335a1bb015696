"""Checkpoints in the states that people have them: a whole one loads, a broken one is refused by name."""

import asyncio
import json
import math
import os
import re
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.config.schema import ServerConfig
from launcher.router.requests.errors import RequestError
from launcher.router.requests.served_model import Generation
from tests.support import checkpoints, hardware, oracle, vision
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.local import Local, preflight

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path / "my model")


@pytest.fixture(scope="module")
def in_pieces(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("pieces"), "llama", shard_size="250KB")


@pytest.fixture
def pieces(in_pieces, tmp_path):
    return sorted(checkpoints.copy(in_pieces, tmp_path).glob("*.safetensors"))


def refusal(folder, settings=None):
    checked = preflight(folder, settings)
    assert (checked.exit_code, checked.HasField("plan")) == (78, False)
    return "\n".join(checked.problems)


def loads_like(folder, original):
    oracle.assert_logits(original, [local := Local(folder)])
    return "\n".join(local.plan.notes)


def test_every_broken_file_is_named(pieces):
    first, second, third = pieces[:3]
    os.truncate(first, first.stat().st_size - 100)
    second.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 1\n")
    third.write_text("\n<!DOCTYPE html><title>403</title>")
    (first.parent / "tokenizer.json").write_text("")
    problems = refusal(first.parent)
    for expected in (
        f"{first} is truncated: it has",
        f"{second} is a Git LFS pointer",
        f"{third} is a web page",
        "tokenizer.json is empty",
    ):
        assert expected in problems


@pytest.mark.parametrize("with_index", [True, False])
def test_a_missing_shard_is_named_with_its_tensors(pieces, with_index):
    lost = set(load_file(pieces[0]))
    pieces[0].unlink()
    if not with_index:
        (pieces[0].parent / "model.safetensors.index.json").unlink()
    first, *rest = refusal(pieces[0].parent).splitlines()
    assert first == f"{pieces[0]} is missing"
    assert set(rest) == {f"tensor {name} is missing" for name in lost}


def test_renamed_and_misshapen_tensors_are_named(folder):
    def damage(tensors):
        tensors["model.embed_token.weight"] = tensors.pop(EMBEDDING)
        tensors["model.norm.weight"] = tensors["model.norm.weight"].to(torch.int8)
        return {name: each[:-1] if "k_proj" in name else each for name, each in tensors.items()}

    assert refusal(edit_tensors(folder, damage)).splitlines() == [
        f"tensor {EMBEDDING} is missing; the nearest unused: model.embed_token.weight",
        "tensor model.layers.{0-1}.self_attn.k_proj.weight has shape [31, 96], but config.json calls for [32, 96]",
        "tensor model.norm.weight has type I8, so it is quantised; only 16-bit and wider floats load",
    ]


@pytest.mark.parametrize("index", ["absent", "other files", "a subset", "garbage"])
def test_an_index_is_only_a_hint(pieces, tiny, index):
    path = pieces[0].parent / "model.safetensors.index.json"
    maps = {"other files": {"x": "model-00001-of-00009.safetensors"}, "a subset": {"x": pieces[0].name}}
    path.write_text(json.dumps({"weight_map": maps[index]}) if index in maps else "{")
    if index == "absent":
        path.unlink()
    save_file(
        {"tok_embeddings.weight": torch.ones(2), EMBEDDING: torch.ones(3)}, path.with_name("consolidated.safetensors")
    )
    loads_like(path.parent, tiny)


@pytest.mark.parametrize(
    ("rename", "note"),
    [
        (lambda name: name.removeprefix("model."), "tensors named * are read as model.*"),
        (lambda name: f"module.{name}", "dropped the wrapper module"),
        (lambda name: f"_orig_mod.{name}".replace(".mlp.", "._orig_mod.mlp."), "dropped the wrapper _orig_mod"),
        (lambda name: f"language_model.{name}", "tensors named language_model.model.* are read as model.*"),
    ],
)
def test_prefixes_are_remapped_and_it_says_so(folder, tiny, rename, note):
    stray = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(folder, lambda tensors: {rename(name): each for name, each in (tensors | stray).items()})
    notes = loads_like(folder, tiny)
    assert (note in notes, "inv_freq" in notes) == (True, False)


def test_two_models_in_one_file_are_not_guessed_between(folder):
    edit_tensors(
        folder, lambda tensors: {f"{who}.{name}": each for name, each in tensors.items() for who in ("ema", "live")}
    )
    assert "several models, under the prefixes ema.model., live.model." in refusal(folder)


def test_a_tied_embedding_under_either_name_or_both(tmp_path, folder, tiny):
    like = checkpoints.make(tmp_path / "tied", "llama", tie_word_embeddings=True)
    both = edit_tensors(
        checkpoints.copy(like, tmp_path / "both"), lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING]}
    )
    assert loads_like(both, like) == ""
    edit_tensors(both, lambda tensors: {name: each for name, each in tensors.items() if name != EMBEDDING})
    assert loads_like(both, like) == "the tied embedding is read from lm_head.weight"
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert "but they differ, so both are used" in loads_like(folder, tiny)
    edit_json(like / "config.json", tie_word_embeddings=False)
    assert refusal(like) == "tensor lm_head.weight is missing"


def test_layers_that_the_config_leaves_out_are_mentioned(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert "ignored: model.layers.1.input_layernorm.weight" in preflight(folder).plan.notes[0]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_bin_files_load_in_place(folder, tiny, zipped, dtype):
    tensors = {name: each.to(dtype) for name, each in load_file(folder / "model.safetensors").items()}
    tensors[EMBEDDING] = tensors[EMBEDDING].T.contiguous().T  # a pickle keeps strides and offsets
    tensors["lm_head.weight"] = torch.nn.Parameter(torch.cat([tensors["lm_head.weight"]] * 2)[checkpoints.VOCAB :])
    torch.save(
        {"state_dict": tensors, "epoch": 3}, path := folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    (folder / "model.safetensors").unlink()
    (folder / "training_args.bin").write_bytes(b"not weights")
    loads_like(folder, tiny)
    os.truncate(path, path.stat().st_size // 2)
    assert f"{path} is truncated" in refusal(folder)


def test_no_code_in_a_bin_file_is_run(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"x": Payload()}, folder / "pytorch_model.bin")
    assert "would run posix.mkdir" in refusal(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "only an adapter (LoRA)"),
        (["model-Q4_K_M.gguf"], "holds GGUF weights; only config.json with safetensors or PyTorch .bin"),
        (["config.json"], "has no weight files"),
        ([], "has no config.json"),
    ],
)
def test_other_kinds_of_folder_are_told_what_they_are(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_text("{}")
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        (
            {"rope_scaling": {"rope_type": "spiral"}},
            "RoPE type 'spiral' in config.json is not supported; these are: default",
        ),
        ({"hidden_act": "xielu"}, 'hidden_act = "xielu", which should be one of silu'),
        ({"hidden_size": "96"}, 'hidden_size = "96", which should be a positive integer'),
        ({"num_hidden_layers": ...}, "config.json lacks num_hidden_layers"),
        ({"num_key_value_heads": 4}, "6 heads, which 4 KV heads do not divide"),
        ({"vocab_size": 900}, "the tokenizer has 1,024 tokens but the model only 900"),
        ({"model_type": ...}, "has no model_type"),
    ],
)
def test_a_config_is_refused_rather_than_defaulted(folder, change, message):
    edit_json(folder / "config.json", **change)
    assert message in refusal(folder)


def test_an_added_token_past_the_embedding_is_refused_in_a_prompt_not_at_the_start(folder):
    added = {str(index): {"content": f"<{index}>", "special": True} for index in range(1024, 1032)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    generation = Generation(preflight(folder).plan)
    assert asyncio.run(generation.encode("<1030>", ServerConfig())).tokens == [1030]
    with pytest.raises(RequestError, match="holds '<1031>', for which the model has no embedding"):
        asyncio.run(generation.encode("<1031>", ServerConfig()))


def test_yarn_lengthens_the_context_as_qwen_documents_it(folder):
    edit_json(
        folder / "config.json", rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    )
    assert preflight(folder).plan.max_context == 16384


def test_stop_ids_are_the_union_of_all_three_places(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[9, 11, 99999])
    assert preflight(folder).plan.model.stop_token_ids == [checkpoints.EOS, 7, 9, 11]


def test_the_chat_template_is_found_wherever_it_is(folder):
    def found():
        return preflight(folder).plan.model.chat_template[0]

    source = "{{ messages[0].content }}"
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=[{"name": "rag", "template": "0"}, {"name": "default", "template": f"1{source}"}],
    )
    assert found() == "1"
    edit_json(folder / "chat_template.json", chat_template=f"2{source}")
    assert found() == "2"
    (folder / "chat_template.jinja").write_text(f"3{source}", encoding="utf-8-sig")
    assert found() == "3"


@pytest.mark.parametrize(
    ("source", "reason"),
    [(None, "has no chat template"), ("Assistant:", "drops the user's message"), ("{% if", "not a valid Jinja")],
)
def test_without_a_usable_template_completions_still_work_and_chat_says_why(folder, source, reason):
    edit_json(folder / "tokenizer_config.json", chat_template=source)
    model = preflight(folder).plan.model
    assert (model.chat_template, reason in model.no_chat_reason) == ("", True)


def test_another_tools_json_is_not_taken_for_a_template(folder):
    (folder / "t.json").write_text('{"model_name": "internlm2", "user": "<|im_start|>user\\n"}')
    assert "perhaps another tool's format" in refusal(folder, {"model.chat_template": str(folder / "t.json")})


def header_only(settings, folder, tiny):
    """A sparse file of the true size."""
    header, end = {}, 0
    for name, shape in hardware.tensor_shapes(settings).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.copy(tiny / "tokenizer.json", folder)
    return end // 2


@pytest.mark.parametrize(
    ("settings", "parameters", "on_v100", "on_l4s"),
    [
        (
            hardware.GEMMA2_9B,
            9_241_705_984,
            ("float32", "bfloat16", "sdpa", 1, 1),
            ("bfloat16", "bfloat16", "triton", 1, 2),
        ),
        (hardware.CODESHELL_7B, 7.69e9, ("float16", "float16", "sdpa", 1, 1), ("bfloat16", "bfloat16", "flash", 2, 1)),
    ],
)
def test_large_models_get_sensible_plans_from_headers_alone(tmp_path, tiny, settings, parameters, on_v100, on_l4s):
    assert header_only(settings, tmp_path, tiny) == pytest.approx(parameters, rel=1e-3)
    for cards, expected in ((["V100"], on_v100), (["L4", "L4"], on_l4s)):
        plan = preflight(tmp_path, hardware=hardware.machine(*cards)).plan
        group = plan.replicas[0]
        assert (
            group.compute_dtype,
            group.weight_dtype,
            group.backends[0],
            len(plan.replicas),
            len(group.devices),
        ) == expected
        assert plan.max_context == 8192 <= group.cache_tokens


def test_internvl2_26b_is_refused_for_two_l4s_and_planned_for_four(tmp_path, tiny):
    assert header_only(hardware.INTERNVL2_26B, tmp_path, tiny) == pytest.approx(25.51e9, rel=1e-3)
    assert (
        "the tokenizer lacks <IMG_CONTEXT>" in preflight(tmp_path, hardware=hardware.machine(*["L4"] * 4)).problems[0]
    )
    vision.add_tokens(tmp_path, "<IMG_CONTEXT>", "<img>", "</img>")
    (problem,) = preflight(tmp_path, hardware=hardware.machine("L4", "L4")).problems
    assert re.search(
        r"does not fit on 2 GPUs: each needs 25\.\d GB of weights \+ .* of workspace \+ .* offers", problem
    )
    for ranks in ("auto", 4):
        (group,) = preflight(tmp_path, {"shards.tensor_parallel": ranks}, hardware.machine(*["L4"] * 4)).plan.replicas
        assert group.weight_bytes == pytest.approx(51e9 / len(group.devices), rel=0.06)
        assert group.cache_tokens >= 8192
