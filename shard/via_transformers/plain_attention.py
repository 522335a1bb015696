"""Decides whether our paged attention computes what a model's own does, on sequences of any length.

A short trial cannot tell, since windows, chunks and sparse attention only bite on long ones. So a dry run looks at the
rule of each mask, and at what each layer hands to attention. Whatever is not known to be plain counts as different.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from shard.via_transformers.architecture import layers_of
from shard.via_transformers.sequences import Memory, SequenceRunner
from shard_kernels.interface import Attention

_OBSERVER_NAME = "shardkeeper_observer"
_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
_KNOWN_OPTIONS = {"dropout", "scaling", "softcap", "sliding_window"}  # of which the mask has the last
_OUR_OWN_ARGUMENTS = {"position_ids", "use_cache", "return_dict", "logits_to_keep"}  # which a model may pass on
_TOKENS = 5
_FARTHEST_PROBED = 1 << 20


class NotPlainError(Exception):
    """Its text says why, as a clause about the model."""


def find_plain_attentions(runner: SequenceRunner, max_positions: int) -> list[Attention]:
    """In the order in which the model calls them. `runner` is a dry one, and is of no use afterwards."""
    model = runner.module
    config = model.config.get_text_config()
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYER_TYPES):
        raise NotPlainError(f"it has layers of the kind {', '.join(others)}")
    if not model._supports_attention_backend or not runner.cache_argument:
        raise NotPlainError("transformers does not let its attention be replaced")
    if not runner.passes_positions:
        raise NotPlainError("it numbers its positions itself")
    try:
        return _Observer(runner, max_positions).observe()
    except NotPlainError:
        raise
    except Exception as error:  # it has run with its own attention
        raise NotPlainError(f"it does not run with another attention ({type(error).__name__})") from None


class _Observer:
    def __init__(self, runner: SequenceRunner, max_positions: int) -> None:
        self._runner = runner
        self._length = min(max_positions, _FARTHEST_PROBED)
        self._masks: list[tuple[Tensor, int | None]] = []  # each with its window, or None if it is not plain
        self._attentions: list[Attention] = []
        self._is_in_a_layer = False

    def observe(self) -> list[Attention]:
        model = self._runner.module
        transformers.AttentionInterface.register(_OBSERVER_NAME, self._attend)
        transformers.AttentionMaskInterface.register(_OBSERVER_NAME, self._make_mask)
        model.set_attn_implementation(_OBSERVER_NAME)
        for layer in layers_of(model):
            layer.register_forward_pre_hook(lambda *_: setattr(self, "_is_in_a_layer", True))
            layer.register_forward_hook(lambda *_: setattr(self, "_is_in_a_layer", False))

        memory = Memory(cache=self._watched_cache())
        self._runner.advance(memory, torch.ones(_TOKENS, dtype=torch.int64), last=1)
        has_other_layers = any(
            type(each) not in (DynamicLayer, DynamicSlidingWindowLayer) for each in memory.cache.layers
        )
        if has_other_layers or memory.attributes or not self._attentions:
            raise NotPlainError("it keeps more than keys and values")
        return self._attentions

    def _watched_cache(self) -> Any:
        """The paged route has no cache object, so a layer that asks one for its position would always be at 0."""
        cache: Any = transformers.DynamicCache(config=self._runner.module.config.get_text_config(decoder=True))
        get_length = cache.get_seq_length

        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_a_layer:
                raise NotPlainError("its layers take their positions from the cache")
            return get_length(*args, **kwargs)

        cache.get_seq_length = watched
        return cache

    def _make_mask(self, *, mask_function: Callable[..., Tensor], q_length: int, kv_length: int, **_: Any) -> Tensor:
        mask = torch.zeros(1, 1, q_length, kv_length)
        self._masks.append((mask, self._window_of(mask_function)))
        return mask

    def _window_of(self, is_visible: Callable[..., Tensor]) -> int | None:
        """0 if a query sees every key up to itself, and None if it sees anything but the latest so many."""
        keys = torch.arange(self._length)
        queries = keys[[0, 1, self._length // 3, self._length // 2, -2, -1], None]
        first = torch.tensor(0)
        visible = is_visible(first, first, queries, keys).expand(len(queries), -1)
        window = int(visible[-1].sum())
        if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
            return None
        return window if window < self._length else 0

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        window = next((window for mask, window in self._masks if mask is attention_mask), None)
        if window is None or not getattr(module, "is_causal", True):
            raise NotPlainError("its attention has a mask of its own")
        given = {name for name, option in options.items() if option is not None and option is not False}
        if unknown := sorted(given - _KNOWN_OPTIONS - _OUR_OWN_ARGUMENTS):
            raise NotPlainError(f"its attention takes {', '.join(unknown)} as well")
        _, heads, tokens, head_dim = query.shape
        if tokens != _TOKENS or key.shape[2:] != query.shape[2:] or value.shape[-1] > head_dim:
            raise NotPlainError("its keys and values do not fit a paged cache")
        scale = float(options.get("scaling") or head_dim**-0.5)
        self._attentions.append(Attention(heads, key.shape[1], head_dim, scale, window, options.get("softcap") or 0.0))
        return torch.zeros(1, tokens, heads, value.shape[-1]), None
