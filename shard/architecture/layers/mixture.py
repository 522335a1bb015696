"""The feed-forward part that is a mixture of experts: a router chooses a few small MLPs for each token."""

from dataclasses import dataclass, replace
from typing import Literal

from shard.architecture.layers.base import FeedForwardSpec, LayerContext, PartSpec
from shard.architecture.layers.mlp import MlpNames, MlpSpec
from shard.architecture.sharding import RankShare
from shard.checkpoint.errors import CheckpointError
from shard.formats.slices import ParameterTable, TensorSlice, within


@dataclass(frozen=True)
class Routing:
    """`Router`, in shard_kernels/experts/definition.py, explains these."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    renormalizes: bool = True
    scale: float = 1.0  # of every chosen expert's weight
    bias: bool = False


@dataclass(frozen=True)
class MixtureNames:
    """Its modules and tensors in a checkpoint. "" means that there is none."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    choice_bias: str = ""
    expert_scales: str = ""
    shared_gate: str = ""  # its sigmoid multiplies the shared expert's result


@dataclass(frozen=True)
class MixtureSpec(FeedForwardSpec):
    """Every rank has its part of every expert, so the ranks' work is even whatever the router chooses."""

    experts: int
    size: int  # of one expert
    hidden_size: int
    activation: str
    routing: Routing
    bias: bool = False
    shared: MlpSpec | None = None  # an expert that every token gets
    interleaved: bool = False  # whether a stacked tensor has gate's and up's rows in turn, and not one after the other
    names: MixtureNames = MixtureNames()

    @property
    def parts(self) -> tuple[PartSpec, ...]:
        return (self, self.shared) if self.shared else (self,)

    def check(self) -> None:
        routing = self.routing
        group_size, remainder = divmod(self.experts, routing.groups)
        is_grouped = routing.top_groups < routing.groups
        if remainder or routing.top_groups > routing.groups or (is_grouped and group_size < 2):
            raise CheckpointError(
                f"config.json takes the best {routing.top_groups} of {routing.groups} groups of experts, "
                f"which its {self.experts} experts do not make"
            )
        if routing.top_k > group_size * routing.top_groups:
            raise CheckpointError(
                f"config.json chooses {routing.top_k} experts for each token, of only {group_size * routing.top_groups}"
            )

    def expert(self, index: int) -> MlpSpec:
        module = f"{self.names.experts}.{index}"
        names = MlpNames(f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj")
        return MlpSpec(self.size, self.activation, self.bias, names)

    def parameters(self, context: LayerContext) -> ParameterTable:
        names = self.names
        router = context.whole_matrix(names.router, self.experts, context.hidden_size, bias=self.routing.bias)
        table: ParameterTable = {"router": replace(router, as_floats=True)}
        for key, tensor in (("choice_bias", names.choice_bias), ("expert_scales", names.expert_scales)):
            if tensor:
                table[key] = TensorSlice.whole(context.prefix + tensor, self.experts)
        for index in range(self.experts):
            table |= within(str(index), self.expert(index).parameters(context))
        if self.shared:
            table |= within("shared", self.shared.parameters(context))
        if names.shared_gate:
            gate = context.whole_matrix(names.shared_gate, 1, context.hidden_size)
            table["shared_gate"] = replace(gate, as_floats=True)
        return table

    def activations_per_token(self, share: RankShare) -> int:
        of_one_expert = self.expert(0).activations_per_token(share) + 2 * self.hidden_size
        of_shared = self.shared.activations_per_token(share) if self.shared else 0
        return self.routing.top_k * of_one_expert + of_shared + 8 * self.experts


@dataclass(frozen=True)
class SideBySideNorms:
    """Their modules in a checkpoint."""

    before_dense: str = "pre_feedforward_layernorm"
    after_dense: str = "post_feedforward_layernorm_1"
    before_mixture: str = "pre_feedforward_layernorm_2"
    after_mixture: str = "post_feedforward_layernorm_2"


@dataclass(frozen=True)
class SideBySideSpec(FeedForwardSpec):
    """Gemma 4's sum of a dense MLP and a mixture. Each has norms of its own before and after, and so has the router."""

    dense: MlpSpec
    mixture: MixtureSpec
    norms: SideBySideNorms = SideBySideNorms()
    router_scale: str = "router.scale"  # the tensor that is the weight of the router's norm

    @property
    def parts(self) -> tuple[PartSpec, ...]:
        return self, self.dense, *self.mixture.parts

    def parameters(self, context: LayerContext) -> ParameterTable:
        router_scale = TensorSlice.whole(context.prefix + self.router_scale, context.hidden_size)
        table: ParameterTable = {"router_scale": router_scale}
        for key, module in vars(self.norms).items():
            table |= context.norm.parameters(key, context.prefix + module, context.hidden_size)
        table |= within("dense", self.dense.parameters(context))
        return table | within("mixture", self.mixture.parameters(context))

    def activations_per_token(self, share: RankShare) -> int:
        of_parts = self.dense.activations_per_token(share) + self.mixture.activations_per_token(share)
        return of_parts + 4 * self.mixture.hidden_size
