"""The dense feed-forward part: up, an activation, and down."""

from dataclasses import dataclass

from shard.architecture.layers.base import FeedForwardSpec, LayerContext
from shard.architecture.sharding import RankShare, shifted
from shard.formats.slices import ParameterTable, mark_fused


@dataclass(frozen=True)
class MlpNames:
    """Its modules in a checkpoint. The defaults are Llama's."""

    gate: str = "mlp.gate_proj"  # "" without a gate; the same as `up` if one matrix holds the gate's rows, then up's
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"


@dataclass(frozen=True)
class MlpSpec(FeedForwardSpec):
    size: int
    activation: str
    bias: bool = False
    names: MlpNames = MlpNames()

    @property
    def gated(self) -> bool:
        """Whether it computes activation(gate) * up, rather than activation(up)."""
        return bool(self.names.gate)

    def parameters(self, context: LayerContext) -> ParameterTable:
        names = self.names
        own = context.share.features(self.size)
        is_fused = names.gate == names.up
        stored_rows = 2 * self.size if is_fused else self.size
        up_rows = shifted(own, self.size) if is_fused else own

        projections = {}
        if self.gated:
            projections["gate"] = context.input_projection(names.gate, stored_rows, [own], bias=self.bias)
        projections["up"] = context.input_projection(names.up, stored_rows, [up_rows], bias=self.bias)
        table: ParameterTable = {**mark_fused(projections)}
        table["down"] = context.output_projection(names.down, self.size, own, bias=self.bias)
        return table

    def activations_per_token(self, share: RankShare) -> int:
        return 4 * len(share.features(self.size))  # gate, up, the activation and their product
