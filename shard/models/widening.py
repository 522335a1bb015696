"""Lets a transformers model compute in a wider type than its matrices are stored in, without copying them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shard_kernels.interface import Backend, Linear, LinearOp

_PRODUCTS = {torch.matmul, torch.bmm, torch.addmm, torch.einsum, Tensor.matmul, Tensor.__matmul__}


class Widening(TorchFunctionMode):
    """Sends products with weights to the back end, which on the CPU reads them in place."""

    def __init__(self, model: torch.nn.Module, backend: Backend) -> None:
        super().__init__()
        self._backend, self._dtype = backend, backend.settings.dtype
        for parameter in model.parameters():
            if parameter.ndim < 2:
                parameter.data = parameter.data.to(self._dtype)
        self._storages = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
        self._bound: dict[tuple[object, ...], LinearOp] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func in _PRODUCTS:
            args = [each.to(self._dtype) if isinstance(each, Tensor) else each for each in args]
        result = func(*args, **kwargs)
        return result.to(self._dtype) if func is functional.embedding else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = input.to(self._dtype)
        if weight.untyped_storage().data_ptr() not in self._storages or not x.numel():
            out = functional.linear(x, weight.to(self._dtype))
        else:
            if (key := (weight.data_ptr(), weight.shape, weight.stride())) not in self._bound:
                self._bound[key] = self._backend.linear(Linear([weight]))
            out = self._bound[key](x.reshape(-1, x.shape[-1]).contiguous()).clone().view(*x.shape[:-1], -1)
        return out if bias is None else out + bias
