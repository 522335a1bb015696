"""The data that describes a model to the one decoder."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    max_positions: int


@dataclass(frozen=True)
class Names:
    """Where a family keeps each module's `.weight` and `.bias`. The defaults are Llama's; "" means absent."""

    embedding: str = "model.embed_tokens"
    positions: str = ""
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    query_norm: str = ""
    key_norm: str = ""
    output: str = "self_attn.o_proj"
    attention_post_norm: str = ""
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or one: fused, or without a gate
    down: str = "mlp.down_proj"
    mlp_post_norm: str = ""
    # The rows of a fused qkv: all queries, keys, then values; or each KV head's queries, key and value in turn.
    fused_order: Literal["stacked", "by_kv_head"] = "stacked"
    transposed: bool = False  # the layers' matrices are [in, out]


@dataclass(frozen=True)
class VisionSpec:
    """A transformer over the patches of a tile. Each square block of its outputs is projected to one embedding."""

    kind: Literal["idefics3", "smolvlm", "internvl", "internvl_chat", "xcomposer"]
    hidden_size: int
    mlp_size: int
    layers: int  # those that are run
    heads: int
    image_size: int  # that its position table was made for
    tile: int
    patch_size: int
    block: int
    activation: str
    norm_eps: float
    rms_norm: bool = False
    qk_norm: bool = False
    qkv_bias: bool = True
    final_norm: bool = False
    by_columns: bool = False  # the order of a tile's embeddings
    adapter_rank: int = 0  # of the low-rank terms that the decoder adds at image positions

    @property
    def patches_per_side(self) -> int:
        return self.tile // self.patch_size

    @property
    def tokens_per_side(self) -> int:
        return self.patches_per_side // self.block

    @property
    def has_class_token(self) -> bool:
        return self.kind not in ("idefics3", "smolvlm")


@dataclass(frozen=True)
class ModelSpec:
    family: str
    names: Names
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    windows: tuple[int, ...]  # per layer; 0 sees everything
    rope: Rope | None
    activation: str
    norm_eps: float
    tied: bool
    gated: bool = True
    layer_norm: bool = False  # centred, with a bias; otherwise RMS norm
    norm_offset: float = 0.0  # added to the norms' weights
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default head_dim ** -0.5
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    float16_safe: bool = True
    vision: VisionSpec | None = None
    via_transformers: bool = False  # transformers runs it, and only the sizes here have a meaning

    @property
    def layers(self) -> int:
        return len(self.windows)
