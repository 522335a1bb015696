"""Checks of one back end against the reference. They serve the CPU, Triton's interpreter and real GPUs."""

from dataclasses import replace

import numpy
import torch

from shard_kernels.interface import Attention, Linear, Norm
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.page_table import Span, Spans
from shard_kernels.reference import ReferenceBackend
from shard_kernels.sampling import definition, trial
from shard_kernels.sampling.request import NO_TOKEN
from shard_kernels.transfer import upload_array
from shard_kernels.weights import FloatWeight
from tests.support.formats.schemes import SCHEMES

ATTENTION_CASES = {
    "grouped": {"heads": 9, "kv_heads": 3, "head_dim": 64},
    "one kv head": {"heads": 14, "kv_heads": 1, "head_dim": 24},
    "no groups, no rotary": {"heads": 2, "kv_heads": 2, "head_dim": 80, "rotated": 0},
    "window, partial rotary": {"heads": 4, "kv_heads": 2, "head_dim": 32, "window": 21, "rotated": 12},
    "softcap, head norms": {"heads": 4, "kv_heads": 2, "head_dim": 16, "softcap": 2.0, "norms": True},
}
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def reference_and_random(backend):
    torch.manual_seed(0)
    settings = backend.settings
    reference = ReferenceBackend(replace(settings, dtype=torch.float32, weight_dtype=torch.float32))
    return reference, lambda *shape: torch.randn(shape).to(settings.device, settings.dtype)


def begin(backend, spans):
    return backend.begin(Spans.of(spans, backend.settings.page_size, backend.settings.device))


def assert_close(result, expected, tolerance=None):
    scale = tolerance or _TOLERANCE[result.dtype]
    torch.testing.assert_close(
        result.float(), expected, atol=scale * max(1, float(expected.abs().max()) / 4), rtol=scale
    )


def check_linear(backend, stored, shapes=((1, 576, 64), (2, 37, 5), (7, 2100, 33), (131, 72, 70))):
    reference, random = reference_and_random(backend)
    for rows, inputs, outputs in shapes:
        # Cut out of wider matrices, as a rank's share is.
        first, second, third = ((random(outputs, inputs + 11) / inputs**0.5).to(stored)[:, 3:-8] for _ in range(3))
        biases = [random(outputs) for _ in range(3)]
        x = random(rows, inputs)
        uneven = [FloatWeight(first), FloatWeight(second[:3]), FloatWeight(third)]
        specs = [Linear(uneven, [biases[0], biases[1][:3], biases[2]])]
        specs += [Linear([FloatWeight(first)], biases[:1], name) for name in ("gelu", "relu")]
        specs.append(Linear([FloatWeight(first), FloatWeight(second)], (), "gelu_tanh", gated=True))
        specs.append(Linear([FloatWeight(first), FloatWeight(second)], biases[:2], "silu", gated=True))
        for spec in specs:
            assert_close(backend.linear(spec)(x), reference.linear(spec)(x.float()))


