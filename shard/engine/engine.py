"""One step of a replica: schedule, run, sample."""

from collections.abc import Callable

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
            batch, sampled, output.preemptions = scheduler.schedule()
            if (logits := self._run(batch)) is not None:
                choices = sample(logits, [Draw(each.sampling, each.tokens, each.prompt_length) for each in sampled])
                for sequence, choice in zip(sampled, choices, strict=True):
                    self._accept(sequence, choice, output)
        output.running, output.waiting = len(scheduler.running), len(scheduler.waiting)
        output.cache_usage = 1 - scheduler.pool.available / scheduler.pool.count
        return output

    def _accept(self, sequence: Sequence, choice: Choice, output: StepOutput) -> None:
        token = output.tokens.add(request=sequence.request, attempt=sequence.attempt, position=sequence.generated)
        if choice.token is None:
            token.error = _NOT_FINITE
        else:
            sequence.tokens.append(choice.token)
            token.id, token.finish_reason = choice.token, sequence.finish_reason
            if choice.logprobs is not None:
                token.logprobs.CopyFrom(choice.logprobs)
        if token.error or token.finish_reason:
            self.scheduler.remove(sequence.request)
