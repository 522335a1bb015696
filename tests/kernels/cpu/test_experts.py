"""The C++ router and grouped products, against the reference."""

from ctypes import addressof, c_uint64
from dataclasses import replace

import pytest
import torch

from shard_kernels.experts.definition import Choices, Expert, Experts, Router
from shard_kernels.interface import Linear
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.reference import ReferenceBackend
from shard_kernels.weights import FloatWeight
from tests.kernels.test_backends import EXACT
from tests.support.formats.schemes import SCHEMES

REFERENCE = ReferenceBackend(EXACT)
FLOATS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
FORMS = [*FLOATS, *SCHEMES]
HIDDEN = 200
SIZE = 72
ROUTERS = {
    "softmax": {},
    "softmax, not renormalised": {"renormalizes": False, "bias": True},
    "scaled": {"scales": True},
    "sigmoid": {"scoring": "sigmoid", "choice_bias": True},
    "groups": {"scoring": "sigmoid", "choice_bias": True, "scales": True, "groups": 7, "top_groups": 3},
}


def draw_matrix(form, outputs, inputs):
    if form in FLOATS:  # cut out of a wider matrix, as a rank's share is
        return FloatWeight((torch.randn(outputs, inputs + 11) / inputs**0.5).to(FLOATS[form])[:, 3:-8])
    return pack_whole(random_quantised(SCHEMES[form], outputs, 256, torch.default_generator), range(inputs))


def draw_expert(gate, up, down, *, biased=False):
    biases = [torch.randn(SIZE), torch.randn(SIZE), torch.randn(HIDDEN)] if biased else []
    matrices = [draw_matrix(gate, SIZE, HIDDEN), draw_matrix(up, SIZE, HIDDEN), draw_matrix(down, HIDDEN, SIZE)]
    return Expert(*matrices, *biases)


def mixed_experts(activation="silu"):
    """Every form, both with a gate of its own form and with one of another."""
    alike = [draw_expert(form, form, form) for form in FORMS]
    unlike = [draw_expert(FORMS[at - 1], FORMS[at], FORMS[at - 2], biased=True) for at in range(len(FORMS))]
    return Experts(alike + unlike, activation, top_k=3)


def draw_choices(rows, spec):
    """Uneven, so that one expert has nearly all rows and others have one or none."""
    odds = torch.rand(len(spec.experts)) ** 3
    odds[torch.randint(len(odds), ())] = 100
    return Choices(odds.expand(rows, -1).multinomial(spec.top_k).int(), torch.randn(rows, spec.top_k))


def draw_router(case, count=42):
    options = {name: torch.randn(count) / 4 if value is True else value for name, value in ROUTERS[case].items()}
    return Router((torch.randn(count, HIDDEN) / HIDDEN**0.5).bfloat16(), top_k=5, **options)


def assert_rows_close(result, expected, tolerance):
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


@pytest.mark.parametrize(("activation", "parts"), [("sigmoid", 1), ("sigmoid", 2), ("clamped_swiglu", 2)])
def test_activations(create_backend, activation, parts):
    spec = Linear([draw_matrix("float32", SIZE, HIDDEN) for _ in range(parts)], (), activation, gated=parts == 2)
    x = torch.randn(9, HIDDEN) * 8  # past the limits on both sides
    x[0, 0] = torch.nan
    result = create_backend().linear(spec)(x)
    torch.testing.assert_close(result, REFERENCE.linear(spec)(x), atol=2e-4, rtol=2e-4, equal_nan=True)


@pytest.mark.parametrize("case", ROUTERS)
def test_a_router_matches_the_definition_even_where_activations_are_rounded(create_backend, case):
    spec = draw_router(case)
    route = create_backend(rounds=True, threads=2).router(spec)
    x = torch.randn(50, HIDDEN)
    x[7] = 0  # without biases, all experts tie
    experts, weights = (each.clone() for each in route(x))
    torch.testing.assert_close(Choices(experts, weights), REFERENCE.router(spec)(x))
    for rows in (slice(3, 4), slice(20, 29)):
        torch.testing.assert_close(route(x[rows]), Choices(experts[rows], weights[rows]), atol=0, rtol=0)


