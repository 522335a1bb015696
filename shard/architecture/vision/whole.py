"""The families whose vision tower, projector and image processor are taken whole from transformers."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from shard.checkpoint.config_json import read_json
from shard.checkpoint.listing import PROCESSORS
from shard.checkpoint.renaming import unwrapped


@dataclass(frozen=True)
class WholeTower:
    """In the texts, a name in braces stands for the token whose id has that name in transformers' config."""

    modules: tuple[str, ...]  # those of transformers' base model that `get_image_features` runs
    processor: str  # the image processor's class, in the form that needs only Pillow
    sizing: Literal["area", "budget", "edge", "fixed"]  # see sizing.py
    placeholder: str  # what the chat template writes for an image
    opening: str = ""  # the text before an image's tokens
    closing: str = ""
    row_end: str = ""  # a token between two rows of them
    is_grid: bool = False  # RoPE turns each of them by its row and its column
    builds_mask: bool = False  # its attention has a mask with an entry for each pair of patches
    kept_by_layer: str = ""  # if it keeps the output of every layer: a tensor of each layer that is as wide as that
    has_layers: bool = True  # otherwise it embeds all pixels of a token as one patch
    renames: Mapping[str, str] = field(default_factory=dict)  # from parts of published names to those of the modules

    def stored_names(self, found: Collection[str]) -> dict[str, str]:
        """Those of `found` that belong to the tower, each by its name in transformers' base model."""
        from_a_module = re.compile(rf"(?<![^.])({'|'.join(self.modules)})\..*")
        names = {}
        for name, stored_name in unwrapped(found).items():
            for published, own in self.renames.items():
                name = name.replace(published, own)
            if match := from_a_module.search(name):
                names[match[0]] = stored_name
        return names


_QWEN = WholeTower(
    modules=("visual",),
    processor="Qwen2VLImageProcessorPil",
    sizing="area",
    placeholder="{vision_start_token_id}{image_token_id}{vision_end_token_id}",
    opening="{vision_start_token_id}",
    closing="{vision_end_token_id}",
    is_grid=True,
)
_GEMMA_4 = WholeTower(
    modules=("vision_tower", "embed_vision"),
    processor="Gemma4ImageProcessorPil",
    sizing="budget",
    placeholder="{image_token_id}",
    opening="{boi_token_id}",
    closing="{eoi_token_id}",
    builds_mask=True,
)

WHOLE_TOWERS = {
    "gemma3": WholeTower(
        modules=("vision_tower", "multi_modal_projector"),
        processor="Gemma3ImageProcessorPil",
        sizing="fixed",
        placeholder="{boi_token_index}",
        opening="\n\n{boi_token_index}",
        closing="{eoi_token_index}\n\n",
        renames={"vision_tower.vision_model.": "vision_tower."},
    ),
    "gemma4": _GEMMA_4,
    "gemma4_unified": replace(
        _GEMMA_4,
        modules=("embed_vision",),
        builds_mask=False,
        has_layers=False,
        renames={
            "vision_embedder.": "embed_vision.",
            "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection.",
        },
    ),
    "mistral3": WholeTower(
        modules=("vision_tower", "multi_modal_projector"),
        processor="PixtralImageProcessorPil",
        sizing="edge",
        placeholder="{image_token_id}",
        closing="[IMG_END]",
        row_end="[IMG_BREAK]",
        kept_by_layer="attention_norm.weight",
        builds_mask=True,
    ),
    "qwen2_5_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
}


def read_processor_settings(folder: Path) -> tuple[Path, dict[str, Any]]:
    """They are a section of processor_config.json, or else the whole of preprocessor_config.json."""
    own_file, combined_file = (folder / name for name in PROCESSORS)
    if settings := read_json(combined_file, required=False).get("image_processor"):
        return combined_file, settings
    return own_file, read_json(own_file)
