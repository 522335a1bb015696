"""Runs crops through a vision tower whose layers are spread over the ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from shard.architecture.sharding import RankShare
from shard.architecture.spec import ModelSpec, VisionSpec
from shard.architecture.vision_tensors import PREFIX, vision_slices
from shard.batch import ImageRows
from shard.models.loader import Loader
from shard.models.step import ImageEmbeddings
from shard.models.widening import Widening
from shard.parallel.group import RankGroup
from shard.vision.modules import Stage
from shard_kernels.interface import Backend, upload
from shard_proto.v1.control_pb2 import VisionPlan
from shard_proto.v1.engine_pb2 import Crop


class Tower:
    def __init__(
        self,
        model: ModelSpec,
        spec: VisionSpec,
        plan: VisionPlan,
        share: RankShare,
        weights: Loader,
        backend: Backend,
        group: RankGroup,
    ) -> None:
        self._spec, self._share, self._group, self._width = spec, share, group, model.hidden_size
        self._device, self._dtype = backend.settings.device, backend.settings.dtype
        self._mean, self._std = (
            upload(list(each), torch.float32, self._device)[:, None, None] for each in (plan.mean, plan.std)
        )
        state = {
            key.removeprefix(PREFIX): weights[key] if cut.columns else weights[key].to(self._device, self._dtype)
            for key, cut in vision_slices(model, share).items()
        }
        self._stage = Stage(spec, share, model.hidden_size).requires_grad_(False).eval()
        self._stage.load_state_dict(state, assign=True)
        self._stage.to(self._device)
        widened = any(tensor.dtype != self._dtype for tensor in state.values())
        self._arithmetic = Widening(self._stage, backend) if widened else nullcontext()
        self._recent: dict[bytes, Tensor] = {}

    def embed(self, wanted: Sequence[ImageRows], layer_done: Callable[[], None]) -> ImageEmbeddings:
        """A crop that a step has cut short is kept for the next, and all ranks keep the same ones."""
        recent, self._recent = self._recent, {}
        for crop in (each.crop for each in wanted):
            if crop.key not in self._recent:
                self._recent[crop.key] = recent[crop.key] if crop.key in recent else self._encode(crop, layer_done)
        rows = [row for each in wanted for row in range(each.row, each.row + each.length)]
        parts = [self._recent[each.crop.key][each.offset : each.offset + each.length] for each in wanted]
        return ImageEmbeddings(upload(rows, torch.int64, self._device), torch.cat(parts))

    def blank(self) -> ImageRows:
        """For measuring memory."""
        side, count = self._spec.tile, self._spec.tokens_per_side
        length = count * (count + (self._spec.kind == "xcomposer"))
        self._recent = {}
        return ImageRows(0, 0, 1, Crop(length=length, tiles=1, width=side, height=side, pixels=bytes(3 * side * side)))

    def _encode(self, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        spec, share, stage = self._spec, self._share, self._stage
        tiles, results = self._tiles(crop) if share.rank == 0 else (), []
        for index in range(crop.tiles):  # one at a time, so that memory and rounding depend on no other
            x = self._empty(1, spec.patches_per_side**2 + spec.has_class_token, spec.hidden_size)
            for rank in range(self._group.size):
                if rank == share.rank:
                    with self._arithmetic:
                        x = stage.transform(x if rank else stage.embed(tiles[index]), layer_done).contiguous()
                if rank < self._group.size - 1:
                    self._group.broadcast(x, rank)
            results += [x] * share.is_last
        with self._arithmetic:
            embeddings = (
                stage.project(results, overview=crop.shrink) if results else self._empty(crop.length, self._width)
            )
        self._group.broadcast(embeddings, self._group.size - 1)
        return embeddings

    def _tiles(self, crop: Crop) -> Sequence[Tensor]:
        pixels = torch.frombuffer(crop.pixels, dtype=torch.uint8).view(1, crop.height, crop.width, 3)
        pixels = pixels.to(self._device, non_blocking=True)
        image, side = (pixels.permute(0, 3, 1, 2) / 255 - self._mean) / self._std, self._spec.tile
        if crop.shrink:
            image = functional.interpolate(image, (side, side), mode="bicubic")
        return image.to(self._dtype).tensor_split(crop.tiles, dim=3)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)
