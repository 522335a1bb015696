"""The two forms in which a matrix reaches the kernels. Every back end has a product for each.

The products are chosen in `EagerBackend._product`, in eager.py, and in `CpuBackend._matrix`, in cpu/backend.py.
"""

from dataclasses import dataclass

from torch import Tensor

from shard_kernels.packed.weight import PackedWeight


@dataclass(frozen=True)
class FloatWeight:
    values: Tensor  # [outputs, inputs]

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]


Weight = FloatWeight | PackedWeight
