"""Gives a step the embeddings of its crops. A spare imports this module, and with it all that a tower needs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shard.batch import ImageRows
from shard.models.layers.binder import Binder
from shard.models.mapped_files import WeightFiles
from shard.models.step import ImageEmbeddings
from shard.parallel.group import RankGroup
from shard.vision.ahead import EncodingAhead
from shard.vision.encoder import Encoder
from shard.vision.staged import StagedEncoder
from shard.vision.whole import WholeEncoder
from shard_kernels.transfer import upload
from shard_proto.v1.control_pb2 import ModelPlan
from shard_proto.v1.engine_pb2 import Crop


class Tower:
    def __init__(self, encoder: Encoder, device: torch.device) -> None:
        self._encoder = encoder
        self._device = device
        # The embeddings of the last step's crops, by key, since a step may end in the middle of one. The scheduler
        # counts on these being kept, and every rank keeps the same ones, or their broadcasts would not pair up.
        self._recent: dict[bytes, Tensor] = {}
        self._ahead: EncodingAhead | None = None

    def encode_ahead(self, layer_done: Callable[[], None], clock: Callable[[], float]) -> EncodingAhead | None:
        """On rank 0, has crops encoded before their steps from now on, if one could take too long for a step."""
        if isinstance(self._encoder, WholeEncoder) and self._device.type == "cpu":
            self._ahead = EncodingAhead(self._encoder, lambda crop: crop.key in self._recent, layer_done, clock)
        return self._ahead

    def embed(self, images: Sequence[ImageRows], layer_done: Callable[[], None]) -> ImageEmbeddings:
        keys = {image.crop.key for image in images}
        self._recent = {key: encoded for key, encoded in self._recent.items() if key in keys}
        rows: list[int] = []
        parts = []
        for row, offset, length, crop in images:
            if crop.key not in self._recent:
                self._recent[crop.key] = self._embeddings_of(crop, layer_done)
            row_ends = self._encoder.row_ends(crop)
            offsets = [each for each in range(offset, offset + length) if each not in row_ends]
            rows += [row + each - offset for each in offsets]
            parts.append(self._recent[crop.key].index_select(1, upload(offsets, torch.int64, self._device)))
        embeddings, *additions = torch.cat(parts, dim=1)
        return ImageEmbeddings(upload(rows, torch.int64, self._device), embeddings, additions)

    def blank(self) -> ImageRows:
        """One row of the costliest crop, which has to be encoded anew, for measuring memory."""
        self._recent = {}
        return ImageRows(row=0, offset=0, length=1, crop=self._encoder.costliest_crop())

    def _embeddings_of(self, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        if self._ahead and self._ahead.is_ready(crop):
            return self._ahead.take(crop)
        return self._encoder.encode(crop, layer_done)


def load_tower(plan: ModelPlan, binder: Binder, files: WeightFiles, group: RankGroup) -> Tower:
    spec = binder.spec.vision
    encoder = StagedEncoder(spec, plan.vision, binder, group) if spec else WholeEncoder(plan, binder, files, group)
    return Tower(encoder, binder.backend.settings.device)
