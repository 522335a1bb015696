"""Makes a whole language model compute as if its matrices had the wider type of its arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shard.models.widening import Widening

_GET_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_FURTHER_PRODUCTS = {torch.mm, torch.baddbmm, torch.conv1d, torch.conv2d, torch.tensordot, Tensor.mm}


class ModelWidening(Widening):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _GET_DTYPE and self._is_narrow(args[0]):
            return self._dtype  # many models round their activations to the type of the next weight
        if func is torch.bmm and self._is_narrow(args[1]):  # a stack of experts is too large to be widened at once
            inputs, stack = args
            return torch.stack([x @ matrix.to(self._dtype) for x, matrix in zip(inputs, stack, strict=True)])
        if func in _FURTHER_PRODUCTS:
            args = [each.to(self._dtype) if self._is_narrow(each) else each for each in args]
        return super().__torch_function__(func, types, args, kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_narrow(weight) and weight.is_contiguous():
            return super()._linear(input, weight, bias)
        return functional.linear(input.to(self._dtype), weight.to(self._dtype), bias)

    def _is_narrow(self, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.dtype == self._backend.settings.weight_dtype
            and value.untyped_storage().data_ptr() in self._weight_storages
        )
