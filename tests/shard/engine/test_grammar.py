"""A grammar that is slow to compute holds up only its own call."""

import threading
import time

import pytest
import torch

from shard.engine import grammar
from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import Submit
from tests.support.local import Local, sampling


@pytest.fixture
def engine(tiny):
    with torch.inference_mode():
        yield Local(tiny).engine


def add(engine, request, pattern, call=0):
    asked = sampling(grammar=f"start: /{pattern}/", max_tokens=5)
    engine.add(SequenceState(Submit(request=request, call=call, prompt=[5], sampling=asked)))


def run_until_gone(engine, request):
    tokens = []
    while request in engine.sequences:
        tokens += engine.step().tokens
    return tokens


def test_other_grammars_go_on_while_one_call_has_many_masks_that_hang(engine, monkeypatch):
    go_on = threading.Event()
    compute = grammar.Constraint.compute_mask

    def compute_or_hang(constraint, tokenizer):
        if constraint.call == 1:
            go_on.wait()
        compute(constraint, tokenizer)

    monkeypatch.setattr(grammar.Constraint, "compute_mask", compute_or_hang)
    for request in range(1, 21):
        add(engine, request, "a{100}", call=1)
    add(engine, 99, "b{100}")
    assert [token.request for token in run_until_gone(engine, 99)] == [99] * 5
    assert not engine.is_stuck
    go_on.set()
    assert not any(token.error for token in run_until_gone(engine, 20))


def test_more_costly_calls_than_there_are_threads_take_turns_with_a_cheap_one(engine, monkeypatch):
    compute = grammar.Constraint.compute_mask
    costly_masks = []

    def compute_slowly(constraint, tokenizer):
        if constraint.call != 999:
            costly_masks.append(constraint)
            time.sleep(0.02)
        compute(constraint, tokenizer)

    monkeypatch.setattr(grammar.Constraint, "compute_mask", compute_slowly)
    for request in range(1, 901):
        add(engine, request, "a{100}", call=1 + request // 100)
    add(engine, 999, "b")
    run_until_gone(engine, 999)
    engine.clear()
    assert len(costly_masks) < 800


def test_a_mask_that_takes_too_long_fails_its_request(engine, monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    add(engine, 1, "a+")
    (token,) = run_until_gone(engine, 1)
    assert (token.is_client_error, "one token took more than 0.5 s" in token.error) == (True, True)
