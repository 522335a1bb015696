"""Runs a vision tower that is taken whole from transformers. Rank 0 holds it, and sends the others its results."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from PIL import Image
from torch import Tensor

from shard.architecture.catalog import read_all
from shard.architecture.vision.sizing import crop_of_size, largest_size, row_ends
from shard.models.layers.binder import Binder
from shard.models.mapped_files import WeightFiles
from shard.models.widening import Widening
from shard.parallel.group import RankGroup
from shard.vision.blocks import InBlocks
from shard.vision.encoder import CHANNELS, Encoder
from shard.vision.features import ImageFeatures
from shard_kernels.interface import Backend
from shard_kernels.transfer import upload
from shard_proto.v1.control_pb2 import ModelPlan
from shard_proto.v1.engine_pb2 import Crop


class WholeEncoder(Encoder):
    def __init__(self, plan: ModelPlan, binder: Binder, files: WeightFiles, group: RankGroup) -> None:
        self._images = plan.vision.whole
        self._group = group
        self._decoder_width = binder.spec.hidden_size
        self._device = binder.backend.settings.device
        self._dtype = binder.backend.settings.dtype
        self._features: ImageFeatures | None = None
        self._arithmetic: AbstractContextManager[object] = nullcontext()
        if not binder.share.is_first:
            return
        self._features = ImageFeatures(json.loads(plan.config_json), json.loads(self._images.processor_json))
        weights = _read_weights(self._features, files, binder.backend)
        self._features.assign(weights, self._device)
        if any(tensor.dtype != self._dtype for tensor in weights.values()):
            self._arithmetic = Widening(self._features.model, binder.backend)

    def encode(self, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        return self.share(self.encode_alone(crop, layer_done))

    def encode_alone(self, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        """The part that needs no other rank. All but rank 0 get zeros.

        A step may run inside `layer_done`, since `Widening` has by then copied each product out of the shared buffer.
        """
        shape = (1 + self._images.additions, crop.length, self._decoder_width)
        encoded = torch.zeros(shape, dtype=self._dtype, device=self._device)
        if self._features:
            separators = self.row_ends(crop)
            offsets = [offset for offset in range(crop.length) if offset not in separators]
            features = self._compute(self._features, crop, layer_done)
            encoded.index_copy_(1, upload(offsets, torch.int64, self._device), features)
        return encoded

    def share(self, encoded: Tensor) -> Tensor:
        # The supervisor takes a rank that waits here for stalled only if rank 0 makes no progress.
        self._group.broadcast(encoded, 0)
        return encoded

    def costliest_crop(self) -> Crop:
        crop = crop_of_size(self._images, largest_size(self._images))
        crop.pixels = bytes(CHANNELS * crop.width * crop.height)
        return crop

    def row_ends(self, crop: Crop) -> range:
        return row_ends(self._images, crop)

    def _compute(self, features: ImageFeatures, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        """One image at a time, so that memory and rounding depend on no other."""
        image = Image.frombytes("RGB", (crop.width, crop.height), crop.pixels)
        inputs = {
            name: tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
            for name, tensor in features.preprocess(image).items()
        }
        with self._arithmetic, InBlocks(layer_done):
            return features.compute(inputs).to(self._dtype)


def _read_weights(features: ImageFeatures, files: WeightFiles, backend: Backend) -> dict[str, Tensor]:
    """A matrix comes as the back end wants it, on the CPU in place in its file."""
    found = read_all(files.paths)
    stored_names = features.family.stored_names(found)
    matrices = set(features.matrix_names())
    weights = {}
    for name in features.shapes:
        stored = found[stored_names[name]]
        view = files.view(stored)
        files.read_in(stored, view, counts=False)
        is_matrix = name in matrices
        weights[name] = backend.place(view) if is_matrix else view.to(backend.settings.device, backend.settings.dtype)
        if weights[name] is not view:
            files.evict(stored, view)
    return weights
