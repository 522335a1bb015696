"""Gemma 4's per-layer embeddings: a second table gives each layer a short vector for each token."""

from dataclasses import dataclass

from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.formats.slices import MatrixSlice, ParameterTable


@dataclass(frozen=True)
class LayerInputsNames:
    """Its modules in a checkpoint. The last three are in each layer."""

    table: str = "model.embed_tokens_per_layer"
    projection: str = "model.per_layer_model_projection"
    norm: str = "model.per_layer_projection_norm"
    layer_gate: str = "per_layer_input_gate"
    layer_projection: str = "per_layer_projection"
    layer_norm: str = "post_per_layer_input_norm"


@dataclass(frozen=True)
class LayerInputsSpec:
    """Ranks divide the table by token. The matrices are small, so every rank has them whole."""

    size: int  # of one layer's vector
    vocab_size: int
    activation: str
    image_token: int  # whose row of the table the positions of an image get
    names: LayerInputsNames = LayerInputsNames()

    def model_parameters(self, layers: int, hidden_size: int, norm: NormSpec, share: RankShare) -> ParameterTable:
        width = layers * self.size
        tokens = share.features(self.vocab_size)
        table: ParameterTable = {
            "table": MatrixSlice(self.names.table, self.vocab_size, width, (tokens,), range(width)),
            "projection": MatrixSlice.whole(self.names.projection, width, hidden_size),
        }
        return table | norm.parameters("norm", self.names.norm, self.size)

    def layer_parameters(self, prefix: str, hidden_size: int, norm: NormSpec) -> ParameterTable:
        table: ParameterTable = {
            "gate": MatrixSlice.whole(prefix + self.names.layer_gate, self.size, hidden_size),
            "projection": MatrixSlice.whole(prefix + self.names.layer_projection, hidden_size, self.size),
        }
        return table | norm.parameters("norm", prefix + self.names.layer_norm, hidden_size)
