"""A layer, and what each kind of its two parts must say about itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from shard.architecture.cache import CacheSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.formats.slices import MatrixSlice, ParameterTable, TensorSlice, within


@dataclass(frozen=True)
class LayerContext:
    """Where in which model a part stands, and for which rank it is being described."""

    prefix: str  # what the checkpoint's names in this layer start with
    hidden_size: int
    norm: NormSpec
    share: RankShare
    transposed: bool  # whether the checkpoint keeps its matrices as [inputs, outputs]

    def input_projection(self, module: str, outputs: int, rows: list[range], *, bias: bool) -> MatrixSlice:
        """It reads the whole hidden state, and gives this rank's rows of the outputs."""
        columns = range(self.hidden_size)
        return MatrixSlice(self.prefix + module, outputs, len(columns), tuple(rows), columns, bias, self.transposed)

    def output_projection(self, module: str, inputs: int, columns: range, *, bias: bool) -> MatrixSlice:
        """It reads this rank's columns of the inputs. The ranks' results are summed, so only one adds the bias."""
        rows = range(self.hidden_size)
        has_bias = bias and self.share.is_first
        return MatrixSlice(self.prefix + module, len(rows), inputs, (rows,), columns, has_bias, self.transposed)

    def whole_matrix(self, module: str, outputs: int, inputs: int, *, bias: bool = False) -> MatrixSlice:
        """Every rank computes all of it."""
        return replace(MatrixSlice.whole(self.prefix + module, outputs, inputs), has_bias=bias)


class PartSpec(ABC):
    """A subclass is a frozen dataclass. Each rank computes a term of the part's result, and the terms are summed."""

    @property
    def parts(self) -> tuple["PartSpec", ...]:
        """Itself, and any parts that it is made of."""
        return (self,)

    def check(self) -> None:  # noqa: B027
        """Raises a CheckpointError if the sizes that config.json gave do not fit together."""

    @abstractmethod
    def parameters(self, context: LayerContext) -> ParameterTable:
        """This rank's parameters, by the names under which the part's operation asks for them."""

    @abstractmethod
    def activations_per_token(self, share: RankShare) -> int:
        """An upper estimate of the numbers that it holds for each token while it computes, for the planner."""


class MixerSpec(PartSpec):
    """The part that carries information from token to token, and so the only one with a cache."""

    @property
    @abstractmethod
    def max_ranks(self) -> int:
        """Among how many ranks it can be divided."""

    @property
    def max_positions(self) -> int | None:
        """How far its encoding of positions reaches, if it has one."""
        return None

    @abstractmethod
    def cache(self, share: RankShare) -> CacheSpec | None:
        """None if it reads another layer's."""


class FeedForwardSpec(PartSpec):
    """The part that works on each token alone."""


@dataclass(frozen=True)
class LayerNormNames:
    """The modules of a layer's norms. The defaults are Llama's, and "" means that there is no such norm."""

    before_mixer: str = "input_layernorm"
    after_mixer: str = ""
    before_feed_forward: str = "post_attention_layernorm"
    after_feed_forward: str = ""


@dataclass(frozen=True)
class LayerSpec:
    """Adds the mixer's result to the hidden state, and then the feed-forward part's."""

    mixer: MixerSpec
    feed_forward: FeedForwardSpec
    norms: LayerNormNames = LayerNormNames()
    scalar: str = ""  # the tensor by which the hidden state is multiplied last, if there is one

    def parameters(self, context: LayerContext) -> ParameterTable:
        table: ParameterTable = {}
        for key, module in vars(self.norms).items():
            if module:
                table |= context.norm.parameters(key, context.prefix + module, context.hidden_size)
        table |= within("mixer", self.mixer.parameters(context))
        table |= within("feed_forward", self.feed_forward.parameters(context))
        if self.scalar:
            table["scalar"] = TensorSlice.whole(context.prefix + self.scalar, 1)
        return table

    def activations_per_token(self, share: RankShare) -> int:
        return sum(part.activations_per_token(share) for part in (self.mixer, self.feed_forward))
