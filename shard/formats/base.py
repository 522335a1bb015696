"""What preflight, the planner and the loader need to know about a weight format."""

from abc import ABC, abstractmethod

from shard.formats.slices import MatrixSlice, TensorSlice


class WeightFormat(ABC):
    # What a loaded matrix is to the kernels: a key of `shard_kernels.weights.FORMS`. Formats may share a form.
    form: str
    # Ranks may divide a matrix only at multiples of this many outputs or inputs. Attention is always divided by
    # whole heads, so this must divide the head size.
    cut_unit: int = 1

    @abstractmethod
    def stored_tensors(self, matrix: MatrixSlice) -> dict[str, TensorSlice]:
        """The tensors of the checkpoint that make this matrix, by the names under which its converter gets them."""

    @abstractmethod
    def loaded_bytes(self, matrix: MatrixSlice, float_size: int) -> int:
        """The memory of this matrix once it is loaded, on a device that keeps a float weight in `float_size` bytes."""

    @property
    def loads_in_place(self) -> bool:
        """Whether the kernels use the stored tensor itself, so that a tied head can share it with the embedding."""
        return self.form == "float"
