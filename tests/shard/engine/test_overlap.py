"""Launching a step before the last is collected changes no token. The `cpu` back end shows any change in the bits."""

import random
import threading
from collections import Counter, defaultdict

import pytest
import torch

from shard import startup
from shard.engine import grammar
from shard.engine.sequence import SequenceState
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Submit
from tests.support.checkpoints import EOS, VOCAB
from tests.support.local import Local, sampling

TIGHT = {
    "shards.cache_tokens": 256,
    "model.max_context": 128,
    "shards.max_batch_size": 6,
    "shards.max_step_tokens": 40,
    "shards.speculate": 0,
}
ASKED = [
    {},
    {"temperature": 1, "top_p": 0.9, "logprobs": 2},
    {"temperature": 1, "repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    {"temperature": 1, "stop_token_ids": range(0, VOCAB, 9), "min_tokens": 4},
    {"temperature": 1, "grammar": "start: /[a-f]{9,30}!/", "stop_token_ids": [EOS]},
    {"score_prompt": True, "logprobs": 1},
]


@pytest.fixture
def build_engine(tiny, monkeypatch):
    def build(*, overlaps):
        monkeypatch.setattr(startup, "_overlaps", lambda plan: overlaps)
        local = Local(tiny, TIGHT)
        return startup.build_engine(Assignment(plan=local.plan), local.runner, local.runner.run, is_paced=False)

    with torch.inference_mode():
        yield build


def random_requests(seed, count=30):
    rng = random.Random(seed)
    common_start = rng.choices(range(3, 1000), k=40)
    for request in range(1, count + 1):
        prompt = common_start[: rng.choice([0, 20, 40])] + rng.choices(range(3, 1000), k=rng.randint(1, 30))
        max_tokens = rng.choice([1, 2, 20, 128 - len(prompt)])
        asked = sampling(**rng.choice(ASKED), seed=request, max_tokens=max_tokens)
        yield Submit(request=request, call=rng.choice([1, request]), prompt=prompt, sampling=asked)


def serve(engine, requests, between_steps=lambda tokens: None):
    """The requests arrive one in each step. Returns each one's messages, and some totals."""
    waiting = list(requests)
    tokens = defaultdict(list)
    totals = Counter()
    while waiting or engine.is_busy:
        if waiting:
            engine.add(SequenceState(waiting.pop(0)))
        output = engine.step()
        assert not engine.is_stuck
        totals.update(preemptions=output.preemptions, reused=output.reused_tokens)
        for token in output.tokens:
            token.ClearField("cached_tokens")  # it depends on the step in which a request is admitted
            tokens[token.request].append(token)
        between_steps(tokens)
    assert engine.scheduler.cache.usage == 0
    return tokens, totals


@pytest.mark.parametrize("seed", range(4))
def test_through_preemption_stops_penalties_grammars_and_scoring(build_engine, seed):
    expected, _ = serve(build_engine(overlaps=False), random_requests(seed))
    tokens, totals = serve(build_engine(overlaps=True), random_requests(seed))
    assert tokens == expected
    assert totals["preemptions"] and totals["reused"]
    assert {messages[-1].finish_reason for messages in tokens.values()} == {"stop", "length"}


def test_a_request_that_is_cancelled_or_submitted_again_in_mid_step_disturbs_nobody(build_engine):
    requests = list(random_requests(0))
    expected, _ = serve(build_engine(overlaps=False), requests)
    engine = build_engine(overlaps=True)
    rng = random.Random(0)
    cancelled = set()

    def disturb(tokens):
        if not engine.sequences or rng.random() > 0.2:
            return
        request = rng.choice(list(engine.sequences))
        if rng.random() < 0.2:
            engine.remove(request)
            cancelled.add(request)
            return
        again = Submit(generated=[token.id for token in tokens[request]])
        again.MergeFrom(requests[request - 1])
        engine.add(SequenceState(again))

    tokens, _ = serve(engine, requests, disturb)
    assert cancelled
    for request, messages in expected.items():
        assert tokens[request] == (messages[: len(tokens[request])] if request in cancelled else messages)


def test_a_mask_that_is_late_for_its_launched_step_costs_only_time(build_engine, monkeypatch):
    requests = [
        Submit(request=1, prompt=[5] * 15, sampling=sampling(**ASKED[4], repetition_penalty=1.3, max_tokens=30)),
        Submit(request=2, prompt=[6], sampling=sampling(max_tokens=100)),
    ]
    expected, _ = serve(build_engine(overlaps=False), requests)

    permits = threading.Semaphore(0)
    compute = grammar.Constraint.compute_mask
    monkeypatch.setattr(grammar.Constraint, "compute_mask", lambda *arguments: (permits.acquire(), compute(*arguments)))
    engine = build_engine(overlaps=True)
    steps_waited = []

    def allow_a_mask_after_three_steps(_):
        if engine._masks.outstanding:
            steps_waited.append(1)
            if len(steps_waited) % 3 == 0:
                permits.release()

    assert serve(engine, requests, allow_a_mask_after_three_steps)[0] == expected


def test_logits_that_are_not_finite_fail_only_their_own_request(build_engine):
    requests = [Submit(request=request, prompt=[request] * 13, sampling=sampling()) for request in (1, 2)]
    expected, _ = serve(build_engine(overlaps=False), requests)
    engine = build_engine(overlaps=True)
    run = engine._run

    def poison_the_first(batch, last_sampled):
        logits = run(batch, last_sampled)
        if batch.starts[0] == 14 and len(batch.starts) == 2:
            logits[0] = torch.nan
        return logits

    engine._run = poison_the_first
    tokens, _ = serve(engine, requests)
    assert (tokens[1][:2], tokens[2]) == (expected[1][:2], expected[2])
    assert ["non-finite" in token.error for token in tokens[1]] == [False, False, True]
