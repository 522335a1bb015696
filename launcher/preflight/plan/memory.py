"""How much memory a model takes on each rank."""

import re
from dataclasses import dataclass
from math import prod

from shard.architecture.catalog import Catalog
from shard.architecture.sharding import RankShare, rank_shares
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import tensor_slices
from shard.checkpoint.stored import ITEM_SIZES

_CUDA_CONTEXT = 700 << 20
_NCCL_BUFFERS = 500 << 20
_GRAPHS = 256 << 20
_ROUNDED = r"(\d+\.\w+|head)\.weight"
_BYTES_PER_LOGIT = 26  # the logits, their log-probabilities, and the copies that graphs keep
_SORT_BYTES_PER_WORD = 32 * 60


@dataclass(frozen=True)
class Footprint:
    """Of the largest rank."""

    weights: int
    per_token: int
    workspace: int  # an estimate; a shard on a GPU measures it

    def cache_tokens(self, budget: int) -> int:
        return max(0, budget - self.weights - self.workspace) // self.per_token


def stored_dtype(catalog: Catalog) -> str:
    """Of the largest tensor."""
    dtype = max(catalog.tensors.values(), key=lambda stored: stored.span).dtype
    return "float32" if dtype == "float64" else dtype


def footprint(
    catalog: Catalog,
    ranks: int,
    weight_dtype: str,
    compute_dtype: str,
    step_tokens: int,
    batch_size: int,
    *,
    gpu: bool,
    quantize: str,
) -> Footprint:
    spec, size = catalog.spec, ITEM_SIZES[compute_dtype]
    parts = rank_shares(spec, ranks)
    share = max(parts, key=lambda each: len(each.heads))
    widths = 6 * spec.hidden_size + 4 * len(share.mlp) + 4 * len(share.heads) * spec.head_dim
    workspace = step_tokens * widths * size + spec.vocab_size * (batch_size * _BYTES_PER_LOGIT + _SORT_BYTES_PER_WORD)
    if tower := spec.vision:  # of one tile; without a fused kernel, attention holds its scores twice
        patches = tower.patches_per_side**2
        workspace += patches * (8 * tower.hidden_size + 2 * tower.mlp_size) * size + 8 * tower.heads * patches**2
    if spec.via_transformers:
        weights = sum(prod(stored.shape) for stored in catalog.tensors.values()) * ITEM_SIZES[weight_dtype]
    else:
        weights = max(
            _weights(spec, each, ITEM_SIZES[weight_dtype], int8=quantize == "int8")
            for each in {parts[0], share, parts[-1]}
        )
    return Footprint(
        weights=weights,
        per_token=2 * spec.layers * len(parts[0].kv_heads) * spec.head_dim * size,
        workspace=workspace + gpu * (_CUDA_CONTEXT + _GRAPHS + (ranks > 1) * _NCCL_BUFFERS),
    )


def _weights(spec: ModelSpec, share: RankShare, item_size: int, *, int8: bool) -> int:
    found = tensor_slices(spec, share)
    total = sum(cut.elements for cut in found.values()) * item_size
    if not int8:
        return total
    # Only the decoder's own matrices are rounded. A tied head is a second copy of the embedding.
    rounded = sum(cut.elements for key, cut in found.items() if cut.columns and re.fullmatch(_ROUNDED, key))
    return total - rounded * (item_size - 1) + spec.tied * found["embedding.weight"].elements
