"""The steps of a replica. In each, the model is launched, then the sampling, and then both are collected.

Overlapped, the model's part of the next step is launched before this step is collected, so the device always has work:

    host     sampling n | model n+1 | collect n | send, receive, masks | sampling n+1 | model n+2 | ...
    device   model n              | sampling n | model n+1                            | sampling n+1 | ...

The host does not know the tokens of step n when it schedules step n+1. Placeholders stand for them, and the device
fills those in. By the time that it launches the sampling of step n+1 it does know them, so penalties, grammars and stop
tokens work as they do without overlap. A sequence that has stopped meanwhile has cost one row. If a grammar's mask is
late, its row of logits is held for a later step's sampling, since a recurrent layer could not compute that token again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shard.batch import Batch, placeholder
from shard.engine.adapter_slots import AdapterSlots
from shard.engine.batch_builder import ScoredTokens, build_batch
from shard.engine.chunk import Chunk
from shard.engine.grammar import MaskWorkers
from shard.engine.results import add_error, extend_sequence, record_scores
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import SequenceState
from shard.runner.progress import ProgressReporter
from shard.sampling.logprobs import QueuedLogprobs, score_prompt
from shard.sampling.sampler import QueuedTokens, Sampler
from shard.sampling.state import SamplingRow, SamplingState
from shard_proto.v1.engine_pb2 import Sampling, StepOutput

if TYPE_CHECKING:
    from shard.vision.ahead import EncodingAhead

RunBatch = Callable[[Batch, Tensor | None], Tensor | None]
"""As `Runner.run`, on all ranks."""

_IGNORED_ROW = SamplingRow(SamplingState(Sampling(repetition_penalty=1), tokens=(), prompt_length=0))


@dataclass(slots=True)
class _LaunchedStep:
    """A step that the device may still be working on."""

    sampled_chunks: Sequence[Chunk]  # as in its `BatchLayout`
    scored: Sequence[ScoredTokens]
    logits: Tensor | None  # until the sampling has been launched, after which the next run may overwrite them

    # Once the sampling has been launched:
    sampled: list[tuple[Chunk, int]] = field(default_factory=list)  # that get tokens, each with its first row of them
    tokens: QueuedTokens | None = None
    scores: Sequence[tuple[ScoredTokens, QueuedLogprobs]] = ()
    mark: int = 0  # the progress reporter's name for all of this work


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run: RunBatch,
        sampler: Sampler,
        reporter: ProgressReporter,
        masks: MaskWorkers,
        *,
        overlaps: bool,
        image_refusal: str = "",
        adapters: AdapterSlots | None = None,
        ahead: "EncodingAhead | None" = None,
    ) -> None:
        """An engine that `overlaps` needs a scheduler without drafts, since a draft follows from the last token.

        `image_refusal` says why this replica has no vision tower. In a cluster, the router may not know of that.
        With `ahead`, it must not overlap, since a slice may overwrite the logits of a step.
        """
        self.scheduler = scheduler
        self.is_stuck = False  # whether the last step had requests, and no model, tower or grammar had work for any
        self._run = run
        self._sampler = sampler
        self._reporter = reporter
        self._masks = masks
        self._overlaps = overlaps
        self._image_refusal = image_refusal
        self._adapters = adapters
        self._ahead = ahead
        self._has_run = False  # whether the last step ran the model
        self._in_flight: _LaunchedStep | None = None  # with overlap, the step whose sampling comes next
        self._held: dict[SequenceState, tuple[Chunk, Tensor]] = {}  # the logits that wait for a late mask
        self._refusals: list[tuple[SequenceState, str]] = []  # for the next output
        # By request, every sequence. It is in the scheduler only once it has any adapter, and any grammar's first mask.
        self.sequences: dict[int, SequenceState] = {}

    @property
    def is_busy(self) -> bool:
        if self.sequences or self._in_flight or self.scheduler.cache.released_seats:
            return True
        return self._ahead is not None and self._ahead.holds_any  # which the next step lets go of

    def add(self, sequence: SequenceState) -> None:
        """Takes on a request, in place of any earlier attempt at it."""
        self.remove(sequence.request)
        self.sequences[sequence.request] = sequence
        if sequence.pooling is not None:
            self._refusals.append((sequence, "this model generates text, and can neither embed nor rerank"))
        elif sequence.crops and (reason := self._image_refusal or self.scheduler.refuse_crops(sequence)):
            self._refusals.append((sequence, reason))
        elif sequence.has_adapter:
            assert self._adapters
            self._adapters.add(sequence)
        else:
            self._begin(sequence)

    def remove(self, request: int) -> None:
        self.scheduler.remove(request)
        sequence = self.sequences.pop(request, None)
        if sequence and sequence.has_adapter and self._adapters:
            self._adapters.remove(sequence)
        if sequence and sequence.constraint:
            self._held.pop(sequence, None)
            sequence.constraint.is_abandoned = True

    def clear(self) -> None:
        for request in list(self.sequences):
            self.remove(request)

    def tidy(self) -> None:
        """Each step does this, and so must the time without steps."""
        if self._adapters:
            self._adapters.release_long_unused()

    def step(self) -> StepOutput:
        """Launches a step, and returns its tokens, or with overlap those of the step before."""
        output = StepOutput()
        self.tidy()
        while self._refusals:
            self._refuse(*self._refusals.pop(), output)
        settled = self._adapters.take_settled() if self._adapters and self._adapters.waiting else ()
        for sequence, error in settled:
            if error:
                add_error(output, sequence, error)
                self.remove(sequence.request)
            else:
                self._begin(sequence)
        if self._masks.outstanding:
            self._take_masks(output)
        if self._ahead:
            self._encode_ahead(self._ahead)

        if self._overlaps:
            finishing = self._in_flight
            if not finishing and any(not sequence.waits_for_mask for sequence in self._held):
                finishing = _LaunchedStep((), (), None)
            if finishing:
                self._launch_sampling(finishing)
            self._in_flight = self._launch_model(output, finishing)
        else:
            finishing = self._launch_model(output, None)
            if finishing:
                self._launch_sampling(finishing)
        if finishing:
            self._collect(finishing, output)
            self.scheduler.finish_step()

        has_worked = finishing or self._in_flight or self._masks.are_working or settled
        self.is_stuck = bool(self.sequences) and not has_worked and not self._has_crop_to_encode()
        self._has_run = finishing is not None
        output.running = len(self.scheduler.running)
        output.waiting = len(self.sequences) - output.running
        output.cache_usage = self.scheduler.cache.usage
        return output

    def _encode_ahead(self, ahead: "EncodingAhead") -> None:
        """It comes before the step, so that it follows any cancellation, and holds back no token that is sampled."""
        if ahead.holds_any:
            ahead.keep_only(self.scheduler.keys_of_crops_to_come())
        ahead.run_slice(self.scheduler.due_crops(), others_run=self._has_run)

    def _has_crop_to_encode(self) -> bool:
        return self._ahead is not None and self._ahead.has_work(self.scheduler.due_crops())

    def _begin(self, sequence: SequenceState) -> None:
        if sequence.constraint:
            self._masks.request(sequence.constraint)
        else:
            self.scheduler.add(sequence)

    def _refuse(self, sequence: SequenceState, error: str, output: StepOutput) -> None:
        if self.sequences.get(sequence.request) is sequence:
            add_error(output, sequence, error, is_client_error=True)
            self.remove(sequence.request)

    def _take_masks(self, output: StepOutput) -> None:
        """Lets the sequences run whose masks are ready, and fails those whose grammars cannot go on."""
        is_idle = all(sequence.waits_for_mask for sequence in self.scheduler.running)
        for constraint in self._masks.take_finished(is_idle=is_idle):
            sequence = self.sequences[constraint.request]
            if constraint.error:
                self._refuse(sequence, constraint.error, output)
                continue
            constraint.is_ready = True
            if sequence not in self.scheduler:
                self.scheduler.add(sequence)

    def _launch_model(self, output: StepOutput, uncollected: _LaunchedStep | None) -> _LaunchedStep | None:
        with _with_placeholders(uncollected.sampled if uncollected else ()):
            schedule = self.scheduler.schedule()
            output.preemptions = schedule.preemptions
            output.reused_tokens = schedule.reused_tokens
            if not schedule.chunks:
                if seats := self.scheduler.cache.take_released_seats():
                    self._run(Batch.releasing(seats), None)
                return None
            layout = build_batch(schedule.chunks, self.scheduler.cache)
        last_sampled = uncollected.tokens.on_device if uncollected and uncollected.tokens else None
        return _LaunchedStep(layout.sampled, layout.scored, self._run(layout.batch, last_sampled))

    def _launch_sampling(self, step: _LaunchedStep) -> None:
        logits = step.logits
        step.logits = None
        if logits is not None and step.scored:
            sampled_rows = len(logits) - sum(len(each.positions) for each in step.scored)
            step.scores = _launch_scoring(step.scored, logits[sampled_rows:])
            logits = logits[:sampled_rows]
        if self._held:
            logits = self._add_held_logits(step, logits)
        if logits is not None:
            rows = self._sampling_rows(step, logits)
            if step.sampled:
                step.tokens = self._sampler.sample(logits, rows)
        step.mark = self._reporter.mark()

    def _add_held_logits(self, step: _LaunchedStep, logits: Tensor | None) -> Tensor | None:
        """Adds the chunks whose masks have come to the step. One that was pre-empted meanwhile is computed again."""
        parts = [] if logits is None else [logits]
        for sequence in [each for each in self._held if not each.waits_for_mask]:
            chunk, held = self._held.pop(sequence)
            if not sequence.uncached:
                step.sampled_chunks = [*step.sampled_chunks, chunk]
                parts.append(held)
        if len(parts) > 1:
            return torch.cat(parts)
        return parts[0] if parts else None

    def _sampling_rows(self, step: _LaunchedStep, logits: Tensor) -> list[SamplingRow]:
        rows: list[SamplingRow] = []
        for chunk in step.sampled_chunks:
            sequence = chunk.sequence
            constraint = sequence.constraint
            if self.sequences.get(sequence.request) is not sequence:  # it has ended since the model was launched
                rows.append(_IGNORED_ROW)
            elif constraint and not constraint.is_ready:
                self._held[sequence] = chunk, logits[len(rows) : len(rows) + 1].clone()
                rows.append(_IGNORED_ROW)
            else:
                step.sampled.append((chunk, len(rows)))
                allowed = constraint.allowed if constraint else None  # such a sequence has no draft
                rows.append(SamplingRow(sequence.sampling_state, sequence.generated_count, sequence.seat, (), allowed))
                if chunk.draft:
                    rows += _drafted_rows(sequence, chunk.draft)
        return rows

    def _collect(self, step: _LaunchedStep, output: StepOutput) -> None:
        """This is the only place where the host waits for the device."""
        self._reporter.wait_for(step.mark)
        record_scores(step.scores)
        if step.tokens is None:
            return
        tokens, logprobs = step.tokens.read()
        for chunk, row in step.sampled:
            if extend_sequence(chunk, row, tokens, logprobs, output):
                self.remove(chunk.sequence.request)
            elif chunk.sequence.constraint:
                self._masks.request(chunk.sequence.constraint)


@contextmanager
def _with_placeholders(sampled: Sequence[tuple[Chunk, int]]) -> Iterator[None]:
    for chunk, row in sampled:
        chunk.sequence.tokens.append(placeholder(row))
    yield
    for chunk, _ in sampled:
        chunk.sequence.tokens.pop()


def _drafted_rows(sequence: SequenceState, draft: Sequence[int]) -> Iterator[SamplingRow]:
    """Each drafted position is sampled as if the draft before it had been accepted, so no draft changes a token."""
    for drafted in range(1, len(draft) + 1):
        yield SamplingRow(sequence.sampling_state, sequence.generated_count + drafted, sequence.seat, draft[:drafted])


def _launch_scoring(scored: Sequence[ScoredTokens], logits: Tensor) -> list[tuple[ScoredTokens, QueuedLogprobs]]:
    scores = []
    start = 0
    for each in scored:
        end = start + len(each.positions)
        tokens = each.sequence.tokens[each.positions.start : each.positions.stop]
        scores.append((each, score_prompt(logits[start:end], tokens, each.sequence.sampling.logprobs)))
        start = end
    return scores
