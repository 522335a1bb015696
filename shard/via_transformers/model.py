"""A transformers model that takes a step's tokens as one sequence, and whose attention is our paged one."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from shard.architecture.cache import CacheSize, KvCacheSpec
from shard.models.model import Model
from shard.models.step import Step
from shard_kernels.interface import Attention, AttentionOp, Backend
from shard_kernels.page_table import Span, Spans
from shard_kernels.self_test import KernelsUsed
from shard_proto.causes import Cause
from shard_proto.child import EXIT_CONFIG, Fault

_ATTENTION_NAME = "shardkeeper"
# How far the logits with a paged cache may be from transformers' own, as a fraction of the largest.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
_TRIAL_TOKENS = range(10, 18)
_TRIAL_CHUNKS = (range(5), range(5, 7), range(7, 8))  # positions among those tokens
_TRIAL_PAGES = 2  # one for that sequence, and one for its neighbour


def unsupported(reason: str) -> Fault:
    return Fault(Cause.UNSUPPORTED_MODEL, reason, EXIT_CONFIG)


class _AttentionLayer(NamedTuple):
    spec: Attention
    op: AttentionOp


@dataclass
class _ForwardPass:
    step: Step
    attention_calls: int = 0


class TransformersModel(Model):
    def __init__(self, module: Any, backend: Backend, arithmetic: AbstractContextManager[Any]) -> None:
        self._module = module
        self._backend = backend
        self._arithmetic = arithmetic
        # In the order in which transformers calls attention, which is the same in every step. The first finds them.
        self._layers: list[_AttentionLayer] = []
        # Transformers calls back into `_attend`, and not every model would pass an argument of ours on to it.
        self._pass: _ForwardPass

    def allocate(self, size: CacheSize) -> None:
        for layer in self._layers:
            layer.op.allocate(size.pages)

    def forward(self, step: Step) -> Tensor | None:
        self._pass = _ForwardPass(step)
        rows = step.logit_rows
        keeps_all = rows is None or len(rows) == len(step.tokens)
        with self._arithmetic:
            output = self._module(
                step.tokens[None],
                position_ids=step.positions[None],
                use_cache=False,
                logits_to_keep=0 if keeps_all else rows,
            )
        logits: Tensor = output.logits[0]
        if rows is not None and len(logits) == len(step.tokens):  # some models ignore logits_to_keep
            logits = logits[rows]
        return logits.float() if len(logits) else None

    def switch_to_paged_attention(self, run_self_test: Callable[[KernelsUsed], None]) -> None:
        """Raises unless a sequence that is run in chunks gets the logits that transformers' own attention gives it.

        That exposes any model that passes information between tokens in some other way.
        """
        tokens = torch.tensor(_TRIAL_TOKENS, device=self._backend.settings.device)
        with self._arithmetic:
            expected = self._module(tokens[None], use_cache=False).logits[0].float()

        transformers.AttentionInterface.register(_ATTENTION_NAME, self._attend)
        self._module.set_attn_implementation(_ATTENTION_NAME)
        computed = torch.cat([self._run_behind_a_neighbour(tokens, chunk) for chunk in _TRIAL_CHUNKS])
        self.caches = [KvCacheSpec(layer.spec.kv_heads, layer.spec.head_dim) for layer in self._layers]

        # First, so that a wrong kernel is not blamed on the model.
        run_self_test(KernelsUsed(list({layer.spec for layer in self._layers}), ["silu"]))
        error = float((computed - expected).abs().max() / expected.abs().max())
        if not error <= _TOLERANCE[self._backend.settings.coarsest_dtype]:  # written so that a NaN fails too
            raise unsupported(f"with a paged cache its logits are off by {error:.2g} of the largest")

    def _run_behind_a_neighbour(self, tokens: Tensor, chunk: range) -> Tensor:
        """The logits of these positions, from a step that starts with two tokens of another sequence."""
        neighbour = range(2)
        layout = [Span(0, len(neighbour), [0]), Span(chunk.start, len(chunk), [1])]
        spans = Spans.of(layout, self._backend.settings.page_size, tokens.device)
        positions = torch.tensor([*neighbour, *chunk], device=tokens.device)
        logit_rows = torch.arange(len(neighbour), len(positions), device=tokens.device)
        logits = self.forward(Step(tokens[positions], positions, self._backend.begin(spans), logit_rows))
        assert logits is not None
        return logits

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """As transformers calls attention: from [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
        current = self._pass
        if current.attention_calls == len(self._layers):
            self._add_layer(module, query, key, value, options)
        spec, op = self._layers[current.attention_calls]
        current.attention_calls += 1

        value_dim = value.shape[-1]  # latent attention has narrower values than keys
        heads = torch.cat([query, key, pad(value, (0, spec.head_dim - value_dim))], dim=1)
        qkv = heads[0].transpose(0, 1).flatten(1).to(self._backend.settings.dtype).contiguous()
        attended = op(qkv, current.step.attention_metadata).view(1, -1, spec.heads, spec.head_dim)
        current.step.layer_done()
        return attended[..., :value_dim].clone(), None

    def _add_layer(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]) -> None:
        has_sinks = options.get("s_aux") is not None
        has_wider_values = value.shape[-1] > key.shape[-1]
        if has_sinks or has_wider_values or not getattr(module, "is_causal", True):
            raise unsupported(f"our kernels cannot compute the attention of {type(module).__name__}")
        head_dim = query.shape[-1]
        spec = Attention(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            head_dim=head_dim,
            scale=options.get("scaling") or head_dim**-0.5,
            window=options.get("sliding_window", self._configured_window(module)) or 0,
            softcap=options.get("softcap") or 0.0,
        )
        op = self._backend.attention(spec)
        op.allocate(_TRIAL_PAGES)
        self._layers.append(_AttentionLayer(spec, op))

    def _configured_window(self, module: Any) -> int | None:
        """For a model that puts its window only in the attention mask, which is not made for us."""
        config = self._module.config.get_text_config()
        kinds = getattr(config, "layer_types", None)
        index = getattr(module, "layer_idx", len(self._layers))
        slides = not kinds or kinds[index] == "sliding_attention"
        return getattr(config, "sliding_window", None) if slides else None
