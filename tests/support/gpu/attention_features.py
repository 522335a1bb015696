"""Checks of what attention can do beyond a Llama's, against the reference."""

from dataclasses import replace

import torch

from shard_kernels.interface import Attention, Norm
from shard_kernels.page_table import Span, Spans
from tests.support.kernels import assert_close, begin, reference_and_random

ALL_NORMS = ("query_norm", "key_norm", "value_norm")
FEATURES = {
    "rotary axes": {"heads": 4, "kv_heads": 2, "head_dim": 24, "rotated": 12, "rotary_axes": (0, 1, 2, 0, 1, 0)},
    "value norm, shared": {"heads": 2, "kv_heads": 1, "head_dim": 24, "norms": ALL_NORMS, "shared": True},
    "sinks": {"heads": 6, "kv_heads": 2, "head_dim": 16, "sinks": True},
    "sinks, window, softcap": {"heads": 2, "kv_heads": 2, "head_dim": 16, "sinks": True, "window": 9, "softcap": 2.0},
    "sees ahead": {"heads": 3, "kv_heads": 1, "head_dim": 16, "sees_ahead": True},
    "sees ahead, window, shared": {
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 16,
        "sees_ahead": True,
        "window": 21,
        "shared": True,
    },
    "latent": {"heads": 5, "kv_heads": 1, "head_dim": 48, "rotated": 8, "latent_dim": 40},
    "wide heads": {"heads": 2, "kv_heads": 1, "head_dim": 512, "norms": ALL_NORMS},
    "wide latent": {"heads": 2, "kv_heads": 1, "head_dim": 576, "rotated": 64, "latent_dim": 512},
}
_IMAGE_TOKENS = 23
_NAN_PAGE = 0


def check(backend, feature, long=600, most_rows=40):
    reference, random = reference_and_random(backend)
    options = dict(FEATURES[feature])
    is_shared = options.pop("shared", False)
    spec = _spec(options, random, positions=long + 100)
    queries_only = replace(spec, queries_only=True, key_norm=None, value_norm=None)
    size = backend.settings.page_size
    each = -(-(long + 100) // size)
    tables = (1 + torch.randperm(3 * each)).view(3, each).tolist()

    layers = []
    for owner in (backend, reference):
        op = owner.attention(spec)
        layers.append([op, op.share(queries_only)] if is_shared else [op])
        op.allocate(1 + 3 * each)
        nans = (random(size, spec.qkv_width) * torch.nan).to(owner.settings.dtype)
        op(nans, begin(owner, [Span(0, size, [_NAN_PAGE])]))

    cached = [0] * 3
    for lengths in ([long, 1, 30], [1, 1, 1], [most_rows, 3, 1]):
        layout = [Span(*fields) for fields in zip(cached, lengths, tables, strict=True)]
        spans = _with_images(
            Spans.of([_forgetting(span, spec, size) for span in layout], size, reference.settings.device)
        )
        cached = [span.start + span.length for span in layout]
        for layer_spec, op, reference_op in zip((spec, queries_only), *layers, strict=False):
            qkv = random(sum(lengths), layer_spec.qkv_width)
            expected = reference_op(qkv.to(torch.float32, copy=True), reference.begin(spans))
            assert_close(op(qkv, backend.begin(spans)), expected)


def _spec(options, random, positions):
    dim = options["head_dim"]
    angles = random(positions, options.pop("rotated", dim) // 2).float()
    norms = {name: Norm(random(dim), None, 1e-6, False) for name in options.pop("norms", ())}
    sinks = 3 + 2 * random(options["heads"]) if options.pop("sinks", False) else None
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    return Attention(scale=dim**-0.5, rotary=rotary, sinks=sinks, **norms, **options)


def _forgetting(span, spec, page_size):
    """The pages that have left the window now belong to a request that went wrong."""
    gone = max(0, span.start + 1 - spec.window) // page_size if spec.window else 0
    return span._replace(pages=[_NAN_PAGE] * gone + span.pages[gone:])


def _with_images(spans):
    """Every other run of positions is an image. One of them lies across each boundary between blocks or tiles."""
    positions = spans.positions
    runs = (positions + 5) // _IMAGE_TOKENS
    ends = ((runs + 1) * _IMAGE_TOKENS - 5).clip(max=(spans.starts + spans.lengths).repeat(spans.lengths))
    last_keys = positions + runs % 2 * (ends - 1 - positions)
    rotary_positions = [positions // 2, positions // 5, positions % 5]
    return Spans(
        spans.table, spans.seats, spans.starts, spans.lengths, rotary_positions=rotary_positions, last_keys=last_keys
    )
