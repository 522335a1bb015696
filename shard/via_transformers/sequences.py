"""Runs one sequence at a time through a transformers model, with whatever the model keeps about it."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from shard.via_transformers.architecture import first_position

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")  # by model and by version of transformers
_ATTRIBUTES_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


@dataclass
class Memory:
    """All that a model keeps about one sequence."""

    length: int = 0
    cache: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)  # what it has put into its modules in place of the cache
    tokens: Tensor | None = None  # only for a model that computes the whole sequence each time

    def tensors(self) -> dict[str, Tensor]:
        """By paths such as ".cache.layers.3.keys"."""
        return dict(_tensors_in(self, "", set()))


def _tensors_in(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield path, value
        return
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if isinstance(value, list | tuple):
        members = dict(enumerate(value))
    for key, member in members.items():
        yield from _tensors_in(member, f"{path}.{key}", seen)


class SequenceRunner:
    """It must be made before the module first runs, to know what the module holds without any sequence."""

    def __init__(self, module: Any, arithmetic: AbstractContextManager[Any]) -> None:
        self.module = module
        self.arithmetic = arithmetic
        self._parameters = inspect.signature(module.forward).parameters
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self._parameters), None)
        self.passes_positions = "position_ids" in self._parameters and not first_position(module)
        # The places in which a module could keep a tensor from one call to the next, and what they hold at first.
        self._places = {
            f"{path}.{name}": (vars(owner), name, value)
            for path, owner in module.named_modules()
            for name, value in vars(owner).items()
            if (value is None or isinstance(value, Tensor)) and name not in _ATTRIBUTES_OF_EVERY_MODULE
        }

    def uncached(self, tokens: Tensor, last: int = 0) -> Tensor:
        """The float32 logits of the last so many tokens of a whole sequence, or of all."""
        return self._logits(self._call(Memory(), tokens, last, use_cache=False), last or len(tokens))

    def advance(self, memory: Memory, tokens: Tensor, last: int = 0) -> Tensor:
        """The same for tokens that continue a sequence."""
        assert self.cache_argument
        if memory.cache is None and self.module._supports_default_dynamic_cache():  # the others make their own
            memory.cache = transformers.DynamicCache(config=self.module.config.get_text_config(decoder=True))
        arguments = {self.cache_argument: memory.cache}
        if self.passes_positions:
            arguments["position_ids"] = torch.arange(len(tokens), device=tokens.device)[None] + memory.length
        output = self._call(memory, tokens, last, use_cache=True, **arguments)
        memory.cache = output.get(self.cache_argument, memory.cache)
        memory.length += len(tokens)
        return self._logits(output, last or len(tokens))

    def _call(self, memory: Memory, tokens: Tensor, last: int, **arguments: Any) -> Any:
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = last
        with self._lending(memory), self.arithmetic:
            return self.module(input_ids=tokens[None], return_dict=True, **arguments)

    @staticmethod
    def _logits(output: Any, last: int) -> Tensor:
        (logits,) = output.logits
        return torch.as_tensor(logits[-last:], dtype=torch.float32)

    @contextmanager
    def _lending(self, memory: Memory) -> Iterator[None]:
        """The modules hold this sequence's attributes meanwhile, and no other sequence ever sees them."""
        for path, value in memory.attributes.items():
            attributes, name, _ = self._places[path]
            attributes[name] = value
        try:
            yield
        finally:
            memory.attributes = {}
            for path, (attributes, name, initial) in self._places.items():
                if attributes.get(name, initial) is not initial:
                    memory.attributes[path] = attributes[name]
                    attributes[name] = initial
