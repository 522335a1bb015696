"""The cpu back end's products on the dot-product instructions, which round their inputs."""

from dataclasses import replace

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.cpu.backend import CpuBackend
from shard_kernels.cpu.isa import INSTRUCTION_SETS
from shard_kernels.interface import Attention, Linear
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.page_table import Span
from shard_kernels.reference import ReferenceBackend
from shard_kernels.weights import FloatWeight
from tests.kernels.test_backends import EXACT, ISAS
from tests.support import kernels
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu import packed_products

REFERENCE = ReferenceBackend(EXACT)


@pytest.fixture(params=ISAS)
def backend(request):
    torch.manual_seed(0)
    return CpuBackend(replace(EXACT, cpu_isa=request.param, rounds_activations=True))


def draw(scheme, outputs=70, inputs=832):
    if scheme == "bfloat16":
        return FloatWeight(torch.randn(outputs, inputs).bfloat16())
    return pack_whole(random_quantised(SCHEMES[scheme], outputs, inputs, torch.default_generator))


def relative_error(result, expected):
    return float((result - expected).norm() / expected.norm())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_products_are_exact_on_inputs_that_need_no_rounding(backend, scheme):
    kernels.check_packed(backend, scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_outlier_costs_only_its_neighbours_their_precision(backend, scheme):
    spec = Linear([draw(scheme)])
    x = torch.randn(9, 832)
    assert relative_error(backend.linear(spec)(x), REFERENCE.linear(spec)(x)) < 0.008
    x[:, :32] = 0
    outliers = torch.zeros_like(x)
    outliers[:, 5] = 300
    without_outliers = backend.linear(spec)(x + outliers) - REFERENCE.linear(spec)(outliers)
    assert relative_error(without_outliers, REFERENCE.linear(spec)(x)) < 0.008


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 576, 64), (2, 37, 5), (17, 4200, 33), (131, 72, 70)])
def test_a_bfloat16_product_is_exact_on_its_rounded_inputs(backend, rows, inputs, outputs):
    weights = [FloatWeight(torch.randn(outputs, inputs + 11).bfloat16()[:, 3:-8]) for _ in range(2)]
    spec = Linear(weights, [torch.randn(outputs)] * 2)
    x = torch.randn(rows, inputs)
    seen = x.bfloat16().float() if "avx512_bf16" in INSTRUCTION_SETS[backend.settings.cpu_isa].cpu_flags else x
    assert relative_error(backend.linear(spec)(x), REFERENCE.linear(spec)(seen)) < 1e-5


@pytest.mark.parametrize("scheme", ["bfloat16", *SCHEMES])
@pytest.mark.parametrize("rounds", [False, True])
def test_a_row_has_the_same_bits_in_any_batch(backend, scheme, rounds):
    backend = CpuBackend(replace(backend.settings, rounds_activations=rounds))
    product = backend.linear(Linear([draw(scheme, inputs=2100)]))
    x = torch.randn(260, 2100)
    expected = product(x).clone()
    for rows in (1, 2, 5, 6, 7, 12, 13, 19, 67, 241):
        assert torch.equal(product(x[9 : 9 + rows]), expected[9 : 9 + rows]), rows


@pytest.mark.parametrize("scheme", ["bfloat16", "int4", "Q2_K"])
def test_rounding_hides_no_broken_input_and_breaks_no_small_one(backend, scheme):
    x = torch.randn(5, 832)
    x[0, 77] = torch.nan
    x[1, 3] = -torch.inf
    x[2] = 0
    x[3] *= 1e-39
    finite = backend.linear(Linear([draw(scheme)]))(x).isfinite()
    assert not finite[:2].any()
    assert finite[2:].all()


@pytest.mark.parametrize("case", kernels.ATTENTION_CASES)
def test_attention(backend, case):
    kernels.check_attention(backend, case, tolerance=0.02)


@pytest.mark.parametrize("magnitude", [0, 1e-12, 1, 1e4])
@pytest.mark.parametrize("shape", ["even", "in one dimension"])
def test_attention_on_aligned_vectors_overflows_no_sum(backend, magnitude, shape):
    spec = Attention(2, 1, 256, 1 / 256)
    head = torch.ones(256) if shape == "even" else torch.eye(256)[3] * 16
    qkv = torch.cat([head, -head, head, head * magnitude]).repeat(600, 1)
    qkv[1::2, 512:] *= 0.5
    results = []
    for owner in (backend, REFERENCE):
        attention = owner.attention(spec)
        attention.allocate(38)
        results.append(attention(qkv.clone(), kernels.begin(owner, [Span(0, 600, range(38))])))
    torch.testing.assert_close(*results, rtol=0.01, atol=0)


@pytest.mark.parametrize("part", ["query", "key", "value"])
def test_a_rounded_cache_hides_no_nan(backend, part):
    attention = backend.attention(Attention(1, 1, 16, 0.25))
    attention.allocate(1)
    qkv = torch.randn(5, 3, 16)
    qkv[4, ("query", "key", "value").index(part), 7] = torch.nan
    assert attention(qkv.flatten(1), kernels.begin(backend, [Span(0, 5, [0])]))[4].isnan().any()


def test_fp8_is_decoded_exactly(backend):
    packed_products.check_every_fp8_code(backend)


def test_a_dead_requests_nan_does_not_reach_the_next_owner_of_its_page(backend):
    kernels.check_stale_nan(backend)


@pytest.mark.parametrize("window", [0, 300])
def test_attention_has_the_same_bits_in_any_chunks(backend, window):
    spec = Attention(6, 2, 24, 0.2, window)
    qkv = torch.randn(700, spec.qkv_width)

    def in_chunks(size):
        attention = backend.attention(spec)
        attention.allocate(44)
        results = []
        for start in range(0, len(qkv), size):
            chunk = qkv[start : start + size].clone()
            results.append(attention(chunk, kernels.begin(backend, [Span(start, len(chunk), range(44))])).clone())
        return torch.cat(results)

    whole = in_chunks(700)
    assert all(torch.equal(in_chunks(size), whole) for size in (1, 7, 255))


def test_the_self_test_passes_for_every_scheme(backend):
    used = self_test.KernelsUsed([Attention(4, 2, 64, 0.125)], ["silu"], SCHEMES.values())
    self_test.self_test("cpu", backend.settings, used)


def test_rounding_does_not_blunt_the_self_test(backend, monkeypatch):
    describe = CpuBackend._matrix

    def slightly_off(backend, weight, bias):
        return describe(backend, replace(weight, scales=weight.scales * 1.01), bias)

    monkeypatch.setattr(CpuBackend, "_matrix", slightly_off)
    with pytest.raises(self_test.SelfTestError, match="a product of 1 rows with 4-bit weights"):
        self_test.self_test("cpu", backend.settings, self_test.KernelsUsed([], [], [SCHEMES["int4"]]))


def test_an_embedding_refuses_a_row_that_it_lacks(backend):
    for index in (-1, 70):
        with pytest.raises(IndexError):
            backend.embedding(draw("int4"))(torch.tensor([3, index]))
