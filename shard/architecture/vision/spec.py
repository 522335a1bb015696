"""The data that describes a vision tower."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class VisionSpec:
    """A transformer over the patches of a tile. Each square block of its outputs is projected to one embedding."""

    kind: Literal["idefics3", "smolvlm", "internvl", "internvl_chat", "xcomposer"]
    hidden_size: int
    mlp_size: int
    layers: int  # those that are run, which may be fewer than are stored
    heads: int
    image_size: int  # the side, in pixels, that its position table was made for
    tile: int  # the side, in pixels, that it is given
    patch_size: int
    block: int  # patches along the side of a block
    activation: str
    norm_eps: float
    rms_norm: bool = False
    qk_norm: bool = False
    qkv_bias: bool = True
    final_norm: bool = False
    by_columns: bool = False  # the order of a tile's embeddings
    adapter_rank: int = 0  # of the LoRA terms that the decoder adds at image positions

    @property
    def patches_per_side(self) -> int:
        return self.tile // self.patch_size

    @property
    def tokens_per_side(self) -> int:
        return self.patches_per_side // self.block

    @property
    def has_class_token(self) -> bool:
        return self.kind not in ("idefics3", "smolvlm")

    @property
    def is_internvl(self) -> bool:
        return self.kind in ("internvl", "internvl_chat")

    def positions(self, side: int) -> int:
        """The length of the tower's sequence for an image of so many pixels a side."""
        patches = (side // self.patch_size) ** 2
        return patches + 1 if self.has_class_token else patches