def check_packed(backend, name, row_counts=(1, 2, 7, 17, 131)):
    """Whole, cut between and inside groups, with scattered groups, and beside matrices of other forms."""
    reference, random = reference_and_random(backend)
    generator = torch.Generator().manual_seed(0)
    matrix = random_quantised(SCHEMES[name], 70, 832, generator)
    weights = [pack_whole(matrix, columns) for columns in (range(832), range(48, 130), range(21, 400))]
    if matrix.scheme.group and not matrix.scheme.block:
        weights.append(pack_whole(replace(matrix, groups=torch.randperm(832) // matrix.scheme.group)))
    others = [pack_whole(random_quantised(SCHEMES[other], 70, 832, generator)) for other in ("Q6_K", "int8")]
    floats = FloatWeight(random(70, 832))
    specs = [Linear([weight]) for weight in weights]
    specs.append(Linear([weights[0], others[0], weights[-1] if len(weights) > 3 else floats], [random(70)] * 3))
    specs += [Linear([other, weights[0]], (), "silu", gated=True) for other in (others[1], floats)]
    for spec in specs:
        product = backend.linear(spec)
        for rows in row_counts:
            x = _exact_in_8_bits(random(rows, spec.weights[0].inputs)) / 8
            assert_close(product(x), reference.linear(spec)(x.float()))

    indices = torch.tensor([69, 0, 33], device=backend.settings.device)
    for weight in (each.to(backend.settings.device) for each in weights[:2]):
        assert_close(backend.embedding(weight)(indices), weight.decode_rows(indices))


def _exact_in_8_bits(x):
    """Any few of them can be rounded without loss, so that a product which rounds them is held to the same error."""
    return x.round().clamp(-1, 1)


def check_norm(backend):
    reference, random = reference_and_random(backend)
    for rows, width, centered in ((1, 576, False), (11, 37, True), (3, 100, False)):
        spec = Norm(random(width), random(width) if centered else None, 1e-5, centered)
        for delta in (None, random(rows, width)):
            x = random(rows, width) + 2
            exact = x.to(torch.float32, copy=True)
            assert_close(backend.norm(spec)(x, delta), reference.norm(spec)(exact, delta))
            assert_close(x, exact)


def check_attention(backend, case, long=1100, tolerance=None):
    reference, random = reference_and_random(backend)
    options = dict(ATTENTION_CASES[case])
    dim = options["head_dim"]
    if rotated := options.pop("rotated", dim):
        angles = random(2 * long + 100, rotated // 2).float()
        options["rotary"] = torch.cat([angles.cos(), angles.sin()], dim=1)
    if options.pop("norms", False):
        options |= {name: Norm(random(dim), None, 1e-6, False) for name in ("query_norm", "key_norm")}
    spec = Attention(scale=dim**-0.5, **options)
    size = backend.settings.page_size
    each = -(-(long + 100) // size)
    tables = torch.randperm(4 * each).view(4, each).tolist()
    cached = [0] * 4
    ops = [(owner, owner.attention(spec)) for owner in (backend, reference)]
    for _, op in ops:
        op.allocate(4 * each)
    for lengths in ([long, 1, 16, 30], [1, 40, 1, 3], [1, 1, 1, 1], [4, 1, 2, 1]):
        spans = [
            Span(at, n, table[: -(-(at + n) // size)]) for at, n, table in zip(cached, lengths, tables, strict=True)
        ]
        cached = [span.start + span.length for span in spans]
        qkv = random(sum(lengths), spec.qkv_width)
        result, expected = (op(qkv.to(owner.settings.dtype, copy=True), begin(owner, spans)) for owner, op in ops)
        assert_close(result, expected, tolerance)


def check_stale_nan(backend):
    _, random = reference_and_random(backend)
    op = backend.attention(Attention(2, 1, 16, 0.25))
    op.allocate(2)
    op(random(16, 64) * torch.nan, begin(backend, [Span(0, 16, [0])]))
    assert op(random(4, 64), begin(backend, [Span(0, 3, [0]), Span(0, 1, [1])])).isfinite().all()
    assert op(random(2, 64), begin(backend, [Span(3, 1, [0]), Span(1, 1, [1])])).isfinite().all()


def check_sampling(backend, rows=90, vocab_sizes=(5, 64, 1031, 20_000)):
    """The very tokens of the definition: on any logits, on those that tie as 16-bit ones do, and on broken ones."""
    device = backend.settings.device
    for vocab_size in vocab_sizes:
        for ties in (False, True):
            logits, request = trial.make_trial(rows, vocab_size, device, seed=vocab_size)
            if ties:
                logits = (4 * logits).round() / 4
                request = replace(request, biases=None)
                request.rows["repetition_penalty"] = 2  # which rounds nothing, so that no tie is broken
            logits[:3, -1] = [numpy.nan, numpy.inf, -numpy.inf]
            logits[3] = -numpy.inf
            logits[5, 1:] = -numpy.inf
            expected = definition.choose_tokens(logits, request)
            assert [expected[row] for row in (0, 1, 3, 5)] == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 0]
            assert backend.choose_tokens(upload_array(logits, device), request).tolist() == expected, (vocab_size, ties)


def varlen_as_documented(query, key, value, first_rows, first_keys, max_q, max_k, *, scale, window_size, **options):
    assert (options["enable_gqa"], options["num_splits"], key.shape[1] % 256, window_size[1]) == (True, 1, 0, 0)
    assert {each.dtype for each in (first_rows, first_keys, options["seqused_k"], options["block_table"])} == {
        torch.int32
    }
    results = []
    for index, count in enumerate(options["seqused_k"].tolist()):
        own = query[first_rows[index] : first_rows[index + 1]]
        assert len(own) <= max_q
        assert count <= max_k
        cached = [each[options["block_table"][index]].flatten(0, 1)[:count].transpose(0, 1) for each in (key, value)]
        mask = torch.ones(len(own), count, dtype=torch.bool).tril(count - len(own))
        mask = mask.triu(count - len(own) - window_size[0]) if window_size[0] >= 0 else mask
        attend = torch.nn.functional.scaled_dot_product_attention
        results.append(attend(own.transpose(0, 1), *cached, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(results)
