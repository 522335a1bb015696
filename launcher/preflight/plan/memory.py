"""How much memory a model takes on each rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import NamedTuple

from shard.architecture.cache import KvCacheSpec, cache_bytes_per_token
from shard.architecture.cache_layout import CacheLayout
from shard.architecture.catalog import Catalog
from shard.architecture.gpu_overheads import CUDA_CONTEXT, NCCL_BUFFERS
from shard.architecture.layers.mixture import MixtureSpec
from shard.architecture.sharding import RankShare, rank_shares
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import WeightSizes
from shard.architecture.vision.spec import VisionSpec
from shard.checkpoint.stored import FLOAT_TYPES, ITEM_SIZES

_CUDA_GRAPHS = 256 << 20

_HIDDEN_STATE_COPIES = 6  # the residual, its norm, a part's result, and their temporaries
_BYTES_PER_LOGIT = 26  # the logits, their log-probabilities, the penalties' counts, and the copies that graphs keep
_DRAW_BYTES_PER_VOCABULARY_ENTRY = 32 * 60  # the plain sampler draws 32 rows at once, at some 60 bytes a logit


class Tower(NamedTuple):
    """A vision tower that is no part of the model's spec. Rank 0 holds it."""

    weight_elements: int = 0
    workspace_elements: int = 0


class Conditions(NamedTuple):
    """What a replica's memory depends on, besides the model and the number of ranks."""

    weight_dtype: str
    compute_dtype: str
    step_tokens: int
    seats: int
    max_context: int
    on_gpu: bool
    adapter_bytes: int = 0  # of one replica's adapters, on all its ranks together


@dataclass(frozen=True)
class RankFootprint:
    """In bytes."""

    weights: int
    workspace: int  # an estimate; a shard on a GPU measures it
    cache: CacheLayout

    def total(self, cache_tokens: int) -> int:
        return self.weights + self.workspace + self.cache.bytes_for(cache_tokens)


@dataclass(frozen=True)
class Footprint:
    """Of a replica. All ranks cache equally many tokens, so each figure is that of the costliest rank."""

    ranks: tuple[RankFootprint, ...]

    @property
    def weights(self) -> int:
        return max(rank.weights for rank in self.ranks)

    @property
    def bytes_per_token(self) -> int:
        return max(rank.cache.bytes_per_token for rank in self.ranks)

    @property
    def bytes_per_old_token(self) -> int:
        """Of one that the layers with a window have let go."""
        return max(_bytes_without_windows(rank.cache) for rank in self.ranks)

    @property
    def bytes_per_state(self) -> int:
        return max(rank.cache.bytes_per_state for rank in self.ranks)

    def cache_bytes(self, tokens: int) -> int:
        return max(rank.cache.bytes_for(tokens) for rank in self.ranks)

    def states(self, tokens: int) -> int:
        """How many recurrent states a cache of this size has."""
        return min(rank.cache.size_for(tokens).states for rank in self.ranks)

    def costliest(self, cache_tokens: int) -> RankFootprint:
        return max(self.ranks, key=lambda rank: rank.total(cache_tokens))

    def tokens_in(self, room: int) -> int:
        """The largest cache that takes no more than so many bytes on any rank."""
        return min(rank.cache.tokens_in(room) for rank in self.ranks)

    def cache_tokens(self, budget: int) -> int:
        """The largest cache with which no rank takes more than so many bytes in all."""
        return min(rank.cache.tokens_in(budget - rank.weights - rank.workspace) for rank in self.ranks)


