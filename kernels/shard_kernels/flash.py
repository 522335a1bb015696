"""Attention through the FlashAttention that torch bundles, on its paged variable-length interface."""

import numpy
from torch import Tensor
from torch.nn.attention import varlen

from shard_kernels.eager import EagerAttention
from shard_kernels.interface import Attention, AttentionOp
from shard_kernels.page_table import Integers, Spans, running_sum
from shard_kernels.paged import PagedBackend, PagedMetadata


class FlashBackend(PagedBackend):
    def attention(self, spec: Attention) -> AttentionOp:
        return _FlashAttention(self, spec)


class _FlashAttention(EagerAttention):
    def attend(self, queries: Tensor, step: PagedMetadata) -> Tensor:
        spec = self.spec
        spans = step.spans
        max_queries = int(spans.lengths.max())
        if self.settings.triton and max_queries == 1:
            # Unsplit, FlashAttention walks a long context in one block per head, and leaves most of the GPU idle.
            from shard_kernels.triton.backend import attend

            return attend(self, queries, step)

        table = spans.table
        max_keys = table.width * table.page_size if step.is_replayed else int((spans.starts + spans.lengths).max())
        first_rows, first_keys, key_counts, seats = step.derive_always(_sequence_vectors)
        paged_shape = (-1, table.page_size, spec.kv_heads, spec.head_dim)
        out = varlen.varlen_attn(
            queries,
            self.keys.view(paged_shape),
            self.values.view(paged_shape),
            first_rows,
            first_keys,
            max_queries,
            max_keys,
            scale=spec.scale,
            window_size=(spec.window - 1, 0),  # without a window that is (-1, 0): causal, aligned to the last key
            enable_gqa=True,
            seqused_k=key_counts[:-1],
            block_table=table.device.index_select(0, seats[:-1]),
            num_splits=1,  # paged attention with more splits has returned wrong rows and NaN in silence
        )
        assert isinstance(out, Tensor)
        return out


def _sequence_vectors(spans: Spans) -> Integers:
    """The last two are padded by one, to the length of the running sums."""
    key_counts = spans.starts + spans.lengths
    padded = [numpy.append(vector, 0) for vector in (key_counts, spans.seats)]
    return numpy.array([spans.first_rows, running_sum(key_counts), *padded])
