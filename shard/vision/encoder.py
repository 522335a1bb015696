"""What the two kinds of vision tower have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from shard_proto.v1.engine_pb2 import Crop

CHANNELS = 3


class Encoder(ABC):
    @abstractmethod
    def encode(self, crop: Crop, layer_done: Callable[[], None]) -> Tensor:
        """Gives [1 + additions, the crop's length, width]: the embeddings, and then what is added after each layer.

        Every rank takes part and gets the result, though only the first has the pixels.
        """

    @abstractmethod
    def costliest_crop(self) -> Crop:
        """A black one that takes as much memory as any."""

    def row_ends(self, crop: Crop) -> range:
        """The offsets in a crop at which the decoder keeps the embedding of the prompt's token."""
        return range(0)
