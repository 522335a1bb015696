"""One step of a replica. `launch` schedules it and queues its work on the device; `collect` takes in its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from shard.batch import Batch
from shard.engine.batch_builder import BatchLayout, ScoredTokens, build_batch
from shard.engine.chunk import Chunk
from shard.engine.grammar import MaskWorkers
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import SequenceState
from shard.runner.progress import ProgressReporter
from shard.sampling.logprobs import DeviceLogprobs, score_prompt
from shard.sampling.penalties import has_penalties
from shard.sampling.row import SamplingRow
from shard.sampling.sampler import DeviceTokens, SampledToken, sample
from shard.sampling.transfer import HostTransfer, HostValues
from shard_proto.v1.engine_pb2 import StepOutput, Token

_NOT_FINITE = "the model produced non-finite logits; if it runs in float16, set model.dtype to bfloat16 or float32"


@dataclass(slots=True)
class LaunchedStep:
    """A step that the device may still be working on. It holds no logits, so the next run may overwrite those."""

    output: StepOutput  # so far, only what was known before the model ran
    layers_launched: int = 0  # the progress reporter's count at the end of this step
    sampled: Sequence[Chunk] = ()
    tokens: DeviceTokens | None = None  # for each sampled chunk one, and one more for each token of its draft
    scores: Sequence[tuple[ScoredTokens, DeviceLogprobs]] = ()
    transfer: HostTransfer | None = None  # of the tokens and the scores, if there are any


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        run: Callable[[Batch], Tensor | None],
        reporter: ProgressReporter,
        masks: MaskWorkers,
    ) -> None:
        self.scheduler = scheduler
        self.is_stuck = False  # whether the last step had requests, and neither it nor a grammar's thread ran any
        self._run = run
        self._reporter = reporter
        self._masks = masks
        # By request, every sequence. One with a grammar is in the scheduler only once it has its first mask.
        self.sequences: dict[int, SequenceState] = {}

    def add(self, sequence: SequenceState) -> None:
        """Takes on a request, in place of any earlier attempt at it."""
        self.remove(sequence.request)
        self.sequences[sequence.request] = sequence
        if sequence.constraint:
            self._masks.request(sequence.constraint)
        else:
            self.scheduler.add(sequence)

    def remove(self, request: int) -> None:
        self.scheduler.remove(request)
        sequence = self.sequences.pop(request, None)
        if sequence and sequence.constraint:
            sequence.constraint.is_abandoned = True

    def clear(self) -> None:
        for request in list(self.sequences):
            self.remove(request)

    def step(self) -> StepOutput:
        return self.collect(self.launch())

    def launch(self) -> LaunchedStep:
        """Schedules a step, and queues the model and the sampling on the device.

        It waits for the device only if a row has penalties or a grammar, which are uploaded from the host.
        The sequences lack the step's tokens until it is collected, so that must be the next call on the engine.
        """
        launched = LaunchedStep(StepOutput())
        if self._masks.outstanding:
            self._take_masks(launched.output)
        schedule = self.scheduler.schedule()
        launched.output.preemptions = schedule.preemptions
        launched.output.reused_tokens = schedule.reused_tokens
        self.is_stuck = bool(self.sequences) and not schedule.chunks and not self._masks.are_working
        if not schedule.chunks:
            return launched

        layout = build_batch(schedule.chunks, self.scheduler.cache)
        logits = self._run(layout.batch)
        launched.layers_launched = self._reporter.layers_launched
        if logits is None:
            return launched

        rows = _sampling_rows(layout.sampled)
        if any(map(has_penalties, rows)):
            # An upload from pageable memory can block until the model has run, and would report no progress meanwhile.
            self._reporter.wait_for_layers(launched.layers_launched)
        _launch_sampling(launched, layout, rows, logits)
        return launched

    def collect(self, launched: LaunchedStep) -> StepOutput:
        """Waits for a launched step, makes its one transfer to the host, and gives the sequences their tokens."""
        output = launched.output
        self._reporter.wait_for_layers(launched.layers_launched)
        if launched.transfer is not None:
            host = launched.transfer.wait()
            _record_scores(launched.scores, host)
            if launched.tokens is not None:
                self._extend_sequences(launched.sampled, launched.tokens.read(host), output)
        output.running = len(self.scheduler.running)
        output.waiting = len(self.sequences) - output.running
        output.cache_usage = self.scheduler.cache.usage
        return output

    def _take_masks(self, output: StepOutput) -> None:
        """Lets the sequences run whose masks are ready, and fails those whose grammars cannot go on."""
        is_idle = all(sequence.waits_for_mask for sequence in self.scheduler.running)
        for constraint in self._masks.take_finished(is_idle=is_idle):
            sequence = self.sequences[constraint.request]
            if constraint.error:
                message = _add_token(output, sequence)
                message.error = constraint.error
                message.is_client_error = True
                self.remove(sequence.request)
                continue
            constraint.is_ready = True
            if sequence not in self.scheduler:
                self.scheduler.add(sequence)

    def _extend_sequences(self, chunks: Sequence[Chunk], tokens: Sequence[SampledToken], output: StepOutput) -> None:
        start = 0
        for chunk in chunks:
            end = start + 1 + len(chunk.draft)
            last_message = _extend_sequence(chunk, tokens[start:end], output)
            if last_message.error or last_message.finish_reason:
                self.remove(chunk.sequence.request)
            elif chunk.sequence.constraint:
                self._masks.request(chunk.sequence.constraint)
            start = end


def _launch_sampling(launched: LaunchedStep, layout: BatchLayout, rows: Sequence[SamplingRow], logits: Tensor) -> None:
    tensors = []
    if layout.scored:
        launched.scores = _launch_scoring(layout.scored, logits[len(rows) :])
        tensors += [logprobs.table for _, logprobs in launched.scores]
        logits = logits[: len(rows)]
    if rows:
        launched.sampled = layout.sampled
        launched.tokens = sample(logits, rows)
        tensors += launched.tokens.tensors
    if tensors:
        launched.transfer = HostTransfer(tensors)


def _sampling_rows(chunks: Sequence[Chunk]) -> list[SamplingRow]:
    """Each drafted position is sampled as if the draft before it had been accepted, so no draft changes a token."""
    rows = []
    for chunk in chunks:
        sequence = chunk.sequence
        forbidden = sequence.constraint.forbidden if sequence.constraint else None  # such a sequence has no draft
        for drafted in range(1 + len(chunk.draft)):
            position = sequence.generated_count + drafted
            rows.append(SamplingRow(sequence.sampling, position, sequence.counts, chunk.draft[:drafted], forbidden))
    return rows


def _launch_scoring(scored: Sequence[ScoredTokens], logits: Tensor) -> list[tuple[ScoredTokens, DeviceLogprobs]]:
    scores = []
    start = 0
    for each in scored:
        end = start + len(each.positions)
        tokens = each.sequence.tokens[each.positions.start : each.positions.stop]
        scores.append((each, score_prompt(logits[start:end], tokens, each.sequence.sampling.logprobs)))
        start = end
    return scores


def _record_scores(scores: Sequence[tuple[ScoredTokens, DeviceLogprobs]], host: HostValues) -> None:
    for (sequence, positions), logprobs in scores:
        # This overwrites and does not append, since a prompt starts over after a pre-emption.
        sequence.prompt_logprobs[positions.start - 1 :] = logprobs.read(host)


def _extend_sequence(chunk: Chunk, tokens: Sequence[SampledToken], output: StepOutput) -> Token:
    """Takes a chunk's tokens up to the first that its draft did not guess. Returns the last message to the router."""
    sequence = chunk.sequence
    if chunk.draft:
        output.drafted_tokens += len(chunk.draft)
    for index, token in enumerate(tokens):
        message = _add_token(output, sequence)
        if token.id is None:
            message.error = _NOT_FINITE
            break

        if sequence.scoring:
            message.prompt_logprobs.extend(sequence.prompt_logprobs)
        drafted = chunk.draft[index] if index < len(chunk.draft) else None
        accepted = sequence.extend(token.id, drafted)
        message.id = token.id
        message.finish_reason = sequence.finish_reason
        if token.logprobs is not None:
            message.logprobs.CopyFrom(token.logprobs)
        if not accepted:
            break
        output.accepted_tokens += 1
    return message


def _add_token(output: StepOutput, sequence: SequenceState) -> Token:
    """Adds an empty message for the sequence's next token."""
    return output.tokens.add(request=sequence.request, attempt=sequence.attempt, position=sequence.generated_count)
