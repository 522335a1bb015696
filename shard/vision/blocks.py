"""Cuts a tower's large operations into blocks of rows, so that no image takes much memory, or time without progress."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

BLOCK_ROWS = 1024


class InBlocks(TorchFunctionMode):
    """While it is entered, products and attention call `block_done` as they go."""

    def __init__(self, block_done: Callable[[], None]) -> None:
        super().__init__()
        self._block_done = block_done

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            return self._linear(*args, **kwargs)
        if func is functional.scaled_dot_product_attention and not kwargs.get("is_causal"):
            return self._attend(*args, **kwargs)
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = input.reshape(-1, input.shape[-1])
        out = self._join(lambda block: functional.linear(rows[block], weight, bias), len(rows))
        return out.view(*input.shape[:-1], -1)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        def attend(block: slice) -> Tensor:
            mask = attn_mask if attn_mask is None or attn_mask.shape[-2] == 1 else attn_mask[..., block, :]
            return functional.scaled_dot_product_attention(query[..., block, :], key, value, mask, **options)

        rows = query.shape[-2]
        if rows <= BLOCK_ROWS:  # a layer may have hundreds of small windows, which are not worth a report each
            return attend(slice(None))
        return self._join(attend, rows)

    def _join(self, compute: Callable[[slice], Tensor], rows: int) -> Tensor:
        parts = []
        for start in range(0, rows, BLOCK_ROWS):
            parts.append(compute(slice(start, start + BLOCK_ROWS)))
            self._block_done()
        return torch.cat(parts, dim=-2) if len(parts) > 1 else parts[0]
