"""The C++ kernels for the rarer kinds of attention and for Gated DeltaNet, against the reference."""

from dataclasses import replace

import numpy
import pytest
import torch

from shard_kernels.cpu.native import PAGE
from shard_kernels.interface import Attention, DeltaNet, Norm
from shard_kernels.page_table import PageTable, Spans
from shard_kernels.reference import ReferenceBackend
from tests.kernels.test_backends import EXACT

REFERENCE = ReferenceBackend(EXACT)
TOKENS = 300  # more than a block of keys
PAGES = -(-TOKENS // PAGE)
IMAGES = (range(20, 61), range(240, 270))  # whose tokens see each other
CHUNKS = (1, 2, 7, 10, 41, 1, 1, 170, 37, *[1] * 30)  # none ends inside an image
ATTENTIONS = {
    "axes": {"rotary_axes": (0, 1, 2, 0, 1, 2, 0, 0)},
    "value norm": {"norms": ("query_norm", "key_norm", "value_norm")},
    "query norm alone": {"norms": ("query_norm",)},
    "sinks": {"sinks": True},
    "sinks, window": {"sinks": True, "window": 21},
    "sees ahead": {"sees_ahead": True},
    "sees ahead, window": {"sees_ahead": True, "window": 21},
    "wide heads": {"head_dim": 576, "heads": 2, "kv_heads": 1},
    "latent": {"head_dim": 576, "latent_dim": 512, "heads": 7, "kv_heads": 1},
    "latent, many heads": {"head_dim": 56, "latent_dim": 38, "heads": 65, "kv_heads": 1},
    "latent, odd": {"head_dim": 38, "latent_dim": 21},
    "latent, window": {"head_dim": 48, "latent_dim": 32, "window": 40},
}
# Key heads, value heads, their dimensions, and taps.
DELTA_NETS = [(2, 4, 128, 128, 4), (2, 6, 13, 37, 4), (3, 3, 20, 5, 2), (1, 2, 8, 16, 1)]


def draw_norm(width):
    return Norm(1 + torch.randn(width) / 4, None, 1e-6, centered=False)


def draw_attention(case):
    options = {"heads": 6, "kv_heads": 2, "head_dim": 24} | ATTENTIONS[case]
    options |= {name: draw_norm(options["head_dim"]) for name in options.pop("norms", ())}
    if "sinks" in options:
        options["sinks"] = torch.tensor([-torch.inf, -3, 0, 2, 5, 100])
    angles = torch.randn(TOKENS, 8)
    return Attention(scale=options["head_dim"] ** -0.5, rotary=torch.cat([angles.cos(), angles.sin()], 1), **options)


def spans_of(start, length, window=0):
    """Of a sequence in the second seat. The pages before its window have gone to the owner of page `PAGES`."""
    table = PageTable(2, PAGES, PAGE, torch.device("cpu"))
    table.host[1] = numpy.arange(PAGES)[::-1]
    if window:
        table.host[1, : max(0, start + 1 - window) // PAGE] = PAGES
    positions = numpy.arange(start, start + length)
    last_keys = [next((image[-1] for image in IMAGES if at in image), at) for at in positions.tolist()]
    rotary_positions = [positions, positions // 2, positions % 7]
    return Spans(table, [1], [start], [length], rotary_positions=rotary_positions, last_keys=last_keys)


def attend_in_chunks(backend, spec, qkv, chunks):
    """Every page has had an owner who left NaN there."""
    attention = backend.attention(spec)
    attention.allocate(PAGES + 1)
    table = PageTable(PAGES + 1, 1, PAGE, torch.device("cpu"))
    table.host[:, 0] = range(PAGES + 1)
    owners = Spans(table, range(PAGES + 1), [0] * (PAGES + 1), [PAGE] * (PAGES + 1))
    attention(torch.full(((PAGES + 1) * PAGE, spec.qkv_width), torch.nan), backend.begin(owners))

    results = []
    start = 0
    for chunk in qkv.split(chunks):
        results.append(attention(chunk.clone(), backend.begin(spans_of(start, len(chunk), spec.window))).clone())
        start += len(chunk)
    return torch.cat(results)


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_matches_the_reference_with_the_same_bits_in_any_chunks(create_backend, case):
    spec = draw_attention(case)
    qkv = torch.randn(TOKENS, spec.qkv_width)
    expected = attend_in_chunks(REFERENCE, spec, qkv, TOKENS)
    for rounds, tolerance in ((False, 2e-5), (True, 0.03)):
        whole = attend_in_chunks(create_backend(rounds=rounds), spec, qkv, TOKENS)
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
        assert torch.equal(attend_in_chunks(create_backend(rounds=rounds, threads=3), spec, qkv, CHUNKS), whole)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_latent_is_cached_once(create_backend, rounds):
    backend = create_backend(rounds=rounds)
    spec = draw_attention("latent")
    latent, expanded = (backend.attention(each) for each in (spec, replace(spec, latent_dim=0)))
    assert 2 * backend.library.sk_page_words(latent._address) == backend.library.sk_page_words(expanded._address)


@pytest.mark.parametrize(("rounds", "tolerance"), [(False, 2e-5), (True, 0.03)])
def test_a_layer_reads_whatever_cache_its_source_has(create_backend, rounds, tolerance):
    spec = draw_attention("value norm")
    reading = replace(spec, heads=4, queries_only=True, query_norm=draw_norm(24), key_norm=None, value_norm=None)
    layers = []
    for backend in (create_backend(rounds=rounds), REFERENCE):
        source = backend.attention(spec)
        layers.append((backend, source, source.share(reading)))
    for _ in range(2):
        for _, source, _ in layers:
            source.allocate(PAGES)
        for start, length in ((0, 40), (40, 1)):
            qkv = torch.randn(length, spec.qkv_width)
            queries = torch.randn(length, reading.qkv_width)
            results = []
            for backend, source, reader in layers:
                metadata = backend.begin(spans_of(start, length))
                source(qkv.clone(), metadata)
                results.append(reader(queries.clone(), metadata))
            torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_attention_that_would_read_outside_its_memory_is_refused(create_backend):
    spec = draw_attention("axes")
    with pytest.raises(ValueError, match="3 axes do not fit 8 rotated pairs"):
        create_backend().attention(replace(spec, rotary_axes=(0, 1, 2)))
    with pytest.raises(ValueError, match="same number and size of KV heads"):
        create_backend().attention(spec).share(replace(spec, kv_heads=3, queries_only=True))


def draw_delta_net(key_heads, value_heads, key_dim, value_dim, taps):
    convolution = torch.randn(2 * key_heads * key_dim + value_heads * value_dim, taps).bfloat16()
    decay_rates = torch.logspace(-2, 2, value_heads)  # from a long memory to none
    step_biases = torch.randn(value_heads)
    return DeltaNet(
        key_heads, value_heads, key_dim, value_dim, convolution, decay_rates, step_biases, draw_norm(value_dim)
    )


def draw_inputs(spec, rows):
    return torch.randn(rows, spec.channels), torch.randn(rows, spec.value_width + 2 * spec.value_heads)


def with_stale_states(backend, spec):
    layer = backend.delta_net(spec)
    layer.allocate(4)
    layer.states.fill_(torch.nan)
    return layer


def begin(backend, starts, lengths, slots):
    table = PageTable(len(slots), PAGES, PAGE, torch.device("cpu"))
    return backend.begin(Spans(table, range(len(slots)), starts, lengths, state_slots=slots))


@pytest.mark.parametrize("shape", DELTA_NETS)
def test_delta_net_matches_the_definition_in_results_and_states(create_backend, shape):
    spec = draw_delta_net(*shape)
    layers = [(backend, with_stale_states(backend, spec)) for backend in (create_backend(threads=2), REFERENCE)]
    starts = numpy.zeros(3, numpy.int64)
    for lengths in ([70, 1, 2], [1, 1, 1], [2, 9, 1]):
        qkv, gates = draw_inputs(spec, sum(lengths))
        results = [layer(qkv.clone(), gates.clone(), begin(each, starts, lengths, [3, 0, 2])) for each, layer in layers]
        torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)
        torch.testing.assert_close(*(layer.states for _, layer in layers), equal_nan=True)
        starts += lengths


@pytest.mark.parametrize("shape", DELTA_NETS)
def test_delta_net_has_the_same_bits_in_any_chunks_and_batch(create_backend, shape):
    spec = draw_delta_net(*shape)
    qkv, gates = draw_inputs(spec, TOKENS)
    backend = create_backend()
    alone = with_stale_states(backend, spec)
    expected = alone(qkv.clone(), gates.clone(), begin(backend, [0], [TOKENS], [0]))

    backend = create_backend(threads=3)
    layer = with_stale_states(backend, spec)
    start = 0
    for length in CHUNKS:
        rows = slice(start, start + length)
        inputs = [torch.cat([other, own[rows]]) for other, own in zip(draw_inputs(spec, 2), (qkv, gates), strict=True)]
        assert torch.equal(layer(*inputs, begin(backend, [0, start], [2, length], [0, 1]))[2:], expected[rows])
        start += length
    assert torch.equal(layer.states[1], alone.states[0])
