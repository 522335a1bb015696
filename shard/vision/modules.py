"""One rank's part of a vision tower, built from transformers' modules.

shard.architecture.vision.tensors lists its parameters, by the attribute names that they have here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import CLIPVisionConfig, Idefics3VisionConfig, InternVLVisionConfig, SmolVLMVisionConfig
from transformers.models.clip import modeling_clip as clip
from transformers.models.idefics3 import modeling_idefics3 as idefics3
from transformers.models.internvl import modeling_internvl as internvl
from transformers.models.smolvlm import modeling_smolvlm as smolvlm

from shard.architecture.sharding import RankShare
from shard.architecture.vision.spec import VisionSpec


class _Classes(NamedTuple):
    config: Any
    embeddings: Any
    layer: Any


_INTERNVL = _Classes(InternVLVisionConfig, internvl.InternVLVisionEmbeddings, internvl.InternVLVisionLayer)
_CLASSES = {
    "idefics3": _Classes(Idefics3VisionConfig, idefics3.Idefics3VisionEmbeddings, idefics3.Idefics3EncoderLayer),
    "smolvlm": _Classes(SmolVLMVisionConfig, smolvlm.SmolVLMVisionEmbeddings, smolvlm.SmolVLMEncoderLayer),
    "internvl": _INTERNVL,
    "internvl_chat": _INTERNVL,
    "xcomposer": _Classes(CLIPVisionConfig, clip.CLIPVisionEmbeddings, clip.CLIPEncoderLayer),
}


class TowerStage(nn.Module):
    """Its parameters are placeholders until a state dict is assigned."""

    def __init__(self, spec: VisionSpec, share: RankShare, decoder_width: int) -> None:
        super().__init__()
        self._spec = spec
        classes = _CLASSES[spec.kind]
        config = classes.config(
            hidden_size=spec.hidden_size,
            intermediate_size=spec.mlp_size,
            num_attention_heads=spec.heads,
            image_size=spec.image_size,
            patch_size=spec.patch_size,
            hidden_act=spec.activation,
            layer_norm_eps=spec.norm_eps,
            norm_type="rms_norm" if spec.rms_norm else "layer_norm",
            use_qk_norm=spec.qk_norm,
            attention_bias=spec.qkv_bias,
            attn_implementation="sdpa",
        )
        if share.is_first:
            # Not on the meta device, since it has buffers that no checkpoint holds.
            self.embeddings = classes.embeddings(config)
            self.first_norm = self._norm() if spec.kind == "xcomposer" else nn.Identity()
        with torch.device("meta"):
            self.layers = nn.ModuleDict({str(index): classes.layer(config) for index in share.items(spec.layers)})
            if share.is_last:
                self._add_projector(decoder_width)

    def embed(self, tile: Tensor) -> Tensor:
        """From [1, 3, side, side] to [1, positions, width]."""
        if self._spec.has_class_token:
            output = self.embeddings(tile)
        else:  # these take a mask of the patches that are no padding
            side = self._spec.patches_per_side
            output = self.embeddings(tile, torch.ones(1, side, side, dtype=torch.bool, device=tile.device))
        embedded: Tensor = self.first_norm(_hidden_states(output))
        return embedded

    def transform(self, x: Tensor, layer_done: Callable[[], None]) -> Tensor:
        for layer in self.layers.values():
            output = layer(x) if self._spec.is_internvl else layer(x, None)  # None is the attention mask
            x = _hidden_states(output)
            layer_done()
        return x

    def project(self, tiles: list[Tensor], *, overview: bool) -> Tensor:
        """The embeddings of tiles that lie side by side, row by row. `overview` is for a whole image, shrunk."""
        grid = torch.cat([self._merge_blocks(self.final_norm(tile)) for tile in tiles], dim=1)
        if self._spec.kind == "xcomposer":  # it marks the end of each row, and of the overview
            grid = torch.cat([grid, self.row_end[0].expand(len(grid), 1, -1)], dim=1)
        blocks = grid.flatten(0, 1)
        if self._spec.kind == "xcomposer" and overview:
            blocks = torch.cat([blocks, self.overview_end[0]])
        projected: Tensor = self.projector(blocks)
        return projected

    def _norm(self) -> nn.Module:
        return nn.LayerNorm(self._spec.hidden_size, self._spec.norm_eps)

    def _add_projector(self, width: int) -> None:
        spec = self._spec
        block_width = spec.hidden_size * spec.block**2
        self.final_norm = self._norm() if spec.final_norm else nn.Identity()
        self.projector: nn.Module
        if spec.has_class_token:
            norm = nn.Identity() if spec.kind == "xcomposer" else nn.LayerNorm(block_width)
            self.projector = nn.Sequential(norm, nn.Linear(block_width, width), nn.GELU(), nn.Linear(width, width))
        else:
            self.projector = nn.Linear(block_width, width, bias=False)
        if spec.kind == "xcomposer":
            self.row_end = nn.Parameter(torch.empty(1, 1, 1, block_width))
            self.overview_end = nn.Parameter(torch.empty(1, 1, block_width))

    def _merge_blocks(self, tile: Tensor) -> Tensor:
        """Pixel shuffle: from [1, positions, width] to [side, side, the widths of a block's patches in a row]."""
        spec = self._spec
        side = spec.tokens_per_side
        patches = tile[0, 1:] if spec.has_class_token else tile[0]
        blocks = patches.reshape(side, spec.block, side, -1).transpose(1, 2).flatten(2)
        return blocks.transpose(0, 1) if spec.by_columns else blocks


def _hidden_states(output: Any) -> Any:
    """Some of transformers' modules return them first in a tuple."""
    return output[0] if isinstance(output, tuple) else output
