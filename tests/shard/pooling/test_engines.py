"""What both engines promise for every input, whatever else is waiting."""

import random
import threading
from concurrent import futures

import numpy
import pytest
import torch

from shard.engine.sequence import SequenceState
from shard.pooling import attention, encoder, encoder_engine
from shard.pooling.turns import Turns
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.v1.engine_pb2 import Submit
from tests.support import checkpoints
from tests.support.gpu import stand_in
from tests.support.hardware import machine
from tests.support.local import Local, sampling
from tests.support.pooling import tiny as makers
from tests.support.pooling.local import LocalPooler, submit, vector_of
from tests.support.pooling.reference import assert_close

SMALL_STEPS = {"shards.max_step_tokens": 96, "shards.max_batch_size": 8, "shards.threads": 2}
POISONED = 1000


def inputs(lengths):
    rng = random.Random(0)
    return [submit(rng.choices(range(5, POISONED), k=length), request) for request, length in enumerate(lengths)]


def one_call(lengths):
    return [submit(each.prompt, each.request, call=1) for each in inputs(lengths)]


@pytest.fixture(scope="module", params=["bert", "qwen3"])
def folder(request, tmp_path_factory):
    def poison(tensors):
        next(each for each in tensors.values() if len(each) == checkpoints.VOCAB)[POISONED] = torch.nan
        return tensors

    made = makers.embedder(tmp_path_factory.mktemp(request.param), request.param, ("max", "mean"))
    return checkpoints.edit_tensors(made, poison)


@pytest.fixture
def pooler(folder):
    return LocalPooler(folder, SMALL_STEPS)


def test_inputs_share_steps_and_get_what_they_get_alone(pooler):
    lengths = [96, 1, 17, 17, 40, 2, *[9] * 30]
    alone = numpy.concatenate([pooler.vectors([each]) for each in inputs(lengths)])
    pooler.totals.clear()
    pooler.add(inputs(lengths))  # each is a call of its own
    together = {token.request: vector_of(token) for token in pooler.finish()}
    assert_close(numpy.stack([together[request] for request in range(len(lengths))]), alone, 2e-6)
    assert pooler.totals["steps"] < len(lengths) / 3


def test_equal_inputs_are_each_pooled_whole(pooler):
    (first,) = inputs([70])
    vectors = pooler.vectors([submit(first.prompt) for _ in range(4)])
    assert_close(vectors, vectors[[0] * 4], 2e-6)


def test_a_query_does_not_wait_for_a_large_call(pooler):
    pooler.add(one_call([20] * 300))
    pooler.step()
    pooler.add([submit([7] * 30, request=999, call=2)])
    order = [token.request for token in pooler.finish()]
    assert order.index(999) < 25


def test_new_calls_cannot_starve_an_old_one():
    turns = Turns()
    for request in range(3):
        turns.add(SequenceState(submit([1] * 10, request, call=1)))
    calls = []
    for call in range(2, 40):
        turns.add(SequenceState(submit([1] * 5, call + 10, call)))
        calls += [sequence.call for sequence in turns.take(most_tokens=1, most_inputs=1)]
    assert calls.count(1) == 3


def test_cancelled_inputs_get_no_answer_and_a_new_attempt_replaces_the_old(pooler):
    pooler.add(one_call([30] * 40))
    answered = {token.request for token in pooler.step()}
    left = sorted(pooler.engine.sequences)
    assert sorted([*answered, *left]) == list(range(40))
    for request in left[1:]:
        pooler.engine.remove(request)
    again = submit([9] * 12, left[0], call=1)
    again.attempt = 1
    pooler.add([again])
    (token,) = pooler.finish()
    assert (token.request, token.attempt) == (left[0], 1)
    assert_close(vector_of(token)[None], pooler.vectors([submit([9] * 12)]), 2e-6)

    pooler.add(one_call([30] * 40))
    pooler.step()
    pooler.engine.clear()
    assert pooler.finish() == []


@pytest.mark.parametrize(
    ("bad", "error", "is_client_error"),
    [
        (submit([5, POISONED, 6]), "non-finite", False),
        (submit([]), "has 0 tokens", True),
        (submit([5] * 97), "has 97 tokens, and this model takes from 1 to 96", True),
        (submit([checkpoints.VOCAB]), "has the token 1031", True),
        (Submit(prompt=[5, 6], sampling=sampling()), "cannot generate", True),
    ],
)
def test_a_bad_input_fails_alone(pooler, bad, error, is_client_error):
    expected = pooler.vectors(inputs([3, 4]))
    bad.request = 9
    first, second = inputs([3, 4])
    pooler.add([first, bad, second])
    tokens = {token.request: token for token in pooler.finish()}
    assert error in tokens[9].error
    assert (tokens[9].is_client_error, tokens[9].pooled) == (is_client_error, b"")
    assert_close(numpy.stack([vector_of(tokens[0]), vector_of(tokens[1])]), expected, 2e-6)
    assert_close(pooler.vectors(inputs([3, 4])), expected, 2e-6)


