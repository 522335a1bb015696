"""A transformers model that takes a step's tokens as one sequence, and whose attention is our paged one."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from shard.architecture.cache import CacheSize, KvCacheSpec
from shard.models.model import Model
from shard.models.step import Step
from shard.via_transformers.sequences import SequenceRunner
from shard.via_transformers.trial import Trial
from shard_kernels.interface import Attention, AttentionOp, Backend
from shard_kernels.page_table import Span, Spans

_ATTENTION_NAME = "shardkeeper"
_TRIAL_PAGES = 2  # one for the sequence on trial, and one for its neighbour


class PagedModel(Model):
    def __init__(self, runner: SequenceRunner, attentions: Sequence[Attention], backend: Backend) -> None:
        """`attentions` are in the order in which transformers calls them, which is the same in every step."""
        self.caches = [KvCacheSpec(each.kv_heads, each.head_dim) for each in attentions]
        self._module = runner.module
        self._arithmetic = runner.arithmetic
        self._backend = backend
        self._layers = [(spec, backend.attention(spec)) for spec in attentions]
        # Transformers calls back into `_attend`, and not every model would pass an argument of ours on to it.
        self._step: Step
        self._layers_left: Iterator[tuple[Attention, AttentionOp]]

    def allocate(self, size: CacheSize) -> None:
        for _, op in self._layers:
            op.allocate(size.pages)

    def forward(self, step: Step) -> Tensor | None:
        self._step = step
        self._layers_left = iter(self._layers)
        transformers.AttentionInterface.register(_ATTENTION_NAME, self._attend)  # the name is the whole process's
        rows = step.logit_rows
        keeps_all = rows is None or len(rows) == len(step.tokens)
        with self._arithmetic:
            output = self._module(
                input_ids=step.tokens[None],
                position_ids=step.positions[None],
                use_cache=False,
                return_dict=True,
                logits_to_keep=0 if keeps_all else rows,
            )
        logits: Tensor = output.logits[0]
        if rows is not None and len(logits) == len(step.tokens):  # some models ignore logits_to_keep
            logits = logits[rows]
        return logits.float() if len(logits) else None

    def take_over_attention(self, trial: Trial) -> str:
        """If that changes the logits, it gives attention back and returns the flaw.

        The trial exposes any model that passes information between tokens in some other way.
        """
        transformers.AttentionInterface.register(_ATTENTION_NAME, self._attend)
        self._module.set_attn_implementation(_ATTENTION_NAME)
        self.allocate(CacheSize(_TRIAL_PAGES, _TRIAL_PAGES, states=0))
        tokens = trial.sequences[0]
        chunks = torch.split(torch.arange(len(tokens)), list(trial.chunk_sizes[0]))
        computed = torch.cat([self._run_behind_a_neighbour(tokens, chunk.tolist()) for chunk in chunks])
        if flaw := trial.flaw(computed, sequence=0):
            self._module.set_attn_implementation("eager")
        return flaw

    def _run_behind_a_neighbour(self, tokens: Tensor, chunk: list[int]) -> Tensor:
        """The logits of these positions, from a step that starts with two tokens of another sequence."""
        neighbour = range(2)
        layout = [Span(0, len(neighbour), [0]), Span(chunk[0], len(chunk), [1])]
        spans = Spans.of(layout, self._backend.settings.page_size, tokens.device)
        positions = torch.tensor([*neighbour, *chunk], device=tokens.device)
        logit_rows = torch.arange(len(neighbour), len(positions), device=tokens.device)
        logits = self.forward(Step(tokens[positions], positions, self._backend.begin(spans), logit_rows))
        assert logits is not None
        return logits

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        """As transformers calls attention: from [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
        spec, op = next(self._layers_left)
        value_dim = value.shape[-1]  # latent attention has narrower values than keys
        heads = torch.cat([query, key, pad(value, (0, spec.head_dim - value_dim))], dim=1)
        qkv = heads[0].transpose(0, 1).flatten(1).to(self._backend.settings.dtype).contiguous()
        attended = op(qkv, self._step.attention_metadata).view(1, -1, spec.heads, spec.head_dim)
        self._step.layer_done()
        return attended[..., :value_dim].clone(), None
