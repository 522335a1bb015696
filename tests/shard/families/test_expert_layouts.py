"""Experts load whether each has tensors of its own or a layer's are stacked, in floats and quantised."""

import pytest
import torch

from tests.support import checkpoints, oracle
from tests.support.families import tiny
from tests.support.local import Local, preflight
from tests.support.ranks import local_ranks

STACKS = ("experts.gate_up_proj", "experts.down_proj")


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    folder = tiny.make(tmp_path_factory.mktemp("stacked"), "qwen3_moe", stacked=True)
    assert "model.layers.0.mlp.experts.gate_up_proj" in checkpoints.load_file(folder / "model.safetensors")
    return folder


def transposed(tensors):
    """As Qwen3-VL's are published."""
    return {name: each.mT if ".experts." in name else each for name, each in tensors.items()}


def in_fp8(stacked, tmp_path, block):
    """Returns the checkpoint, with a scale for each square block of the stacked matrices, and its float twin."""
    codes = {}
    floats = {}
    for name, tensor in checkpoints.load_file(stacked / "model.safetensors").items():
        codes[name] = floats[name] = tensor
        if name.endswith(STACKS):
            experts, outputs, inputs = tensor.shape
            scales = torch.rand(experts, -(-outputs // block), -(-inputs // block)) / 100 + 0.002
            spread = scales.repeat_interleave(block, 1).repeat_interleave(block, 2)[:, :outputs, :inputs]
            codes[name] = (tensor / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            codes[f"{name}_scale_inv"] = scales
            floats[name] = codes[name].float() * spread
    folder = checkpoints.edit_tensors(checkpoints.copy(stacked, tmp_path / "fp8"), lambda _: codes)
    settings = {"quant_method": "fp8", "weight_block_size": [block, block]}
    checkpoints.edit_json(folder / "config.json", quantization_config=settings)
    return folder, checkpoints.edit_tensors(checkpoints.copy(stacked, tmp_path / "twin"), lambda _: floats)


@pytest.mark.parametrize("change", [dict, transposed])
def test_stacked_floats(stacked, tmp_path, monkeypatch, change):
    folder = checkpoints.edit_tensors(checkpoints.copy(stacked, tmp_path), change)
    oracle.assert_logits(stacked, local_ranks(folder, 2, monkeypatch))


@pytest.mark.parametrize("change", [dict, transposed])
def test_stacked_fp8(stacked, tmp_path, monkeypatch, change):
    folder, twin = in_fp8(stacked, tmp_path, block=32)
    oracle.assert_logits(twin, local_ranks(checkpoints.edit_tensors(folder, change), 2, monkeypatch))


def test_a_block_of_scales_that_straddles_gate_and_up_is_refused(tmp_path):
    stacked = tiny.make(tmp_path / "floats", "qwen3_moe", stacked=True, moe_intermediate_size=96)
    folder, _ = in_fp8(stacked, tmp_path, block=128)
    assert "gate_proj.weight_scale_inv has shape [2, 1]" in " ".join(preflight(folder).problems)


def test_missing_experts_are_named_once(family, tmp_path):
    def drop(tensors):
        return {name: each for name, each in tensors.items() if not name.endswith("up_proj.weight") or ".1." in name}

    (problem,) = preflight(checkpoints.edit_tensors(checkpoints.copy(family("qwen3_moe"), tmp_path), drop)).problems
    assert problem.startswith("tensor model.layers.{0,2}.mlp.experts.{0,2-5}.up_proj.weight is missing")


def test_only_the_chosen_experts_are_read(family, tmp_path):
    """The last group of experts is never chosen, so what its weights hold cannot matter."""

    def shun(tensors, weight):
        for name, tensor in tensors.items():
            if name.endswith("e_score_correction_bias"):
                tensor[9:] = -100
            elif any(f".experts.{index}." in name for index in range(9, 12)):
                tensor.fill_(weight)
        return tensors

    source = family("deepseek_v3")
    zeros = checkpoints.edit_tensors(checkpoints.copy(source, tmp_path / "zeros"), lambda each: shun(each, 0))
    nans = checkpoints.edit_tensors(checkpoints.copy(source, tmp_path / "nans"), lambda each: shun(each, torch.nan))
    oracle.assert_logits(zeros, [Local(nans)])


@pytest.mark.parametrize("name", tiny.cases("gemma4_e4b", "qwen3_5_moe"))
def test_rounding_weights_that_int8_holds_exactly_changes_nothing(family, tmp_path, monkeypatch, name):
    def on_a_grid(matrix):
        """Each stretch of a row or a column has a weight at the end of the grid, so all groups get the same scale."""
        levels = (matrix * 256).round().clamp(-127, 127)
        rows, columns = (torch.arange(size) for size in matrix.shape[-2:])
        is_extreme = (rows[:, None] + columns) % 8 == 0
        return torch.where(is_extreme, torch.full_like(levels, 127).copysign(levels), levels) / 256

    def change(tensors):
        return {key: on_a_grid(each) if each.ndim > 1 else each for key, each in tensors.items()}

    folder = checkpoints.edit_tensors(checkpoints.copy(family(name), tmp_path), change)
    ranks = local_ranks(folder, 2, monkeypatch, {"model.quantize": "int8"})
    assert ranks[0].plan.replicas[0].quantised
    oracle.assert_logits(folder, ranks)
