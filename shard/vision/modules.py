"""One rank's part of a vision tower, built from transformers' modules. shard.architecture.vision_tensors names them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CLIPVisionConfig, Idefics3VisionConfig, InternVLVisionConfig, SmolVLMVisionConfig
from transformers.models.clip import modeling_clip as clip
from transformers.models.idefics3 import modeling_idefics3 as idefics3
from transformers.models.internvl import modeling_internvl as internvl
from transformers.models.smolvlm import modeling_smolvlm as smolvlm

from shard.architecture.sharding import RankShare
from shard.architecture.spec import VisionSpec

_INTERNVL = InternVLVisionConfig, internvl.InternVLVisionEmbeddings, internvl.InternVLVisionLayer
_CLASSES: dict[str, tuple[Any, Any, Any]] = {
    "idefics3": (Idefics3VisionConfig, idefics3.Idefics3VisionEmbeddings, idefics3.Idefics3EncoderLayer),
    "smolvlm": (SmolVLMVisionConfig, smolvlm.SmolVLMVisionEmbeddings, smolvlm.SmolVLMEncoderLayer),
    "internvl": _INTERNVL,
    "internvl_chat": _INTERNVL,
    "xcomposer": (CLIPVisionConfig, clip.CLIPVisionEmbeddings, clip.CLIPEncoderLayer),
}


class Stage(nn.Module):
    """Its parameters are placeholders until a state dict is assigned."""

    def __init__(self, spec: VisionSpec, share: RankShare, width: int) -> None:
        super().__init__()
        self._spec = spec
        config_class, embeddings, layer = _CLASSES[spec.kind]
        config = config_class(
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
        if share.rank == 0:
            self.embeddings = embeddings(config)  # not on the meta device: it has buffers that no checkpoint holds
            self.first_norm = self._norm(spec.kind == "xcomposer")
        with torch.device("meta"):
            self.layers = nn.ModuleDict({str(index): layer(config) for index in share.tower})
            if share.is_last:
                self._add_projector(spec.hidden_size * spec.block**2, width)

    def _norm(self, present: bool) -> nn.Module:
        return nn.LayerNorm(self._spec.hidden_size, self._spec.norm_eps) if present else nn.Identity()

    def _add_projector(self, merged: int, width: int) -> None:
        spec = self._spec
        self.final_norm = self._norm(spec.final_norm)
        self.projector: nn.Module = nn.Linear(merged, width, bias=False)
        if spec.has_class_token:
            norm = nn.Identity() if spec.kind == "xcomposer" else nn.LayerNorm(merged)
            self.projector = nn.Sequential(norm, nn.Linear(merged, width), nn.GELU(), nn.Linear(width, width))
        if spec.kind == "xcomposer":
            self.row_end = nn.Parameter(torch.empty(1, 1, 1, merged))
            self.overview_end = nn.Parameter(torch.empty(1, 1, merged))

    def embed(self, tile: Tensor) -> Tensor:
        """[1, 3, side, side] to [1, positions, width]."""
        side = self._spec.patches_per_side
        everywhere = [torch.ones(1, side, side, dtype=torch.bool, device=tile.device)]
        embedded: Tensor = self.first_norm(
            _first(self.embeddings(tile, *everywhere * (not self._spec.has_class_token)))
        )
        return embedded

    def transform(self, x: Tensor, layer_done: Callable[[], None]) -> Tensor:
        no_mask = [None] * (not self._spec.kind.startswith("internvl"))
        for layer in self.layers.values():
            x = _first(layer(x, *no_mask))
            layer_done()
        return x

    def project(self, tiles: list[Tensor], *, overview: bool) -> Tensor:
        """The embeddings of tiles that lie side by side."""
        rows = torch.cat([self._merge(self.final_norm(tile)) for tile in tiles], dim=1)
        if self._spec.kind == "xcomposer":
            rows = torch.cat([rows, self.row_end[0].expand(len(rows), 1, -1)], dim=1)
            rows = torch.cat([rows.flatten(0, 1), *[self.overview_end[0]] * overview])
        projected: Tensor = self.projector(rows.flatten(0, -2))
        return projected

    def _merge(self, tile: Tensor) -> Tensor:
        spec, side = self._spec, self._spec.tokens_per_side
        blocks = tile[0, int(spec.has_class_token) :].reshape(side, spec.block, side, -1).transpose(1, 2).flatten(2)
        return blocks.transpose(0, 1) if spec.by_columns else blocks


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result
