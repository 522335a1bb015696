"""Lets a model of any size run without weights, to show what it caches and how it attends.

The meta device would not do: routers and caches branch on their tensors' values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shard.via_transformers.sequences import SequenceRunner

_MOST_REAL_ELEMENTS = 1 << 14  # a larger tensor is one number, repeated by its strides
_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, Tensor.matmul, Tensor.__matmul__}


def dry_runner(model: Any) -> SequenceRunner:
    """Takes over a model on the meta device. Its results have the right shapes, and mean nothing."""
    for module in model.modules():
        for members in (module._parameters, module._buffers, vars(module)):
            members.update({name: _stand_in(each) for name, each in members.items() if _is_on_meta(each)})
    return SequenceRunner(model, _WithoutProducts())


def _is_on_meta(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _stand_in(tensor: Tensor) -> Tensor:
    """Integers are 1, since a model may divide by them."""
    repeated = torch.tensor(0 if tensor.is_floating_point() else 1, dtype=tensor.dtype).expand(tensor.shape)
    return repeated if tensor.numel() > _MOST_REAL_ELEMENTS else repeated.clone()


class _WithoutProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) > 1:
            return torch.zeros(*args[0].shape[:-1], *args[1].shape[:-1])
        if func is functional.embedding:
            return torch.zeros(*args[0].shape, args[1].shape[-1])
        if func in _PRODUCTS and any(each.numel() > _MOST_REAL_ELEMENTS for each in args):
            return torch.zeros(func(*(each.to("meta") for each in args), **kwargs).shape)
        return func(*args, **kwargs)
