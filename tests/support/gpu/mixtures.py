"""Checks of routers and experts against the reference. They serve torch, Triton's interpreter and real GPUs."""

from dataclasses import replace

import torch

from shard_kernels.experts import trial
from shard_kernels.experts.definition import Choices, Expert, Experts, Router
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.weights import FloatWeight
from tests.support.formats.schemes import SCHEMES
from tests.support.kernels import reference_and_random

SOME = torch.empty(0)
ROUTERS = {
    "like Qwen3": Router(torch.empty(128, 0), 8),
    "few, biased, unnormalised": Router(torch.empty(5, 0), 3, bias=SOME, renormalizes=False, scales=SOME),
    "like DeepSeek": Router(torch.empty(256, 0), 8, None, "sigmoid", SOME, groups=8, top_groups=4, scales=SOME),
    "uneven groups": Router(torch.empty(15, 0), 6, None, "sigmoid", SOME, groups=3, top_groups=2),
    "one of one": Router(torch.empty(1, 0), 1),
}
ROWS_OF_EACH_PATH = (1, 7, 90)
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check_router(backend, name, rows=20):
    reference, random = reference_and_random(backend)
    spec = trial.random_router(ROUTERS[name], 72, torch.Generator().manual_seed(0))
    device = backend.settings.device
    x = trial.rows_without_near_ties(spec, random(rows, 72).cpu()).to(device)
    assert len(x) >= rows // 4
    torch.testing.assert_close(backend.router(spec)(x), reference.router(spec)(x))

    level = replace(spec, bias=None, choice_bias=None)
    x[0] = 0  # every expert ties
    x[1] = torch.nan
    tied, broken = backend.router(level)(x[:2]).experts.tolist()
    assert tied == list(range(spec.top_k))
    assert len(set(broken) & set(range(len(spec.weight)))) == spec.top_k


def assert_mixes(backend, experts, activation="silu", all_rows=ROWS_OF_EACH_PATH):
    """An expert that is never chosen is put first. It has NaN for weights, or for scales."""
    reference, random = reference_and_random(backend)
    settings = backend.settings
    spec = Experts([replace(experts[0], down=_ruined(experts[0].down)), *experts], activation, top_k=2)
    mix, expected_mix = backend.experts(spec), reference.experts(spec)
    for rows in all_rows:
        x = random(rows, experts[0].gate.inputs)
        chosen, weights = trial.random_choices(rows, len(experts), 2, torch.Generator().manual_seed(rows))
        choices = Choices(1 + chosen.to(settings.device), weights.to(settings.device))
        expected = expected_mix(x.float(), choices)
        result = mix(x, choices)
        assert (result.dtype, result.shape) == (settings.dtype, expected.shape)
        error = (result - expected).abs().max() / expected.abs().max()
        assert error < _TOLERANCE[settings.coarsest_dtype], (rows, error)


def _ruined(weight):
    if isinstance(weight, FloatWeight):
        return FloatWeight(weight.values * torch.nan)
    name = "scales" if weight.row_scales is None else "row_scales"
    return weight.with_tensors({name: weight.tensors[name] * torch.nan})


def random_experts(schemes, *, has_biases=False):
    """The sizes leave a remainder in every tile, panel and group."""
    return trial.random_experts(schemes, 150, 70, torch.Generator().manual_seed(0), has_biases=has_biases)


def check_floats(backend):
    assert_mixes(backend, random_experts([None] * 4, has_biases=True), "clamped_swiglu")
    transposed = [replace(each, up=FloatWeight(each.up.values.T.contiguous().T)) for each in random_experts([None] * 3)]
    assert_mixes(backend, transposed, "gelu_tanh", all_rows=[3])


def check_scheme(backend, scheme, all_rows=ROWS_OF_EACH_PATH):
    assert_mixes(backend, random_experts([scheme] * 3, has_biases=scheme.has_row_scales), all_rows=all_rows)


def check_mixed_forms(backend, all_rows=ROWS_OF_EACH_PATH):
    """Experts that differ, an expert whose own matrices differ, and inputs in an order of each matrix's own."""
    generator = torch.Generator().manual_seed(0)

    def scattered(outputs, inputs):
        matrix = random_quantised(replace(SCHEMES["zeros"], group=32), outputs, 192, generator)
        groups = torch.randperm(192, generator=generator) // 32
        return pack_whole(replace(matrix, scales=matrix.scales / 8, groups=groups), range(inputs))

    floats, int4 = random_experts([None, SCHEMES["int4"]], has_biases=True)
    in_orders = [Expert(scattered(70, 150), scattered(70, 150), scattered(150, 70)) for _ in range(2)]
    assert_mixes(backend, [floats, replace(int4, up=floats.up), *in_orders], all_rows=all_rows)
