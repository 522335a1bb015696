"""One step of a replica: schedule, run, sample."""

from collections.abc import Callable
from itertools import islice

from torch import Tensor

from shard.engine.batch import Batch
from shard.engine.sampler import Choice, Draw, sample
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import Sequence
from shard_proto.v1.engine_pb2 import StepOutput

_NOT_FINITE = "the model produced non-finite logits; if it runs in float16, set model.dtype to bfloat16 or float32"


class Engine:
    def __init__(self, scheduler: Scheduler, run: Callable[[Batch], Tensor | None]) -> None:
        self.scheduler, self._run = scheduler, run

    def step(self) -> StepOutput:
        scheduler, output = self.scheduler, StepOutput()
        if scheduler:
            batch, sampled, output.preemptions, output.reused_tokens = scheduler.schedule()
            if (logits := self._run(batch)) is not None:
                # Each row is sampled as it would be if the draft before it were the text. So no draft changes a token.
                draws = [
                    Draw(each.sampling, each.tokens + draft[:length] if length else each.tokens, each.prompt_length)
                    for each, draft in sampled
                    for length in range(len(draft) + 1)
                ]
                choices = iter(sample(logits, draws))
                for sequence, draft in sampled:
                    self._accept(sequence, draft, list(islice(choices, len(draft) + 1)), output)
        output.running, output.waiting = len(scheduler.running), len(scheduler.waiting)
        output.cache_usage = 1 - scheduler.pool.available / scheduler.pool.count
        return output

    def _accept(self, sequence: Sequence, draft: list[int], choices: list[Choice], output: StepOutput) -> None:
        output.drafted_tokens += len(draft)
        for choice, drafted in zip(choices, [*draft, None], strict=True):
            token = output.tokens.add(request=sequence.request, attempt=sequence.attempt, position=sequence.generated)
            if choice.token is None:
                token.error = _NOT_FINITE
                break
            goes_on = sequence.extend(choice.token, drafted)
            token.id, token.finish_reason = choice.token, sequence.finish_reason
            if choice.logprobs is not None:
                token.logprobs.CopyFrom(choice.logprobs)
            if not goes_on:
                break
            output.accepted_tokens += 1
        if token.error or token.finish_reason:
            self.scheduler.remove(sequence.request)
