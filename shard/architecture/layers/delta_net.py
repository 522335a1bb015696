"""Gated DeltaNet, Qwen3.5's recurrent mixer. It keeps a state of one size, however long the sequence is."""

from dataclasses import dataclass, replace

from shard.architecture.cache import StateSpec
from shard.architecture.layers.base import LayerContext, MixerSpec
from shard.architecture.sharding import RankShare, scaled, shifted
from shard.checkpoint.errors import CheckpointError
from shard.formats.slices import MatrixSlice, ParameterTable, TensorSlice


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    """Ranks divide the key heads, and each takes the value heads that go with its own."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def max_ranks(self) -> int:
        return self.key_heads

    def check(self) -> None:
        if self.value_heads % self.key_heads:
            raise CheckpointError(
                f"config.json has {self.value_heads} linear value heads, which {self.key_heads} key heads do not divide"
            )

    def heads_of(self, share: RankShare) -> tuple[range, range]:
        """This rank's key heads and value heads."""
        key_heads = share.items(self.key_heads)
        return key_heads, scaled(key_heads, self.value_heads // self.key_heads)

    def parameters(self, context: LayerContext) -> ParameterTable:
        prefix = f"{context.prefix}linear_attn."
        key_heads, value_heads = self.heads_of(context.share)
        key_width = self.key_heads * self.key_dim
        value_width = self.value_heads * self.value_dim
        channels = 2 * key_width + value_width
        own_keys = scaled(key_heads, self.key_dim)
        own_values = scaled(value_heads, self.value_dim)
        own_channels = {
            "query": own_keys,
            "key": shifted(own_keys, key_width),
            "value": shifted(own_values, 2 * key_width),
        }

        def projection(module: str, outputs: int, rows: range) -> MatrixSlice:
            return context.input_projection(f"linear_attn.{module}", outputs, [rows], bias=False)

        table: ParameterTable = {key: projection("in_proj_qkv", channels, rows) for key, rows in own_channels.items()}
        table["output_gate"] = projection("in_proj_z", value_width, own_values)
        # These two are small, and an error in them compounds in the state.
        table["strength"] = replace(projection("in_proj_b", self.value_heads, value_heads), as_floats=True)
        table["decay"] = replace(projection("in_proj_a", self.value_heads, value_heads), as_floats=True)
        table["convolution"] = TensorSlice(
            f"{prefix}conv1d.weight", (channels, 1, self.taps), (*own_channels.values(),)
        )
        table["decay_logs"] = TensorSlice(f"{prefix}A_log", (self.value_heads,), (value_heads,))
        table["step_biases"] = TensorSlice(f"{prefix}dt_bias", (self.value_heads,), (value_heads,))
        table["norm.weight"] = TensorSlice.whole(f"{prefix}norm.weight", self.value_dim)
        table["output"] = context.output_projection("linear_attn.out_proj", value_width, own_values, bias=False)
        return table

    def cache(self, share: RankShare) -> StateSpec:
        _, value_heads = self.heads_of(share)
        memory = len(value_heads) * self.key_dim * self.value_dim
        return StateSpec(memory + (self.taps - 1) * self._channels(share))

    def activations_per_token(self, share: RankShare) -> int:
        return 12 * self._channels(share)  # the chunked form holds several copies in float32

    def _channels(self, share: RankShare) -> int:
        key_heads, value_heads = self.heads_of(share)
        return 2 * len(key_heads) * self.key_dim + len(value_heads) * self.value_dim
