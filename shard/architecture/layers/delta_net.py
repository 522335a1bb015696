"""Gated DeltaNet, Qwen3.5's recurrent mixer. It keeps a state of one size, however long the sequence is."""

from dataclasses import dataclass, replace
from itertools import chain

from shard.architecture.cache import StateSpec
from shard.architecture.layers.base import LayerContext, MixerSpec
from shard.architecture.sharding import RankShare, scaled, shifted
from shard.checkpoint.errors import CheckpointError
from shard.formats.slices import MatrixSlice, ParameterTable, TensorSlice


@dataclass(frozen=True)
class DeltaNetNames:
    """Its modules and tensors in a checkpoint."""

    qkv: str = "linear_attn.in_proj_qkv"
    output_gate: str = "linear_attn.in_proj_z"
    strength: str = "linear_attn.in_proj_b"
    decay: str = "linear_attn.in_proj_a"
    convolution: str = "linear_attn.conv1d.weight"
    decay_rates: str = "linear_attn.A_log"
    step_biases: str = "linear_attn.dt_bias"
    norm: str = "linear_attn.norm.weight"
    output: str = "linear_attn.out_proj"


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    """Ranks divide the key heads, and each takes the value heads that go with its own."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    names: DeltaNetNames = DeltaNetNames()
    negates_rates: bool = False  # whether the decay rates are stored as their negatives, and not as their logarithms
    # Whether the value heads are stored in rounds, each with one of every key head, and not key head by key head.
    in_rounds: bool = False

    @property
    def max_ranks(self) -> int:
        return self.key_heads

    @property
    def rounds(self) -> int:
        return self.value_heads // self.key_heads if self.in_rounds else 1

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
        names = self.names
        prefix = context.prefix
        key_heads, _ = self.heads_of(context.share)
        key_width = self.key_heads * self.key_dim
        value_width = self.value_heads * self.value_dim
        channels = 2 * key_width + value_width
        by_round = self._stored_value_heads(context.share)
        value_heads = _in_turn(by_round)
        own_keys = scaled(key_heads, self.key_dim)
        own_values = [scaled(heads, self.value_dim) for heads in value_heads]
        own_channels = {
            "query": [own_keys],
            "key": [shifted(own_keys, key_width)],
            "value": [shifted(rows, 2 * key_width) for rows in own_values],
        }

        def projection(module: str, outputs: int, rows: list[range]) -> MatrixSlice:
            return context.input_projection(module, outputs, rows, bias=False)

        table: ParameterTable = {key: projection(names.qkv, channels, rows) for key, rows in own_channels.items()}
        table["output_gate"] = projection(names.output_gate, value_width, own_values)
        # These two are small, and an error in them compounds in the state.
        table["strength"] = replace(projection(names.strength, self.value_heads, value_heads), as_floats=True)
        table["decay"] = replace(projection(names.decay, self.value_heads, value_heads), as_floats=True)
        all_channels = tuple(chain.from_iterable(own_channels.values()))
        table["convolution"] = TensorSlice(prefix + names.convolution, (channels, 1, self.taps), all_channels)
        table["decay_rates"] = TensorSlice(prefix + names.decay_rates, (self.value_heads,), tuple(value_heads))
        table["step_biases"] = TensorSlice(prefix + names.step_biases, (self.value_heads,), tuple(value_heads))
        table["norm.weight"] = TensorSlice.whole(prefix + names.norm, self.value_dim)
        # The inputs of a quantised matrix cannot be reordered, so each round has a product of its own.
        for index, heads in enumerate(by_round):
            columns = scaled(heads, self.value_dim)
            table[f"output.{index}"] = context.output_projection(names.output, value_width, columns, bias=False)
        return table

    def cache(self, share: RankShare) -> StateSpec:
        _, value_heads = self.heads_of(share)
        memory = len(value_heads) * self.key_dim * self.value_dim
        return StateSpec(memory + (self.taps - 1) * self._channels(share))

    def activations_per_token(self, share: RankShare) -> int:
        return 12 * self._channels(share)  # the chunked form holds several copies in float32

    def _stored_value_heads(self, share: RankShare) -> list[range]:
        """Where this rank's are in each round."""
        key_heads, value_heads = self.heads_of(share)
        if not self.in_rounds:
            return [value_heads]
        return [shifted(key_heads, index * self.key_heads) for index in range(self.rounds)]

    def _channels(self, share: RankShare) -> int:
        key_heads, value_heads = self.heads_of(share)
        return 2 * len(key_heads) * self.key_dim + len(value_heads) * self.value_dim


def _in_turn(rounds: list[range]) -> list[range]:
    """The first head of each round, then the second of each, and so on."""
    if len(rounds) == 1:
        return rounds
    return [range(head, head + 1) for heads in zip(*rounds, strict=True) for head in heads]
