"""Chooses a model's route, and measures its own cache, in a dry run. Preflight and the shards both do this."""

from collections import Counter
from dataclasses import dataclass
from math import lcm
from typing import Any

import torch
from torch import Tensor

from shard.architecture.cache import CacheSpec, KvCacheSpec, StateSpec
from shard.via_transformers.architecture import UnsupportedError, max_positions
from shard.via_transformers.dry_run import dry_runner
from shard.via_transformers.plain_attention import NotPlainError, find_plain_attentions
from shard.via_transformers.sequences import Memory, SequenceRunner
from shard_kernels.interface import Attention

_PROMPT_TOKENS = 4


@dataclass(frozen=True)
class Survey:
    vocab_size: int
    max_positions: int
    own_caches: list[CacheSpec]  # what transformers keeps for a sequence; nothing if it computes all of it each time
    attentions: list[Attention]  # for the paged route, if that is the one
    obstacle: str  # otherwise why it is not, as a clause about the model


def survey(model: Any) -> Survey:
    """Uses up a model on the meta device."""
    runner = dry_runner(model)
    limit = max_positions(model)
    with torch.inference_mode():
        vocab_size = _vocabulary_size(runner)
        own_caches = _measure_caches(runner)
        try:
            return Survey(vocab_size, limit, own_caches, find_plain_attentions(runner, limit), obstacle="")
        except NotPlainError as error:
            return Survey(vocab_size, limit, own_caches, [], obstacle=str(error))


def _tokens(count: int) -> Tensor:
    return torch.ones(count, dtype=torch.int64)


def _vocabulary_size(runner: SequenceRunner) -> int:
    try:
        logits = runner.uncached(_tokens(_PROMPT_TOKENS), last=1)
    except Exception as error:  # any of hundreds of architectures
        reason = str(error).strip().partition("\n")[0]
        raise UnsupportedError(f"transformers cannot run it on text alone ({type(error).__name__}: {reason})") from None
    if logits.ndim != 2:
        raise UnsupportedError("it predicts several tokens for each position")
    return logits.shape[-1]


def _measure_caches(runner: SequenceRunner) -> list[CacheSpec]:
    """A tensor that grows with the sequence is counted by token, and any other as recurrent state."""
    if not runner.cache_argument:
        return []
    memory = Memory()
    try:
        runner.advance(memory, _tokens(_PROMPT_TOKENS), last=1)
        group_sizes = _record_group_sizes(memory.cache)
        runner.advance(memory, _tokens(1), last=1)
        before = {path: tensor.numel() for path, tensor in memory.tensors().items()}
        period = lcm(*group_sizes)
        runner.advance(memory, _tokens(period), last=1)
    except Exception:  # its cache is broken, and it runs without one
        return []

    windows = _windows(memory.cache)
    by_window: Counter[int] = Counter()
    state = 0
    for path, tensor in memory.tensors().items():
        growth = tensor.numel() - before.get(path, 0)
        if window := windows.get(id(tensor)):
            by_window[window] += tensor.numel() // tensor.shape[-2]
        elif growth > 0:
            by_window[0] += -(-growth // period)
        elif tensor.is_floating_point():
            state += tensor.numel()
    caches: list[CacheSpec] = [KvCacheSpec(1, width, window, has_values=False) for window, width in by_window.items()]
    return [*caches, StateSpec(state)] if state else caches


def _record_group_sizes(cache: Any) -> set[int]:
    """From now on the set gets the number of tokens for which each compressed cache keeps one entry."""
    sizes: set[int] = set()
    update = getattr(cache, "update_compressed_states", None)

    def recording(
        states: Any, layer_idx: int, attention_mask: Any, query_length: int, *args: Any, **kwargs: Any
    ) -> Any:
        sizes.add(args[0] if args else kwargs.get("group_size", 1))
        return update and update(states, layer_idx, attention_mask, query_length, *args, **kwargs)

    if update:
        cache.update_compressed_states = recording
    return sizes


def _windows(cache: Any) -> dict[int, int]:
    """Of the keys and values of which only the latest are kept, by the tensor's id."""
    sliding = [layer for layer in getattr(cache, "layers", ()) if getattr(layer, "is_sliding", False)]
    return {
        id(tensor): layer.sliding_window
        for layer in sliding
        for tensor in (layer.keys, layer.values)
        if tensor is not None and tensor.numel()
    }
