"""A mixture of experts: its description, and the choice of experts in plain PyTorch, which defines it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shard_kernels.weights import Weight


@dataclass(frozen=True)
class Router:
    """Scores every expert for a row, in float32, and chooses the best. Of equal ones it takes the first."""

    weight: Tensor  # floats [expert, inputs]
    top_k: int
    bias: Tensor | None = None  # [expert], added to the logits
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Tensor | None = None  # [expert], added to the scores for the choice, but not to the weights
    # The experts form so many equal, consecutive groups. Only those of the `top_groups` may be chosen, and a group
    # counts as much as its two best experts together.
    groups: int = 1
    top_groups: int = 1
    renormalizes: bool = True  # whether the chosen scores are divided by their sum
    scales: Tensor | None = None  # [expert], which multiply the weights last


class Choices(NamedTuple):
    experts: Tensor  # int32 [row, top_k], best first
    weights: Tensor  # float32 [row, top_k]


@dataclass(frozen=True)
class Expert:
    """down(activation(gate(x)) * up(x)). All experts have the same shapes, but perhaps not the same forms."""

    gate: Weight
    up: Weight
    down: Weight
    gate_bias: Tensor | None = None  # both or neither
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True)
class Experts:
    experts: Sequence[Expert]
    activation: str
    top_k: int


def choose_experts(router: Router, x: Tensor) -> Choices:
    """The router's tensors are float32, on the device of x."""
    logits = torch.nn.functional.linear(x.float(), router.weight, router.bias)
    scores = logits.softmax(dim=1) if router.scoring == "softmax" else logits.sigmoid()
    merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.top_groups < router.groups:
        by_group = merits.view(len(x), router.groups, -1)
        group_merits = by_group.topk(2).values.sum(dim=2)
        is_out = torch.ones_like(group_merits, dtype=torch.bool)
        is_out.scatter_(1, _best(group_merits, router.top_groups), False)
        merits = by_group.masked_fill(is_out[:, :, None], -torch.inf).flatten(1)

    experts = _best(merits, router.top_k)
    weights = scores.gather(1, experts)
    if router.renormalizes:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    if router.scales is not None:
        weights *= router.scales[experts]
    return Choices(experts.int(), weights)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)[:, :count]
