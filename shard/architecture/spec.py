"""The data that describes a model to the one decoder."""

from dataclasses import dataclass

from shard.architecture.cache import CacheSpec
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import LayerSpec, PartSpec
from shard.architecture.layers.latent_attention import LatentAttentionSpec
from shard.architecture.layers.layer_inputs import LayerInputsSpec
from shard.architecture.layers.mixture import MixtureSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.architecture.vision.spec import VisionSpec
from shard.formats.declared import Quantization

NO_HEAD = "no_head"  # as `ModelNames.head`, which no tensor's name starts with


@dataclass(frozen=True)
class ModelNames:
    """The modules outside the layers. The defaults are Llama's, and "" means that there is no such module."""

    embedding: str = "model.embed_tokens"
    positions: str = ""  # a learned table, which is added to the embeddings
    token_types: str = ""  # likewise, with a row for each text of a pair
    layer: str = "model.layers.{}."  # what a layer's names start with, given its index
    final_norm: str = "model.norm"
    head: str = "lm_head"
    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    unused: tuple[str, ...] = ()  # what the names start with of tensors that a checkpoint may have, and nothing needs


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied: bool  # whether the head is the embedding
    names: ModelNames = ModelNames()
    quantization: Quantization | None = None  # of the checkpoint, by its config.json
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of each part's result, before it is added to the hidden state
    layer_inputs: LayerInputsSpec | None = None
    logit_divisor: float = 1.0
    logit_softcap: float = 0.0  # 0 is none
    float16_safe: bool = True  # False if its activations are known to overflow float16
    vision: VisionSpec | None = None
    has_other_parts: bool = False  # whether the checkpoint holds more than this, such as a tower that is not `vision`
    via_transformers: bool = False  # then only the sizes here have a meaning, and only the planner reads them
    keeps_own_cache: bool = False  # see `Model` in shard/models/model.py
    generates: bool = True  # False if it embeds or reranks
    # An encoder's tokens all see each other. Its "final" norm follows the embeddings, and the others each residual sum.
    is_encoder: bool = False
    token_types: int = 0
    first_position: int = 0  # the row of the learned positions that the first token gets

    @property
    def has_logits(self) -> bool:
        return not self.is_encoder and self.names.head != NO_HEAD

    @property
    def max_ranks(self) -> int:
        """The largest tensor-parallel size, which is the number of heads in the layer with the fewest."""
        return min(layer.mixer.max_ranks for layer in self.layers)

    @property
    def parts(self) -> list[PartSpec]:
        """The parts of its layers that differ from each other."""
        layers = dict.fromkeys(self.layers)
        parts = [part for layer in layers for part in (*layer.mixer.parts, *layer.feed_forward.parts)]
        return list(dict.fromkeys(parts))

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [part for part in self.parts if isinstance(part, AttentionSpec)]

    @property
    def latent_attentions(self) -> list[LatentAttentionSpec]:
        return [part for part in self.parts if isinstance(part, LatentAttentionSpec)]

    @property
    def mixtures(self) -> list[MixtureSpec]:
        return [part for part in self.parts if isinstance(part, MixtureSpec)]

    # What a back end must support:

    @property
    def head_dim(self) -> int:
        """The largest, or 0 without any attention."""
        sizes = [each.head_dim for each in self.attentions] + [each.cached_dim for each in self.latent_attentions]
        return max(sizes, default=0)

    @property
    def attention_softcap(self) -> float:
        return max((attention.softcap for attention in self.attentions), default=0.0)

    @property
    def has_sinks(self) -> bool:
        return any(attention.names.sinks for attention in self.attentions)

    @property
    def sees_ahead(self) -> bool:
        return any(attention.sees_ahead for attention in self.attentions)

    @property
    def has_latent_attention(self) -> bool:
        return bool(self.latent_attentions)

    @property
    def adapter_rank(self) -> int:
        return self.vision.adapter_rank if self.vision else 0

    def caches(self, share: RankShare) -> list[CacheSpec]:
        caches = [layer.mixer.cache(share) for layer in self.layers]
        return [cache for cache in caches if cache]