@pytest.mark.parametrize("case", ROUTERS)
def test_broken_logits_choose_experts_that_exist(create_backend, case):
    x = torch.randn(3, HIDDEN)
    x[:, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    experts, weights = create_backend().router(draw_router(case))(x)
    assert all(len(set(row) & set(range(42))) == 5 for row in experts.tolist())
    assert weights[0].isnan().all()


@pytest.mark.parametrize("change", [{"top_k": 43}, {"top_k": 0}, {"groups": 4}, {"groups": 42}])
def test_an_impossible_router_is_refused(create_backend, change):
    with pytest.raises(ValueError, match="42 experts"):
        create_backend().router(replace(draw_router("softmax"), **change))


@pytest.mark.parametrize("activation", ["silu", "clamped_swiglu"])
def test_experts_of_every_form(create_backend, activation):
    spec = mixed_experts(activation)
    mix = create_backend(threads=2).experts(spec)
    reference = REFERENCE.experts(spec)
    for rows in (1, 2, 9, 300):
        x = torch.randn(rows, HIDDEN)
        choices = draw_choices(rows, spec)
        assert_rows_close(mix(x, choices), reference(x, choices), 2e-4)


@pytest.mark.parametrize("rounds", [False, True])
def test_each_expert_gives_the_bits_of_its_plain_products(create_backend, rounds):
    spec = replace(mixed_experts(), top_k=1)
    backend = create_backend(rounds=rounds)
    x = torch.randn(len(spec.experts), HIDDEN)
    results = backend.experts(spec)(x, Choices(torch.arange(len(x)).int()[:, None], torch.ones(len(x), 1)))
    for each, row, result in zip(spec.experts, x, results, strict=True):
        biases = [] if each.down_bias is None else [each.gate_bias, each.up_bias, each.down_bias]
        up = backend.linear(Linear([each.gate, each.up], biases[:2], "silu", gated=True))
        down = backend.linear(Linear([each.down], biases[2:]))
        assert torch.equal(down(up(row[None]))[0], result)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_mixtures_row_has_the_same_bits_in_any_batch_and_with_any_threads(create_backend, rounds):
    spec = mixed_experts()
    x = torch.randn(300, HIDDEN)
    experts, weights = draw_choices(300, spec)
    expected = create_backend(rounds=rounds).experts(spec)(x, Choices(experts, weights))
    mix = create_backend(rounds=rounds, threads=3).experts(spec)
    alone = [slice(row, row + 1) for row in range(60)]
    for rows in [*alone, *(slice(9, 9 + count) for count in (2, 7, 13, 67, 250))]:
        assert torch.equal(mix(x[rows], Choices(experts[rows], weights[rows])), expected[rows]), rows


def test_only_chosen_experts_count_and_missing_ones_are_refused(create_backend):
    broken = FloatWeight(torch.full((SIZE, HIDDEN), torch.nan))
    good = draw_expert("bfloat16", "bfloat16", "bfloat16")
    mix = create_backend().experts(Experts([replace(good, up=broken), good], "silu", top_k=1))
    x = torch.randn(1, HIDDEN)
    assert mix(x, Choices(torch.tensor([[1]]).int(), torch.ones(1, 1))).isfinite().all()
    for index in (-1, 2):
        with pytest.raises(IndexError, match="2 experts"):
            mix(x, Choices(torch.tensor([[index]]).int(), torch.ones(1, 1)))


def test_a_mixture_shows_progress_for_each_expert(create_backend):
    progress = c_uint64()
    spec = Experts([draw_expert("int4", "int4", "int4")] * 8, "silu", top_k=8)
    mix = create_backend(progress_address=addressof(progress)).experts(spec)
    mix(torch.randn(1, HIDDEN), draw_choices(1, spec))
    assert progress.value >= 8


@pytest.mark.parametrize("stored", [*FLOATS.values(), torch.float64])
@pytest.mark.parametrize("transposed", [False, True])
def test_head_linear(create_backend, stored, transposed):
    weights = torch.randn(5, 90, 41).to(stored)[:, 7:77]
    weights = weights.mT if transposed else weights
    x = torch.randn(260, 5 * weights.shape[2] + 3)[:, 3:]
    expected = create_backend().head_linear(weights)(x)
    assert_rows_close(expected, REFERENCE.head_linear(weights)(x.contiguous()), 1e-5)
    product = create_backend(threads=3).head_linear(weights)
    for rows in (1, 2, 7, 13):
        assert torch.equal(product(x[9 : 9 + rows]), expected[9 : 9 + rows])
