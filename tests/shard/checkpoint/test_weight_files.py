"""Weights in the states that people have them: whole ones load, and broken ones are refused by name."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, oracle
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.local import Local, preflight

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return checkpoints.copy(tiny, tmp_path / "my model")


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return checkpoints.make(tmp_path_factory.mktemp("sharded"), "llama", shard_size="250KB")


@pytest.fixture
def files(sharded, tmp_path):
    return sorted(checkpoints.copy(sharded, tmp_path).glob("*.safetensors"))


def refusal(folder, settings=None):
    result = preflight(folder, settings)
    assert result.exit_code == 78
    assert not result.HasField("plan")
    return "\n".join(result.problems)


def loads_like(folder, original):
    """Checks the logits against those of the original, and returns the plan's notes."""
    local = Local(folder)
    oracle.assert_logits(original, [local])
    return "\n".join(local.plan.notes)


def test_every_broken_file_is_named(files):
    first, second, third = files[:3]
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
def test_a_missing_shard_is_named_with_its_tensors(files, with_index):
    lost = set(load_file(files[0]))
    files[0].unlink()
    if not with_index:
        (files[0].parent / "model.safetensors.index.json").unlink()
    first, *rest = refusal(files[0].parent).splitlines()
    assert first == f"{files[0]} is missing"
    assert set(rest) == {f"tensor {name} is missing" for name in lost}


def test_renamed_and_misshapen_tensors_are_named(folder):
    def damage(tensors):
        tensors["model.embed_token.weight"] = tensors.pop(EMBEDDING)
        tensors["model.norm.weight"] = tensors["model.norm.weight"].to(torch.int8)
        return {name: tensor[:-1] if "k_proj" in name else tensor for name, tensor in tensors.items()}

    assert refusal(edit_tensors(folder, damage)).splitlines() == [
        f"tensor {EMBEDDING} is missing; the nearest unused: model.embed_token.weight",
        "tensor model.layers.{0-1}.self_attn.k_proj.weight has shape [31, 96], but config.json calls for [32, 96]",
        "tensor model.norm.weight has type int8, but config.json calls for 16-bit or wider floats",
    ]


@pytest.mark.parametrize("index", ["absent", "other files", "a subset", "garbage"])
def test_an_index_is_only_a_hint(files, tiny, index):
    path = files[0].parent / "model.safetensors.index.json"
    if index == "absent":
        path.unlink()
    elif index == "garbage":
        path.write_text("{")
    else:
        listed = files[0].name if index == "a subset" else "model-00001-of-00009.safetensors"
        path.write_text(json.dumps({"weight_map": {"x": listed}}))
    in_another_layout = {"tok_embeddings.weight": torch.ones(2), EMBEDDING: torch.ones(3)}
    save_file(in_another_layout, path.with_name("consolidated.safetensors"))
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
    edit_tensors(folder, lambda tensors: {rename(name): tensor for name, tensor in (tensors | stray).items()})
    notes = loads_like(folder, tiny)
    assert note in notes
    assert "inv_freq" not in notes


def test_two_models_in_one_file_are_not_guessed_between(folder):
    def double(tensors):
        averaged = {f"ema.{name}": tensor for name, tensor in tensors.items()}
        live = {f"live.{name}": tensor for name, tensor in tensors.items()}
        return averaged | live

    edit_tensors(folder, double)
    assert "several models, under the prefixes ema.model., live.model." in refusal(folder)


def test_a_tied_embedding_under_either_name_or_both(tmp_path, folder, tiny):
    tied = checkpoints.make(tmp_path / "tied", "llama", tie_word_embeddings=True)
    edited = checkpoints.copy(tied, tmp_path / "edited")
    edit_tensors(edited, lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING]})
    assert loads_like(edited, tied) == ""

    edit_tensors(edited, lambda tensors: {name: tensor for name, tensor in tensors.items() if name != EMBEDDING})
    assert loads_like(edited, tied) == "the tied embedding is read from lm_head.weight"

    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert "but they differ, so both are used" in loads_like(folder, tiny)

    edit_json(tied / "config.json", tie_word_embeddings=False)
    assert refusal(tied) == "tensor lm_head.weight is missing"


def test_layers_that_the_config_leaves_out_are_mentioned(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    assert "ignored: model.layers.1.input_layernorm.weight" in preflight(folder).plan.notes[0]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_bin_files_load_in_place(folder, tiny, zipped, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(folder / "model.safetensors").items()}
    # A pickle keeps the strides of a transposed tensor, and the offset of a slice.
    tensors[EMBEDDING] = tensors[EMBEDDING].T.contiguous().T
    head_twice = tensors["lm_head.weight"].repeat(2, 1)
    tensors["lm_head.weight"] = torch.nn.Parameter(head_twice[checkpoints.VOCAB :])
    path = folder / "pytorch_model.bin"
    torch.save({"state_dict": tensors, "epoch": 3}, path, _use_new_zipfile_serialization=zipped)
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
        (["model.onnx"], "holds ONNX weights; only config.json with safetensors or PyTorch .bin"),
        (["config.json", "tokenizer.json"], "has no weight files"),
        ([], "has no config.json"),
    ],
)
def test_other_kinds_of_folder_are_told_what_they_are(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_text("{}")
    assert message in refusal(tmp_path)


def test_integer_and_fp8_tensors_beside_the_weights_are_ignored(folder, tiny):
    others = {
        "steps": torch.ones(3).long(),
        "mask": torch.ones(5).bool(),
        "scales": torch.ones(7).to(torch.float8_e5m2),
    }
    edit_tensors(folder, lambda tensors: tensors | others)
    assert "ignored: mask, scales, steps" in loads_like(folder, tiny)
