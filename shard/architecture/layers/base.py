"""A layer, and what each kind of its two parts must say about itself."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from shard.architecture.cache import KvCacheSpec
from shard.architecture.layers.norm import NormSpec
from shard.architecture.sharding import RankShare
from shard.formats.slices import MatrixSlice, ParameterTable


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


class PartSpec(ABC):
    """A subclass is a frozen dataclass. Each rank computes a term of the part's result, and the terms are summed."""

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

    @abstractmethod
    def cache(self, share: RankShare) -> KvCacheSpec: ...


class FeedForwardSpec(PartSpec):
    """The part that works on each token alone."""

    activation: str  # the self-test runs the back end's products with it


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
    norms: LayerNormNames

    def parameters(self, context: LayerContext) -> ParameterTable:
        table: ParameterTable = {}
        for key, module in vars(self.norms).items():
            if module:
                table |= context.norm.parameters(key, context.prefix + module, context.hidden_size)
        for name, part in (("mixer", self.mixer), ("feed_forward", self.feed_forward)):
            table |= {f"{name}.{key}": entry for key, entry in part.parameters(context).items()}
        return table

    def activations_per_token(self, share: RankShare) -> int:
        return self.mixer.activations_per_token(share) + self.feed_forward.activations_per_token(share)