def test_a_model_that_generates_refuses_to_pool(tiny):
    engine = Local(tiny).engine
    engine.add(SequenceState(submit([5, 6])))
    (token,) = engine.step().tokens
    assert "neither embed nor rerank" in token.error
    assert not engine.is_busy


def test_a_preempted_input_counts_no_token_twice(tmp_path):
    makers.embedder(tmp_path, "qwen3", ("mean",))
    expected = LocalPooler(tmp_path).vectors(inputs([60, 60]))
    pooler = LocalPooler(tmp_path, {"shards.max_step_tokens": 20, "shards.max_batch_size": 2})
    pooler.add(inputs([60, 60]))
    pooler.step()
    pooler.step()
    pooler.engine._scheduler._preempt_one()
    assert_close(numpy.stack([vector_of(token) for token in pooler.finish()]), expected, 2e-6)


def test_a_long_input_has_all_cores_and_shows_progress_in_each_layer(tmp_path):
    makers.embedder(tmp_path, max_position_embeddings=1200, num_hidden_layers=5, max_seq_length=1200)
    pooler = LocalPooler(tmp_path, {"shards.threads": 2})
    before = pooler.progress.work
    alone = pooler.vectors(inputs([1200]))
    assert pooler.progress.work - before >= 5
    assert_close(pooler.vectors(inputs([1200, *[300] * 6]))[:1], alone, 2e-6)


def test_a_lanes_failure_ends_the_step(tmp_path, monkeypatch):
    pooler = LocalPooler(makers.embedder(tmp_path), SMALL_STEPS)
    monkeypatch.setattr(encoder.Encoder, "_embed", lambda *_: 1 / 0)
    pooler.add(inputs([90] * 4))
    with pytest.raises(ZeroDivisionError):
        pooler.step()


def test_a_lane_that_hangs_stops_the_others_so_that_it_shows_as_a_stall(tmp_path, monkeypatch):
    pooler = LocalPooler(makers.embedder(tmp_path), SMALL_STEPS)
    embed = encoder.Encoder._embed
    let_go = threading.Event()
    unanswered_then = []

    def hang_on_the_first(self, batch, lengths):
        assert batch[0].request or let_go.wait(60)
        return embed(self, batch, lengths)

    def wait_and_notice(awaited, **options):
        if [[each.request for each in pooler.engine._launched[future]] for future in awaited] == [[0]]:
            unanswered_then.append(len(pooler.engine.sequences))
            let_go.set()
        return futures.wait(awaited, **options)

    monkeypatch.setattr(encoder.Encoder, "_embed", hang_on_the_first)
    monkeypatch.setattr(encoder_engine, "wait", wait_and_notice)
    pooler.add(one_call([90] * 60))
    assert len(pooler.finish()) == 60
    assert unanswered_then[0] > 30


@pytest.mark.parametrize("operation", ["linear", "scaled_dot_product_attention"])
def test_the_self_test_notices_a_wrong_operation(tmp_path, monkeypatch, operation):
    makers.embedder(tmp_path)
    right = getattr(attention.functional, operation)
    monkeypatch.setattr(attention.functional, operation, lambda *arguments: right(*arguments) * 1.01)
    with pytest.raises(Fault) as raised:
        LocalPooler(tmp_path)
    assert raised.value.cause == Cause.SELF_TEST_FAILED


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_on_the_stand_in_for_a_gpu(tmp_path, monkeypatch, model_type):
    makers.embedder(tmp_path, model_type, hidden_size=64)
    lengths = [96, 1, 17, 40]
    expected = LocalPooler(tmp_path).vectors(inputs(lengths))
    stream = stand_in.install(monkeypatch.setattr)
    pooler = LocalPooler(tmp_path, SMALL_STEPS | {"model.dtype": "float16"}, machine("A100", triton=False))
    assert (pooler.plan.device, pooler.plan.cuda_graphs) == ("cuda", False)
    events = stream.recorded
    assert_close(pooler.vectors(inputs(lengths)), expected, 0.01)
    assert stream.recorded - events > 2  # progress is that of finished layers
