"""Gated DeltaNet as launches of Triton kernels."""

import numpy
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from shard_kernels.interface import BackendSettings, DeltaNet, RecurrentOp
from shard_kernels.page_table import Integers, Spans
from shard_kernels.paged import PagedMetadata
from shard_kernels.recurrent.definition import placed
from shard_kernels.triton import recurrent_kernels

_CHANNEL_BLOCK = 512
_HEAD_BLOCK = 8
_MEMORY_CELLS = 2048  # of one program, which is one warp, so that no sum has to go through shared memory


class TritonDeltaNet(RecurrentOp):
    def __init__(self, spec: DeltaNet, settings: BackendSettings) -> None:
        super().__init__(placed(spec, settings.device), settings)

    def __call__(self, qkv: Tensor, gates: Tensor, metadata: PagedMetadata) -> Tensor:
        spec = self.spec
        gates = gates.contiguous()
        spans = metadata.derive_always(_span_fields)
        mixed = self._convolve(qkv.contiguous(), spans, metadata.derive_always(_span_of_each_row))

        results = mixed.new_empty(len(qkv), spec.value_width)
        key_block = next_power_of_2(spec.key_dim)
        whole_value = next_power_of_2(spec.value_dim)
        value_block = min(whole_value, cdiv(_MEMORY_CELLS, key_block))
        recurrent_kernels.delta_rule[(len(spans), spec.value_heads, cdiv(spec.value_dim, value_block))](
            mixed,
            gates,
            results,
            self.states,
            spec.decay_rates,
            spec.step_biases,
            spans,
            spec.key_heads,
            spec.value_heads,
            self.states.stride(0),
            KEY_DIM=spec.key_dim,
            VALUE_DIM=spec.value_dim,
            BLOCK_K=key_block,
            BLOCK_V=value_block,
            num_warps=1,
        )
        out = qkv.new_empty(results.shape)
        recurrent_kernels.gated_norm[(len(qkv), cdiv(spec.value_heads, _HEAD_BLOCK))](
            results,
            gates,
            spec.norm.weight,
            out,
            spec.value_heads,
            spec.norm.eps,
            VALUE_DIM=spec.value_dim,
            BLOCK_H=_HEAD_BLOCK,
            BLOCK_V=whole_value,
        )
        return out

    def _convolve(self, qkv: Tensor, spans: Tensor, span_of_row: Tensor) -> Tensor:
        spec = self.spec
        taps = spec.convolution.shape[1]
        histories = self.states[:, spec.memory_elements :]
        sizes = (spec.channels, self.states.stride(0))
        blocks = cdiv(spec.channels, _CHANNEL_BLOCK)
        mixed = torch.empty_like(qkv, dtype=torch.float32)
        recurrent_kernels.convolve[(len(qkv), blocks)](
            qkv, mixed, spec.convolution, histories, spans, span_of_row, *sizes, TAPS=taps, BLOCK=_CHANNEL_BLOCK
        )
        recurrent_kernels.keep_latest_inputs[(len(spans), blocks)](
            qkv, histories, spans, *sizes, TAPS=taps, BLOCK_T=next_power_of_2(taps), BLOCK=_CHANNEL_BLOCK
        )
        return mixed


def _span_fields(spans: Spans) -> Integers:
    return numpy.stack([spans.first_rows[:-1], spans.lengths, spans.starts, spans.state_slots], axis=1)


def _span_of_each_row(spans: Spans) -> Integers:
    return numpy.arange(len(spans)).repeat(spans.lengths)