class ModelMemory:
    """The planner weighs many layouts, and a rank's weights take long to add up, so each sum is done once."""

    def __init__(self, catalog: Catalog, tower: Tower, advance: Callable[[], object]) -> None:
        """`advance` is called after each sum."""
        self.catalog = catalog
        self.tower = tower
        self.stored_dtype = _stored_dtype(catalog)
        self._advance = advance
        self._cut_unit = catalog.cut_unit
        self._layers = set(catalog.spec.layers)
        self._table_bytes = cache(partial(_table_bytes, catalog.spec))
        self._sizes = WeightSizes(catalog.spec, catalog.formats)
        self._decoder_bytes = cache(self._add_up_decoder)

    def rounded(self, quantize: str) -> "ModelMemory":
        """With `model.quantize` applied."""
        catalog = self.catalog.rounded(quantize)
        return self if catalog is self.catalog else ModelMemory(catalog, self.tower, self._advance)

    def footprint(self, ranks: int, conditions: Conditions) -> Footprint:
        return Footprint(tuple(self._on_rank(share, conditions) for share in rank_shares(ranks, self._cut_unit)))

    def fits(self, ranks: int, conditions: Conditions, cache_tokens: int, budget: int) -> bool:
        """Whether no rank takes more than `budget`. Most layouts that do not fit are refused without any new sum."""
        if self.footprint(1, conditions).weights > ranks * budget:
            return False
        shares = rank_shares(ranks, self._cut_unit)
        return all(self._on_rank(share, conditions).total(cache_tokens) <= budget for share in shares)

    def tower_bytes(self, conditions: Conditions) -> int:
        return self.tower.weight_elements * ITEM_SIZES[conditions.compute_dtype]

    def _on_rank(self, share: RankShare, conditions: Conditions) -> RankFootprint:
        # An encoder multiplies with torch, for which its weights are widened as they load.
        dtype = conditions.compute_dtype if self.catalog.spec.is_encoder else conditions.weight_dtype
        weights = self._decoder_bytes(share, ITEM_SIZES[dtype])
        if share.is_first:
            weights += self.tower_bytes(conditions)
        caches = tuple(self.catalog.spec.caches(share))
        item_size = ITEM_SIZES[conditions.compute_dtype]
        layout = CacheLayout(caches, item_size, conditions.seats, conditions.step_tokens, conditions.max_context)
        return RankFootprint(weights, self._workspace(share, conditions), layout)

    def _add_up_decoder(self, share: RankShare, float_size: int) -> int:
        self._advance()
        if self.catalog.spec.via_transformers:
            return sum(prod(stored.shape) for stored in self.catalog.tensors.values()) * float_size
        return self._sizes.on_rank(share, float_size)

    def _workspace(self, share: RankShare, conditions: Conditions) -> int:
        spec = self.catalog.spec
        compute_size = ITEM_SIZES[conditions.compute_dtype]
        # Layers run one after another, so the largest decides.
        largest_layer = max(layer.activations_per_token(share) for layer in self._layers)
        per_token = _HIDDEN_STATE_COPIES * spec.hidden_size + largest_layer

        workspace = conditions.step_tokens * per_token * compute_size
        if spec.has_logits:
            workspace += spec.vocab_size * (conditions.seats * _BYTES_PER_LOGIT + _DRAW_BYTES_PER_VOCABULARY_ENTRY)
        if not spec.via_transformers:
            workspace += self._table_bytes(conditions)
        if spec.vision:
            workspace += _tile_workspace(spec.vision, compute_size)
        if share.is_first:
            workspace += self.tower.workspace_elements * compute_size
        if conditions.on_gpu:
            workspace += CUDA_CONTEXT + _CUDA_GRAPHS + conditions.adapter_bytes // share.ranks
        if conditions.on_gpu and share.ranks > 1:
            workspace += NCCL_BUFFERS
        return workspace


def _table_bytes(spec: ModelSpec, conditions: Conditions) -> int:
    """What every rank keeps in float32 beside its weights: RoPE's cosines and sines, and the routers."""
    ropes = {each.rope for each in spec.attentions if each.rope} | {each.rope for each in spec.latent_attentions}
    rotary = sum(2 * len(rope.frequencies) for rope in ropes) * conditions.max_context
    parts = [part for layer in spec.layers for part in layer.feed_forward.parts]
    routers = sum(part.experts * part.hidden_size for part in parts if isinstance(part, MixtureSpec))
    float32_size = ITEM_SIZES["float32"]
    return rotary * float32_size + routers * (float32_size - ITEM_SIZES[conditions.weight_dtype])


def _bytes_without_windows(layout: CacheLayout) -> int:
    full = [each for each in layout.caches if isinstance(each, KvCacheSpec) and not each.window]
    return cache_bytes_per_token(full, layout.item_size)


def _stored_dtype(catalog: Catalog) -> str:
    """Of the largest float tensor."""
    floats = [stored for stored in catalog.tensors.values() if stored.dtype in FLOAT_TYPES]
    dtype = max(floats, key=lambda stored: prod(stored.shape)).dtype
    return "float32" if dtype == "float64" else dtype


def _tile_workspace(tower: VisionSpec, compute_size: int) -> int:
    patches = tower.patches_per_side**2
    activations = patches * (8 * tower.hidden_size + 2 * tower.mlp_size) * compute_size
    scores = 2 * ITEM_SIZES["float32"] * tower.heads * patches**2  # without a fused kernel, attention holds them twice
    return activations + scores
