"""How much memory a model takes on each rank."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from shard.architecture.cache import cache_bytes_per_token
from shard.architecture.catalog import Catalog
from shard.architecture.sharding import RankShare, rank_shares
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import weight_bytes
from shard.architecture.vision.spec import VisionSpec
from shard.checkpoint.stored import FLOAT_TYPES, ITEM_SIZES

# What a process takes on a GPU besides its tensors.
_CUDA_CONTEXT = 700 << 20
_NCCL_BUFFERS = 500 << 20
_CUDA_GRAPHS = 256 << 20

_HIDDEN_STATE_COPIES = 6  # the residual, its norm, a part's result, and their temporaries
_BYTES_PER_LOGIT = 26  # the logits, their log-probabilities, the penalties' counts, and the copies that graphs keep
_DRAW_BYTES_PER_VOCABULARY_ENTRY = 32 * 60  # the plain sampler draws 32 rows at once, at some 60 bytes a logit


class Tower(NamedTuple):
    """A vision tower that is no part of the model's spec. Rank 0 holds it."""

    weight_elements: int = 0
    workspace_elements: int = 0


@dataclass(frozen=True)
class Footprint:
    """In bytes, on the largest rank."""

    weights: int
    per_token: int  # of the cache
    workspace: int  # an estimate; a shard on a GPU measures it

    def cache_tokens(self, budget: int) -> int:
        return max(0, budget - self.weights - self.workspace) // self.per_token


def stored_dtype(catalog: Catalog) -> str:
    """Of the largest float tensor."""
    floats = [stored for stored in catalog.tensors.values() if stored.dtype in FLOAT_TYPES]
    dtype = max(floats, key=lambda stored: stored.span).dtype
    return "float32" if dtype == "float64" else dtype


def footprint(
    catalog: Catalog,
    tower: Tower,
    ranks: int,
    weight_dtype: str,
    compute_dtype: str,
    step_tokens: int,
    batch_size: int,
    *,
    gpu: bool,
) -> Footprint:
    spec = catalog.spec
    weight_size = ITEM_SIZES[weight_dtype]
    compute_size = ITEM_SIZES[compute_dtype]
    shares = rank_shares(ranks, catalog.cut_unit)
    widest = max(shares, key=lambda share: _activations_per_token(spec, share))
    first = shares[0]  # where parts are uneven, it has the larger ones

    if spec.via_transformers:
        weights = sum(prod(stored.shape) for stored in catalog.tensors.values()) * weight_size
    else:
        # The last rank has a vision tower's projector, and any may have smaller groups, if it begins inside one.
        contenders = shares if catalog.cut_unit > 1 else {first, widest, shares[-1]}
        weights = max(weight_bytes(spec, share, catalog.formats, weight_size) for share in contenders)

    workspace = step_tokens * _activations_per_token(spec, widest) * compute_size
    workspace += spec.vocab_size * (batch_size * _BYTES_PER_LOGIT + _DRAW_BYTES_PER_VOCABULARY_ENTRY)
    weights += tower.weight_elements * compute_size
    workspace += tower.workspace_elements * compute_size
    if spec.vision:
        workspace += _tile_workspace(spec.vision, compute_size)
    if gpu:
        workspace += _CUDA_CONTEXT + _CUDA_GRAPHS
    if gpu and ranks > 1:
        workspace += _NCCL_BUFFERS

    return Footprint(weights, cache_bytes_per_token(spec.caches(first), compute_size), workspace)


def _activations_per_token(spec: ModelSpec, share: RankShare) -> int:
    """Layers run one after another, so the largest decides."""
    largest_layer = max(layer.activations_per_token(share) for layer in set(spec.layers))
    return _HIDDEN_STATE_COPIES * spec.hidden_size + largest_layer


def _tile_workspace(tower: VisionSpec, compute_size: int) -> int:
    patches = tower.patches_per_side**2
    activations = patches * (8 * tower.hidden_size + 2 * tower.mlp_size) * compute_size
    scores = 2 * ITEM_SIZES["float32"] * tower.heads * patches**2  # without a fused kernel, attention holds them twice
    return activations + scores
