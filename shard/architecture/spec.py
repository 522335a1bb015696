"""The data that describes a model to the one decoder."""

from dataclasses import dataclass

from shard.architecture.cache import CacheSpec
from shard.architecture.layers.attention import AttentionSpec
from shard.architecture.layers.base import LayerSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.architecture.vision.spec import VisionSpec
from shard.formats.declared import Quantization


@dataclass(frozen=True)
class ModelNames:
    """The modules outside the layers. The defaults are Llama's, and "" means that there is no such module."""

    embedding: str = "model.embed_tokens"
    positions: str = ""  # a learned table, which is added to the embeddings
    layer: str = "model.layers.{}."  # what a layer's names start with, given its index
    final_norm: str = "model.norm"
    head: str = "lm_head"
    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]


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
    logit_softcap: float = 0.0  # 0 is none
    float16_safe: bool = True  # False if its activations are known to overflow float16
    vision: VisionSpec | None = None
    via_transformers: bool = False  # then only the sizes here have a meaning, and only the planner reads them
    keeps_own_cache: bool = False  # see `Model` in shard/models/model.py

    @property
    def max_ranks(self) -> int:
        """The largest tensor-parallel size, which is the number of heads in the layer with the fewest."""
        return min(layer.mixer.max_ranks for layer in self.layers)

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The attention mixers that differ from each other."""
        mixers = dict.fromkeys(layer.mixer for layer in self.layers)
        return [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]

    @property
    def head_dim(self) -> int:
        """The largest head size that a back end must support."""
        return max(attention.head_dim for attention in self.attentions)

    @property
    def attention_softcap(self) -> float:
        """Not 0 if a back end must be able to cap attention scores."""
        return max(attention.softcap for attention in self.attentions)

    @property
    def adapter_rank(self) -> int:
        return self.vision.adapter_rank if self.vision else 0

    def caches(self, share: RankShare) -> list[CacheSpec]:
        return [layer.mixer.cache(share) for layer in self.layers]
