"""The real scheduler with a pacer, on a fake clock that a model of a CPU's costs moves."""

import itertools
from typing import NamedTuple

import pytest

from shard.engine.cache_manager import CacheManager
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import SequenceState
from shard.engine.shares.pacer import Pacer
from shard.startup import build_engine
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Crop, Sampling, Submit
from tests.support.local import Local, sampling

FULL_STEP = 240


class Costs(NamedTuple):
    """In seconds."""

    step: float
    token: float
    key: float  # for each token, and each that it attends to


FAST = Costs(0.005, 0.0005, 0)
LIKE_1B = Costs(0.1, 0.007, 2e-6)
SLOW_DECODE = Costs(0.8, 0.02, 0)


class Step(NamedTuple):
    seconds: float
    tokens: int


class Simulation:
    def __init__(self, costs, *, is_paced=True, max_step_tokens=FULL_STEP):
        self.costs = costs
        self.now = 0.0
        pacer = Pacer(lambda: self.now) if is_paced else None
        self.scheduler = Scheduler(CacheManager(2000, 16, 20_000), 16, max_step_tokens, pacer=pacer)
        self._requests = itertools.count(1)

    def add(self, length, token=None, crops=()):
        request = next(self._requests)
        submit = Submit(request=request, prompt=[token or request] * length, sampling=Sampling(max_tokens=10_000))
        submit.crops.extend(crops)
        sequence = SequenceState(submit)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        chunks = self.scheduler.schedule().chunks
        seconds = self.costs.step + sum(
            chunk.length * (self.costs.token + self.costs.key * chunk.start) for chunk in chunks
        )
        self.now += seconds
        for chunk in chunks:
            if not chunk.sequence.uncached:
                chunk.sequence.extend(0, None)
        self.scheduler.finish_step()
        return Step(seconds, sum(chunk.length for chunk in chunks))

    def read(self, *prompts):
        """The steps until each has its first token."""
        steps = []
        while not all(each.generated_count for each in prompts):
            steps.append(self.step())
        return steps

    def start_a_stream(self):
        self.read(self.add(2))
        self.step()
        return self


def longest(steps):
    return max(step.seconds for step in steps)


def total(steps):
    return sum(step.seconds for step in steps)


def test_a_stream_waits_about_half_a_second_at_every_depth_of_a_long_prompt():
    paced, unpaced = (Simulation(LIKE_1B, is_paced=each).start_a_stream() for each in (True, False))
    steps = paced.read(paced.add(8000))
    full_steps = unpaced.read(unpaced.add(8000))
    assert longest(steps) < 0.6 < 5 < longest(full_steps)
    assert total(steps) < 1.3 * total(full_steps)


@pytest.mark.parametrize("has_stream", [False, True])
def test_the_full_step_is_used_if_no_stream_waits_or_it_is_quick(has_stream):
    simulation = Simulation(FAST).start_a_stream() if has_stream else Simulation(LIKE_1B)
    steps = simulation.read(simulation.add(2000))
    assert {step.tokens for step in steps[has_stream:-1]} == {FULL_STEP}


def test_the_configured_step_is_never_exceeded():
    simulation = Simulation(SLOW_DECODE, max_step_tokens=5).start_a_stream()
    assert max(step.tokens for step in simulation.read(simulation.add(300))) == 5


@pytest.mark.parametrize("has_decoded", [True, False])
def test_prompts_get_half_of_the_time_when_decoding_alone_is_slow(has_decoded):
    simulation = Simulation(SLOW_DECODE)
    if has_decoded:
        simulation.start_a_stream()
    else:
        simulation.add(2)
    steps = simulation.read(simulation.add(4000))
    assert total(steps) < 2.2 * 4000 * SLOW_DECODE.token
    assert longest(steps[1:]) < 2


def test_prompts_that_arrive_together_are_hardly_slowed():
    results = []
    for is_paced in (True, False):
        simulation = Simulation(LIKE_1B, is_paced=is_paced)
        first = simulation.add(32)
        simulation.step()  # the others come in while this runs
        results.append(simulation.read(first, *(simulation.add(38 + 6 * index) for index in range(15))))
    assert total(results[0]) < 1.1 * total(results[1])
    assert longest(results[0]) < 1.5


def test_a_prompt_that_resumes_deep_in_the_prefix_cache_is_paced_from_its_first_step():
    simulation = Simulation(LIKE_1B)
    earlier = simulation.add(7000, token=99)
    simulation.read(earlier)
    simulation.step()
    simulation.scheduler.remove(earlier.request)
    simulation.start_a_stream().read(simulation.add(300))
    resumed = simulation.add(7500, token=99)
    assert longest(simulation.read(resumed)) < 0.6
    assert resumed.reused_tokens > 6900


@pytest.mark.parametrize("text_before", [0, 1500, 1560, 1620, 1680, 1740])
def test_an_images_tokens_are_paced_like_text(text_before):
    counts = []
    for crops in ([], [Crop(position=text_before, length=1000, tiles=1, key=b"cat")]):
        simulation = Simulation(LIKE_1B).start_a_stream()
        counts.append(len(simulation.read(simulation.add(text_before + 1010, crops=crops))))
    assert counts[1] <= counts[0] + 3


def test_it_recovers_from_one_step_that_was_held_up():
    simulation = Simulation(LIKE_1B).start_a_stream()
    simulation.add(500)
    usual = [simulation.step() for _ in range(3)][-1]
    simulation.costs = LIKE_1B._replace(step=60)
    simulation.step()
    simulation.costs = LIKE_1B
    after = [simulation.step() for _ in range(2)]
    assert after[0].tokens < usual.tokens / 2 < after[1].tokens


def test_an_engine_on_the_cpu_is_paced_by_the_time_that_its_steps_take(tiny, monkeypatch):
    local = Local(tiny)
    rows = []

    def run(batch, last_sampled):
        rows.append(len(batch.tokens))
        return local.run(batch)

    monkeypatch.setattr("shard.startup.Pacer", lambda: Pacer(lambda: 0.01 * sum(rows)))
    engine = build_engine(Assignment(plan=local.plan), local.runner, run)
    engine.add(SequenceState(Submit(request=1, prompt=[1, 2], sampling=sampling(max_tokens=50))))
    engine.step()
    engine.step()
    engine.add(SequenceState(Submit(request=2, prompt=list(range(200)), sampling=sampling())))
    for _ in range(3):
        engine.step()
    assert 40 < rows[-1] <= 52
