"""A transformers model with its own attention and its own kind of cache, which runs a step's sequences in turn."""

import copy
import re
from collections.abc import Callable, Sequence
from enum import Enum

import numpy
import torch
from torch import Tensor

from shard.architecture.cache import CacheSize, CacheSpec, KvCacheSpec, StateSpec
from shard.architecture.cache_layout import SPARE_STATES
from shard.models.model import Model
from shard.models.step import Step
from shard.via_transformers.architecture import layers_of, unsupported
from shard.via_transformers.sequences import Memory, SequenceRunner
from shard.via_transformers.trial import Trial

# transformers' plain attention holds every score, and its plain recurrences every state. These limits bound both.
_LONGEST_PIECE = 256
_MOST_SCORES = 1 << 24
SCORES_PER_TOKEN = 3 * _MOST_SCORES // _LONGEST_PIECE  # for the planner: raw, masked, and as probabilities
_GROWING_TENSORS = re.compile(r"\.(keys|values|compress)")


class Feeding(Enum):
    """How a model gets a sequence's tokens, the fastest way first."""

    CHUNKS = "chunk by chunk"
    FIRST_CHUNK = "one token at a time after its first chunk, since transformers cannot resume it with more"
    RECOMPUTING = "from its start for every token, since transformers has no cache for it that is right"


class OwnCacheModel(Model):
    keeps_own_cache = True

    def __init__(self, runner: SequenceRunner, caches: Sequence[CacheSpec], on_layer: Callable[[], None]) -> None:
        """`on_layer` stands in for a step's `layer_done` until the first step."""
        self.caches = caches
        self.feeding = Feeding.CHUNKS
        self._runner = runner
        self._memories: dict[int, Memory] = {}  # by seat
        self._has_state = any(isinstance(cache, StateSpec) for cache in caches)
        self._forgets = False
        self._layer_done = on_layer
        for layer in layers_of(runner.module):
            layer.register_forward_hook(lambda *_: self._layer_done())
        has_attention = any(isinstance(cache, KvCacheSpec) for cache in caches)
        config = runner.module.config.get_text_config().to_dict()
        heads = config.get("num_attention_heads") or config.get("n_head") or config.get("n_heads")
        self._heads = heads if has_attention and isinstance(heads, int) else 1

    def allocate(self, size: CacheSize) -> None:
        self._memories.clear()
        # A GPU's warm-up has room for no state, and would count those of its made-up sequences as workspace.
        self._forgets = self._has_state and size.states <= SPARE_STATES

    def release(self, seat: int) -> None:
        self._memories.pop(seat, None)

    def forward(self, step: Step) -> Tensor | None:
        spans = step.spans
        assert spans is not None
        self._layer_done = step.layer_done
        wanted = numpy.arange(len(step.tokens)) if step.logit_rows is None else step.logit_rows.cpu().numpy()
        logits = []
        rows_with_logits: list[int] = []
        for index, (seat, start) in enumerate(zip(spans.seats.tolist(), spans.starts.tolist(), strict=True)):
            first, end = spans.first_rows[index : index + 2].tolist()
            last = end - int(wanted[wanted >= first].min(initial=end))
            logits += self._feed(self._memory_at(seat, start), step.tokens[first:end], last)
            rows_with_logits += range(end - last, end)
            if self._forgets:
                self.release(seat)
        if not len(wanted):
            return None
        return torch.cat(logits)[numpy.searchsorted(rows_with_logits, wanted).tolist()]

    def _memory_at(self, seat: int, start: int) -> Memory:
        if start == 0:
            self._memories[seat] = Memory()
        memory = self._memories.get(seat, Memory())
        if memory.length != start:
            raise RuntimeError(f"seat {seat} has cached {memory.length} tokens, but its span starts at {start}")
        return memory

    def _feed(self, memory: Memory, tokens: Tensor, last: int) -> list[Tensor]:
        """The logits of the last so many tokens, in pieces."""
        if self.feeding is Feeding.RECOMPUTING:
            memory.tokens = tokens.clone() if memory.tokens is None else torch.cat([memory.tokens, tokens])
            memory.length += len(tokens)
            return [self._runner.uncached(memory.tokens, last)] if last else []
        logits = []
        while len(tokens):
            size = min(len(tokens), self._piece_size(memory.length))
            wanted = last - (len(tokens) - size)
            computed = self._runner.advance(memory, tokens[:size], min(max(wanted, 1), size))
            if wanted > 0:
                logits.append(computed)
            tokens = tokens[size:]
        return logits

    def _piece_size(self, start: int) -> int:
        if start and self.feeding is Feeding.FIRST_CHUNK:
            return 1
        return min(_LONGEST_PIECE, max(1, _MOST_SCORES // (self._heads * (start + _LONGEST_PIECE))))

    def choose_feeding(self, trial: Trial) -> None:
        """The fastest that passes the trial. Raises if even the slowest fails."""
        candidates = list(Feeding) if self.caches else [Feeding.RECOMPUTING]
        for feeding in candidates:
            self.feeding = feeding
            try:
                flaw = self._find_flaw(trial)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # some models take only one token once they have a cache
                flaw = f"transformers fails ({type(error).__name__}: {error})"
            if not flaw:
                return
        raise unsupported(f"it does not work as a causal model: when a sequence is computed in pieces, {flaw}")

    def _find_flaw(self, trial: Trial) -> str:
        """The sequences take turns, which exposes anything that the model keeps for both at once."""
        memories = [Memory() for _ in trial.sequences]
        logits: list[list[Tensor]] = [[] for _ in trial.sequences]
        for sizes in zip(*trial.chunk_sizes, strict=True):
            for memory, tokens, size, own_logits in zip(memories, trial.sequences, sizes, logits, strict=True):
                own_logits += self._feed(memory, tokens[memory.length :][:size], size)
        for sequence, own_logits in enumerate(logits):
            if flaw := trial.flaw(torch.cat(own_logits), sequence):
                return flaw
        may_restart = self.feeding is Feeding.CHUNKS and self._has_state
        if may_restart and self._restarts_a_state(memories[0], trial.sequences[1]):
            return "a chunk ignores the state before it"
        return ""

    def _restarts_a_state(self, memory: Memory, tokens: Tensor) -> bool:
        """Whether a chunk ignores a kind of state that one token reads. In 16 bits that error could pass for noise."""

        def kind_of(path: str) -> str:
            return re.sub(r"\.\d+\.", ".", path)

        def reads(kind: str, count: int) -> bool:
            spoilt = copy.deepcopy(memory)
            for path, tensor in spoilt.tensors().items():
                if kind_of(path) == kind:
                    tensor.fill_(torch.nan)
            return bool(self._runner.advance(spoilt, tokens[:count]).isnan().any())

        floats = [path for path, tensor in memory.tensors().items() if tensor.is_floating_point()]
        kinds = {kind_of(path) for path in floats if not _GROWING_TENSORS.search(path)}
        return any(not reads(kind, len(tokens)) and reads(kind, 1) for kind in kinds)
