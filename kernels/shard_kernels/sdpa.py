"""Attention through torch's scaled_dot_product_attention, on CUDA and CPU alike.

Three things keep SDPA on its fused kernels and right: the query heads of a KV head are folded into the query
axis (`enable_gqa` with a mask falls back to the quadratic path), the mask is explicit (`is_causal` aligns
top-left, which is wrong behind a cache), and padding repeats a sequence's own slot (a mask does not hide NaN).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from shard_kernels.eager import EagerAttention, EagerBackend, EagerStep, visible
from shard_kernels.interface import Attention, AttentionOp, BackendSettings, Span

_MAX_GATHERED = 1 << 16  # cached tokens copied out for one call
_MAX_QUERIES = 256  # tokens of one sequence in one call, which bounds the mask
_ALIGN = 16  # the memory-efficient kernel wants mask rows aligned
_SOFTCAP_KEYS = 1024


@dataclass(frozen=True)
class _Piece:
    sequence: int
    row: int
    start: int
    length: int
    oldest: int

    @property
    def keys(self) -> int:
        return self.start + self.length - self.oldest


@dataclass(frozen=True)
class _Call:
    """Pieces with equally many queries, padded to the same number of keys."""

    rows: Tensor  # [pieces, queries]
    slots: Tensor  # [pieces, keys]
    allowed: Tensor  # [pieces, queries, keys]

    def mask(self, group: int, dtype: torch.dtype) -> Tensor:
        """To be added to the scores. Made anew for each layer, since all of a step's at once can take gigabytes."""
        added = torch.full_like(self.allowed, -torch.inf, dtype=dtype).masked_fill_(self.allowed, 0)
        return added[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3).contiguous()


class _SdpaStep(EagerStep):
    def __init__(self, spans: Sequence[Span], settings: BackendSettings) -> None:
        super().__init__(spans, settings)
        self._calls: dict[int, list[_Call]] = {}

    def calls(self, window: int) -> list[_Call]:
        if window not in self._calls:
            self._calls[window] = [self._call(each, window) for each in self._buckets(window)]
        return self._calls[window]

    def _buckets(self, window: int) -> Iterator[list[_Piece]]:
        """Batches pieces of similar length, so that padding at most doubles the work."""
        pieces = []
        for index, span in enumerate(self.spans):
            for offset in range(0, span.length, _MAX_QUERIES):
                start, length = span.start + offset, min(_MAX_QUERIES, span.length - offset)
                oldest = max(0, start + 1 - window) if window else 0
                pieces.append(_Piece(index, self.first_rows[index] + offset, start, length, oldest))
        bucket: list[_Piece] = []
        for piece in sorted(pieces, key=lambda each: (each.length, -each.keys)):
            if bucket and not (
                piece.length == 1
                and bucket[0].keys <= max(2 * piece.keys, 256)
                and (len(bucket) + 1) * bucket[0].keys <= _MAX_GATHERED
            ):
                yield bucket
                bucket = []
            bucket.append(piece)
        yield bucket

    def _call(self, pieces: list[_Piece], window: int) -> _Call:
        facts = self.integers([[each.sequence, each.row, each.start, each.oldest] for each in pieces])
        sequence, row, start, oldest = facts[:, :, None].unbind(1)
        offsets = torch.arange(pieces[0].length, device=facts.device)
        queries = start + offsets
        keys = oldest + torch.arange(pieces[0].keys + -pieces[0].keys % _ALIGN, device=facts.device)
        allowed = visible(queries[:, :, None], keys[:, None], window)
        return _Call(row + offsets, self.slots_of(sequence, keys.minimum(queries[:, -1:])), allowed)


class SdpaBackend(EagerBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _SdpaAttention(self, spec)

    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> _SdpaStep:
        return _SdpaStep(spans, self.settings)


class _SdpaAttention(EagerAttention):
    def attend(self, queries: Tensor, step: _SdpaStep) -> Tensor:
        spec = self.spec
        group = spec.heads // spec.kv_heads
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        for call in step.calls(spec.window):
            mask = call.mask(group, queries.dtype)
            folded = torch.unflatten(queries[call.rows], 2, (spec.kv_heads, group)).transpose(1, 2).flatten(2, 3)
            keys, values = self.keys[call.slots].transpose(1, 2), self.values[call.slots].transpose(1, 2)
            if spec.softcap:
                result = _softcapped(folded, keys, values, mask, spec)
            else:
                result = scaled_dot_product_attention(folded, keys, values, mask, scale=spec.scale)
            out[call.rows] = torch.unflatten(result, 2, (-1, group)).transpose(1, 2).flatten(2, 3)
        return out


def _softcapped(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, spec: Attention) -> Tensor:
    """SDPA cannot cap scores. This takes the keys a chunk at a time, with a running softmax."""
    scaled = queries.float() * (spec.scale / spec.softcap)
    out = torch.zeros_like(scaled)
    total = torch.zeros_like(scaled[..., :1])
    peak = total - spec.softcap  # no capped score is lower, and it keeps a fully masked chunk finite
    for start in range(0, keys.shape[2], _SOFTCAP_KEYS):
        chunk = slice(start, start + _SOFTCAP_KEYS)
        scores = (scaled @ keys[:, :, chunk].float().mT).tanh_().mul_(spec.softcap).add_(mask[..., chunk])
        earlier, peak = peak, peak.maximum(scores.amax(dim=-1, keepdim=True))
        weights, decay = scores.sub_(peak).exp_(), (earlier - peak).exp()
        total = total * decay + weights.sum(dim=-1, keepdim=True)
        out = out * decay + weights @ values[:, :, chunk].float()
    return (out / total).to(queries.dtype)
