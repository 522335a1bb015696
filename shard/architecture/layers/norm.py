"""The normalisation that a model uses throughout."""

from dataclasses import dataclass

from shard.formats.slices import ParameterTable, TensorSlice


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centered: bool = False  # layer norm, which has a bias; otherwise RMS norm
    weight_offset: float = 0.0  # added to the stored weights

    def parameters(self, key: str, module: str, width: int) -> ParameterTable:
        table: ParameterTable = {f"{key}.weight": TensorSlice.whole(f"{module}.weight", width)}
        if self.centered:
            table[f"{key}.bias"] = TensorSlice.whole(f"{module}.bias", width)
        return table
