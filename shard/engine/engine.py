"""One step of a replica: schedule, run, sample."""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice

from torch import Tensor

from shard.batch import Batch
from shard.engine.grammar import Compiler, Constraint
from shard.engine.sampler import Choice, Draw, sample, score
from shard.engine.scheduler import Scheduled, Scheduler
from shard.engine.sequence import Sequence
from shard.grammar_compiler import first_line
from shard_proto.v1.engine_pb2 import StepOutput, Token

_NOT_FINITE = "the model produced non-finite logits; if it runs in float16, set model.dtype to bfloat16 or float32"
_DEAD_END = "the grammar cannot go on: it is too complex, or no token of this model fits it"


class Engine:
    def __init__(self, scheduler: Scheduler, run: Callable[[Batch], Tensor | None], compiler: Compiler) -> None:
        self.scheduler, self._run, self._compiler = scheduler, run, compiler
        self.compiling: dict[int, tuple[Sequence, Future[Constraint]]] = {}

    def add(self, sequence: Sequence) -> None:
        self.remove(sequence.request)
        if grammar := sequence.sampling.grammar:
            generated = sequence.tokens[sequence.prompt_length :]
            self.compiling[sequence.request] = sequence, self._compiler.compile(grammar, generated)
        else:
            self.scheduler.add(sequence)

    def remove(self, request: int) -> None:
        self.scheduler.remove(request)
        if request in self.compiling:
            self.compiling.pop(request)[1].cancel()

    def clear(self) -> None:
        self.scheduler.clear()
        for request in list(self.compiling):
            self.remove(request)

    def step(self) -> StepOutput:
        scheduler, output = self.scheduler, StepOutput()
        if self.compiling:
            self._take_compiled(output)
        if scheduler:
            scheduled = scheduler.schedule()
            output.preemptions, output.reused_tokens = scheduled.preemptions, scheduled.reused_tokens
            if (logits := self._run(scheduled.batch)) is not None:
                self._use(logits, scheduled, output)
        output.running, output.waiting = len(scheduler.running), len(scheduler.waiting) + len(self.compiling)
        output.cache_usage = 1 - scheduler.pool.available / scheduler.pool.count
        return output

    def _take_compiled(self, output: StepOutput) -> None:
        for sequence, compiled in [each for each in self.compiling.values() if each[1].done()]:
            del self.compiling[sequence.request]
            if error := compiled.exception():
                token = _next_token(sequence, output)
                token.error = f"this model's tokenizer does not work with grammars: {first_line(str(error))}"
                token.error_is_the_requests = True
            else:
                sequence.constraint = compiled.result()
                self.scheduler.add(sequence)

    def _use(self, logits: Tensor, scheduled: Scheduled, output: StepOutput) -> None:
        # Each row is sampled as it would be if the draft before it were the text. So no draft changes a token.
        draws = [
            Draw(
                each.sampling,
                each.tokens + draft[:length] if length else each.tokens,
                each.prompt_length,
                each.constraint.forbidden() if each.constraint else None,
            )
            for each, draft in scheduled.sampled
            for length in range(len(draft) + 1)
        ]
        row = len(draws)
        for sequence, positions in scheduled.scored:
            rows, row = logits[row : row + len(positions)], row + len(positions)
            given = sequence.tokens[positions.start : positions.stop]
            # A slice, since after a pre-emption the prompt starts over.
            sequence.prompt_logprobs[positions.start - 1 :] = score(rows, given, sequence.sampling.logprobs)
        choices = iter(sample(logits[: len(draws)] if scheduled.scored else logits, draws) if draws else ())
        for sequence, draft in scheduled.sampled:
            self._accept(sequence, draft, list(islice(choices, len(draft) + 1)), output)

    def _accept(self, sequence: Sequence, draft: list[int], choices: list[Choice], output: StepOutput) -> None:
        output.drafted_tokens += len(draft)
        for choice, drafted in zip(choices, [*draft, None], strict=True):
            token = _next_token(sequence, output)
            if sequence.constraint and sequence.constraint.failed:
                token.error, token.error_is_the_requests = _DEAD_END, True
                break
            if choice.token is None:
                token.error = _NOT_FINITE
                break
            if sequence.scoring:
                token.prompt_logprobs.extend(sequence.prompt_logprobs)
            goes_on = sequence.extend(choice.token, drafted)
            token.id, token.finish_reason = choice.token, sequence.finish_reason
            if choice.logprobs is not None:
                token.logprobs.CopyFrom(choice.logprobs)
            if not goes_on:
                break
            output.accepted_tokens += 1
        if token.error or token.finish_reason:
            self.scheduler.remove(sequence.request)


def _next_token(sequence: Sequence, output: StepOutput) -> Token:
    return output.tokens.add(request=sequence.request, attempt=sequence.attempt, position=sequence.generated)
