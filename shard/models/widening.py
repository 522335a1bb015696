"""Lets a transformers module compute in a wider type than its matrices are stored in, without copying them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shard_kernels.interface import Backend, Linear, LinearOp
from shard_kernels.weights import FloatWeight

_OTHER_PRODUCTS = {torch.matmul, torch.bmm, torch.addmm, torch.einsum, Tensor.matmul, Tensor.__matmul__}


class Widening(TorchFunctionMode):
    """While it is entered, products with the module's weights go to the back end, which on the CPU reads in place."""

    def __init__(self, module: torch.nn.Module, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._dtype = backend.settings.dtype
        for parameter in module.parameters():
            if parameter.ndim < 2:  # small enough to be widened for good
                parameter.data = parameter.data.to(self._dtype)
        # By storage, since a module may multiply with a view of a weight, such as one expert's.
        self._weight_storages = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
        self._products: dict[tuple[object, ...], LinearOp] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func in _OTHER_PRODUCTS:
            args = [each.to(self._dtype) if isinstance(each, Tensor) else each for each in args]
        result = func(*args, **kwargs)
        return result.to(self._dtype) if func is functional.embedding else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = input.to(self._dtype)
        is_a_weight = weight.untyped_storage().data_ptr() in self._weight_storages
        if is_a_weight and x.numel():
            rows = x.reshape(-1, x.shape[-1]).contiguous()
            out = self._product_with(weight)(rows).clone()  # out of the back end's shared buffer
            out = out.view(*x.shape[:-1], -1)
        else:
            out = functional.linear(x, weight.to(self._dtype))
        return out if bias is None else out + bias

    def _product_with(self, weight: Tensor) -> LinearOp:
        key = (weight.data_ptr(), weight.shape, weight.stride())
        if key not in self._products:
            self._products[key] = self._backend.linear(Linear([FloatWeight(weight)]))
        return self._products[key]
