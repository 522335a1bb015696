"""Gemma 4's per-layer embeddings: a second table gives each layer a short vector for each token."""

from dataclasses import dataclass

from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.formats.slices import MatrixSlice, ParameterTable


@dataclass(frozen=True)
class LayerInputsSpec:
    """Ranks divide the table by token. The matrices are small, so every rank has them whole."""

    size: int  # of one layer's vector
    vocab_size: int
    activation: str
    image_token: int  # whose row of the table the positions of an image get

    def model_parameters(self, layers: int, hidden_size: int, norm: NormSpec, share: RankShare) -> ParameterTable:
        width = layers * self.size
        tokens = share.features(self.vocab_size)
        table: ParameterTable = {
            "table": MatrixSlice("model.embed_tokens_per_layer", self.vocab_size, width, (tokens,), range(width)),
            "projection": MatrixSlice.whole("model.per_layer_model_projection", width, hidden_size),
        }
        return table | norm.parameters("norm", "model.per_layer_projection_norm", self.size)

    def layer_parameters(self, prefix: str, hidden_size: int, norm: NormSpec) -> ParameterTable:
        table: ParameterTable = {
            "gate": MatrixSlice.whole(f"{prefix}per_layer_input_gate", self.size, hidden_size),
            "projection": MatrixSlice.whole(f"{prefix}per_layer_projection", hidden_size, self.size),
        }
        return table | norm.parameters("norm", f"{prefix}post_per_layer_input_norm", hidden_size)
