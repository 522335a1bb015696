"""The steps of a decoder that embeds or reranks. To the scheduler, an input is a prompt that ends without a token."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from shard.architecture.cache import CacheSize
from shard.architecture.pooling import PoolingSpec
from shard.engine.batch_builder import build_batch
from shard.engine.chunk import Chunk
from shard.engine.engine import RunBatch
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import SequenceState
from shard.models.decoder import Decoder
from shard.models.model import Model
from shard.models.step import Step
from shard.pooling.answers import Refusals, add_vector
from shard.pooling.head import Head, Part
from shard.runner.progress import ProgressReporter
from shard_proto.v1.engine_pb2 import StepOutput

_SALT_BYTES = 16


class _HiddenStates(Model):
    """A decoder that gives its last hidden states in place of logits."""

    def __init__(self, decoder: Decoder, rank: int) -> None:
        self._decoder = decoder
        self._is_first_rank = rank == 0
        self.caches = decoder.caches

    def allocate(self, size: CacheSize) -> None:
        self._decoder.allocate(size)

    def copy_state(self, source: int, target: int) -> None:
        self._decoder.copy_state(source, target)

    def forward(self, step: Step) -> Tensor | None:
        hidden = self._decoder.hidden_states(step)
        return hidden.float() if hidden is not None and self._is_first_rank else None


def with_output(model: Model, pooling: PoolingSpec, rank: int) -> Model:
    """The model, giving for each of a step's `logit_rows` what is to be pooled."""
    assert isinstance(model, Decoder)
    return model if pooling.output == "logits" else _HiddenStates(model, rank)


@dataclass
class _Pool:
    """Of one input, as far as it has been read. It outlasts a pre-emption, after which no position counts twice."""

    positions: range
    reached: int
    value: Tensor | None = None


class DecoderEngine:
    is_stuck = False

    def __init__(
        self, scheduler: Scheduler, run: RunBatch, head: Head, reporter: ProgressReporter, refusals: Refusals
    ) -> None:
        self.sequences: dict[int, SequenceState] = {}
        self._scheduler = scheduler
        self._run = run
        self._head = head
        self._reporter = reporter
        self._refusals = refusals
        self._pools: dict[SequenceState, _Pool] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.sequences)

    def add(self, sequence: SequenceState) -> None:
        self.remove(sequence.request)
        self.sequences[sequence.request] = sequence
        if self._refusals.refuses(sequence):
            return
        spec = self._head.spec
        while len(sequence.tokens) > 1 and sequence.tokens[-1] == spec.padding_token:
            sequence.tokens.pop()
        if not spec.reads_only_the_last_token:  # a page that another input has computed comes without hidden states
            sequence.sampling.cache_salt = os.urandom(_SALT_BYTES)
        positions = self._head.pooled_positions(sequence)
        self._pools[sequence] = _Pool(positions, reached=positions.start)
        self._scheduler.add(sequence)

    def remove(self, request: int) -> None:
        self._scheduler.remove(request)
        if sequence := self.sequences.pop(request, None):
            self._pools.pop(sequence, None)
            self._refusals.forget(sequence)

    def clear(self) -> None:
        for request in list(self.sequences):
            self.remove(request)

    def step(self) -> StepOutput:
        output = StepOutput()
        for sequence in self._refusals.answer(output):
            self.remove(sequence.request)
        schedule = self._scheduler.schedule()
        if schedule.chunks:
            self._answer(self._read(schedule.chunks), output)
        self.is_stuck = bool(self.sequences) and not schedule.chunks
        output.preemptions = schedule.preemptions
        output.reused_tokens = schedule.reused_tokens
        output.running = len(self._scheduler.running)
        output.waiting = len(self.sequences) - output.running
        output.cache_usage = self._scheduler.cache.usage
        return output

    def _read(self, chunks: list[Chunk]) -> dict[SequenceState, Tensor]:
        """Runs the chunks, and returns the pools that they have completed."""
        parts: dict[SequenceState, Part] = {}
        rows: list[int] = []
        first_row = 0
        for chunk in chunks:
            pool = self._pools[chunk.sequence]
            if positions := range(pool.reached, min(chunk.start + chunk.length, pool.positions.stop)):
                parts[chunk.sequence] = Part(positions, pool.positions)
                rows += (first_row + position - chunk.start for position in positions)
            first_row += chunk.length

        batch = build_batch(chunks, self._scheduler.cache).batch
        results = self._run(batch._replace(logit_rows=rows), None)
        if results is None:
            return {}
        completed = {}
        for (sequence, part), value in zip(parts.items(), self._head.pool(results, [*parts.values()]), strict=True):
            pool = self._pools[sequence]
            pool.value = value if pool.value is None else self._head.merge(pool.value, value)
            pool.reached = part.positions.stop
            if pool.reached == pool.positions.stop:
                completed[sequence] = pool.value
        return completed

    def _answer(self, completed: dict[SequenceState, Tensor], output: StepOutput) -> None:
        vectors = self._head.finish(torch.stack([*completed.values()])) if completed else torch.empty(0)
        self._reporter.wait()
        for sequence, vector in zip(completed, vectors.cpu().numpy(), strict=True):
            add_vector(output, sequence, vector)
            self.remove(sequence.request)
