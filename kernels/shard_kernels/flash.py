"""Attention through the FlashAttention that torch bundles, on its paged variable-length interface."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.attention import varlen

from shard_kernels.eager import EagerAttention, EagerBackend
from shard_kernels.interface import Attention, AttentionOp, Span
from shard_kernels.paged import PagedMetadata


class FlashBackend(EagerBackend):
    replayable = True

    def attention(self, spec: Attention) -> AttentionOp:
        return _FlashAttention(self, spec)

    def begin(self, spans: Sequence[Span], max_keys: int = 0) -> PagedMetadata:
        return PagedMetadata(spans, self.settings, max_keys)


class _FlashAttention(EagerAttention):
    def attend(self, queries: Tensor, step: PagedMetadata) -> Tensor:
        spec = self.spec
        max_queries = max(step.lengths)
        if self.settings.triton and max_queries == 1:
            # Unsplit, FlashAttention walks a long context in one block per head, and leaves most of the GPU idle.
            from shard_kernels.triton.backend import attend

            return attend(self, queries, step)
        paged_shape = (-1, self.settings.page_size, spec.kv_heads, spec.head_dim)
        out = varlen.varlen_attn(
            queries,
            self.keys.view(paged_shape),
            self.values.view(paged_shape),
            step.first_rows,
            step.first_keys,
            max_queries,
            step.max_keys,
            scale=spec.scale,
            window_size=(spec.window - 1, 0),  # without a window that is (-1, 0): causal, aligned to the last key
            enable_gqa=True,
            seqused_k=step.key_counts,
            block_table=step.page_table,
            num_splits=1,  # paged attention with more splits has returned wrong rows and NaN in silence
        )
        assert isinstance(out, Tensor)
        return out
