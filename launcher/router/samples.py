"""The last minutes of each model's load, second by second, so that the status page opens with its plots filled."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from launcher.router.metrics import Metrics
from shard_proto.v1.inference_pb2 import ModelStatus

_KEPT = 300


class Load(NamedTuple):
    """Of one model, since the sample before."""

    generated_per_second: float
    prompt_per_second: float
    first_tokens: float
    first_token_seconds: float  # the sum over those first tokens
    running: int
    waiting: int  # in the router or in a replica
    cache_usage: float  # of its fullest replica


class Sample(NamedTuple):
    time: float  # on the monotonic clock
    loads: dict[str, Load]  # by model; one that did nothing is left out


class _Totals(NamedTuple):
    time: float
    generated: float
    prompt: float
    first_tokens: float
    first_token_seconds: float


class Samples:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._samples: deque[Sample] = deque(maxlen=_KEPT)
        self._totals: dict[str, _Totals] = {}  # by model, at the last sample

    def since(self, time: float) -> list[Sample]:
        return [sample for sample in self._samples if sample.time > time]

    def take(self, models: Iterable[ModelStatus], now: float) -> None:
        earlier = self._totals
        self._totals = {model.name: self._read_totals(model.name, now) for model in models}
        # The counters outlive a router, so a model's first reading gives no rate.
        loads = {name: self._load(name, earlier[name]) for name in self._totals if name in earlier}
        self._samples.append(Sample(now, {name: load for name, load in loads.items() if any(load)}))

    def _read_totals(self, name: str, now: float) -> _Totals:
        metrics = self._metrics.of(name)
        first_token = metrics.histograms["time_to_first_token"]
        return _Totals(
            time=now,
            generated=metrics.counters["generated_tokens"].value,
            prompt=metrics.prompt_tokens.value,
            first_tokens=first_token.count,
            first_token_seconds=first_token.total,
        )

    def _load(self, name: str, before: _Totals) -> Load:
        after = self._totals[name]
        seconds = after.time - before.time
        replicas = self._metrics.of(name).latest_steps.values()
        steps = [step for by_endpoint in replicas for step in by_endpoint.values()]
        return Load(
            generated_per_second=(after.generated - before.generated) / seconds,
            prompt_per_second=(after.prompt - before.prompt) / seconds,
            first_tokens=after.first_tokens - before.first_tokens,
            first_token_seconds=after.first_token_seconds - before.first_token_seconds,
            running=sum(step.running for step in steps),
            waiting=self._metrics.count_held(name) + sum(step.waiting for step in steps),
            cache_usage=max((step.cache_usage for step in steps), default=0),
        )
