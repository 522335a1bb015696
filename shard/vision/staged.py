"""Runs crops through a vision tower whose layers are spread over the ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from shard.architecture.vision.spec import VisionSpec
from shard.architecture.vision.tensors import PREFIX, vision_slices
from shard.models.layers.binder import Binder
from shard.models.widening import Widening
from shard.parallel.group import RankGroup
from shard.vision.encoder import CHANNELS, Encoder
from shard.vision.modules import TowerStage
from shard_kernels.transfer import upload, upload_array
from shard_proto.v1.control_pb2 import VisionPlan
from shard_proto.v1.engine_pb2 import Crop


class StagedEncoder(Encoder):
    def __init__(self, spec: VisionSpec, plan: VisionPlan, binder: Binder, group: RankGroup) -> None:
        self._spec = spec
        self._share = binder.share
        self._group = group
        self._decoder_width = binder.spec.hidden_size
        self._device = binder.backend.settings.device
        self._dtype = binder.backend.settings.dtype
        self._mean = upload(list(plan.mean), torch.float32, self._device)[:, None, None]
        self._std = upload(list(plan.std), torch.float32, self._device)[:, None, None]

        state = self._load(binder)
        self._stage = TowerStage(spec, self._share, self._decoder_width).requires_grad_(False).eval()
        self._stage.load_state_dict(state, assign=True)
        self._stage.to(self._device)
        has_narrower_weights = any(tensor.dtype != self._dtype for tensor in state.values())
        self._arithmetic = Widening(self._stage, binder.backend) if has_narrower_weights else nullcontext()

    def costliest_crop(self) -> Crop:
        side = self._spec.tile
        rows = self._spec.tokens_per_side
        columns = rows + 1 if self._spec.kind == "xcomposer" else rows  # it ends each row with a separator
        return Crop(length=rows * columns, tiles=1, width=side, height=side, pixels=bytes(CHANNELS * side * side))

    def _load(self, binder: Binder) -> dict[str, Tensor]:
        state = {}
        for key, entry in vision_slices(binder.spec, self._share).items():
            tensor = binder.loader.tensor(key)
            is_matrix = entry.columns is not None  # which the back end has placed already
            state[key.removeprefix(PREFIX)] = tensor if is_matrix else tensor.to(self._device, self._dtype)
        return state

    def encode(self, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        # Only the first rank has the pixels, and only the last one needs the results.
        tiles: Sequence[Tensor | None] = self._tiles(crop) if self._share.is_first else [None] * crop.tiles
        results = []
        for tile in tiles:  # one at a time, so that memory and rounding depend on no other
            result = self._run_stages(tile, layer_done)
            if self._share.is_last:
                results.append(result)

        if self._share.is_last:
            with self._arithmetic:
                embeddings = self._stage.project(results, overview=crop.is_overview)
        else:
            embeddings = self._empty(crop.length, self._decoder_width)
        self._group.broadcast(embeddings, self._group.size - 1)
        return embeddings[None]

    def _run_stages(self, tile: Tensor | None, layer_done: Callable[[], None]) -> Tensor:
        """The ranks take turns, and each hands its result to the next."""
        x = self._empty(1, self._spec.positions(self._spec.tile), self._spec.hidden_size)
        for rank in range(self._group.size):
            if rank == self._share.rank:
                with self._arithmetic:
                    if tile is not None:
                        x = self._stage.embed(tile)
                    x = self._stage.transform(x, layer_done).contiguous()
            if rank < self._group.size - 1:
                self._group.broadcast(x, rank)
        return x

    def _tiles(self, crop: Crop) -> Sequence[Tensor]:
        """Each is [1, channels, side, side], normalised."""
        on_host = numpy.frombuffer(bytearray(crop.pixels), numpy.uint8).reshape(1, crop.height, crop.width, CHANNELS)
        pixels = upload_array(on_host, self._device).permute(0, 3, 1, 2)
        image = (pixels / 255 - self._mean) / self._std
        if crop.is_overview:
            image = functional.interpolate(image, (self._spec.tile, self._spec.tile), mode="bicubic")
        return image.to(self._dtype).tensor_split(crop.tiles, dim=3)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self._device)
