"""Real processes on the path that a GPU takes: overlapped steps, graphs, restarts, and the ladder of remedies."""

import pytest

from tests.support import oracle
from tests.support.gpu.stand_in import WITHOUT_TRITON, on_fake_gpus
from tests.support.streams import GATE, Stream, assert_answers, held_stream, release

SMALL = {"model.dtype": "float16", "model.max_context": 512, "shards.max_batch_size": 4, "shards.max_step_tokens": 64}
LETTERS = {"type": "regex", "regex": "[a-f]{900}"}
OVERLAP = 'around("shard.startup:_overlaps")(lambda *_: True)\n'


@pytest.fixture
def launch_on_gpus(launch, tmp_path):
    return on_fake_gpus(launch, tmp_path, count=2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_overlapped_steps_give_the_tokens_of_plain_ones_through_a_kill(launch, ranks):
    settings = {"shards.tensor_parallel": ranks, "shards.speculate": 0}
    requests = [
        {},
        {"temperature": 1, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.5},
        {"temperature": 1, "seed": 4, "protocol": "http", "response_format": LETTERS, "ignore_eos": False},
    ]
    plain = launch(settings)
    expected = [Stream(plain, "a", **request).result() for request in requests]
    assert [answer.usage for answer in expected] == [(1, 60)] * 3

    server = launch(settings, fault=OVERLAP + GATE)
    for count, (request, answer) in enumerate(zip(requests, expected, strict=True), 1):
        stream = held_stream(server, "a", **request)
        server.kill_shard(rank=ranks - 1)
        server.wait_restarts(count)
        release(server)
        assert stream.result() == answer


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_restarted_replica_answers_before_it_has_graphs_and_then_gets_them(launch_on_gpus, tiny, ranks):
    fault = """
@around("shard.runner.followers:Leader.capture_if_due")
def capture(capture, leader):
    if (folder / "may capture").exists():
        capture(leader)
"""
    server = launch_on_gpus({**SMALL, "shards.tensor_parallel": ranks}, fault=WITHOUT_TRITON + GATE + fault)
    stream = held_stream(server, "a")
    server.kill_shard(rank=ranks - 1)
    release(server)
    assert stream.result().usage == (1, 60)
    assert not server.events("CUDA graphs captured")

    server.trigger("may capture")
    while not server.events("CUDA graphs captured"):
        oracle.assert_served(server, tiny, oracle.random_prompts([40, 1, 9]), 20, 0.1, 0.1)
    oracle.assert_served(server, tiny, oracle.random_prompts([70, 2]), 20, 0.1, 0.1)
    assert server.incidents("cause") == [("killed",)]


def test_a_back_end_that_cannot_run_and_a_graph_that_cannot_be_captured_each_give_way(launch_on_gpus):
    """Triton finds no GPU here."""
    pytest.importorskip("triton")
    fault = """
@around("shard.runner.cuda_graphs:DecodeGraphs._capture")
def capture(*_):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
"""
    server = launch_on_gpus({**SMALL, "supervisor.max_restarts": 0}, fault=fault)
    assert server.incidents("phase", "action") == [
        ("self_test", "restarted with shards.attention = flash"),
        ("warming_up", "restarted with shards.cuda_graphs = false"),
    ]
    assert server.metric("launcher_remedy", setting="shards.cuda_graphs") == 1
    assert_answers(server)


def test_a_cuda_error_that_surfaces_in_the_sampler_turns_graphs_off_and_the_request_is_answered(launch_on_gpus):
    fault = """
@around("shard.sampling.sampler:QueuedTokens.read")
def read(read, tokens):
    if callers_variable("assignment").plan.cuda_graphs:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return read(tokens)
"""
    server = launch_on_gpus(SMALL, fault=WITHOUT_TRITON + fault)
    assert_answers(server)
    assert server.incidents("cause", "action") == [
        ("gpu_fault", "restarted"),
        ("gpu_fault", "restarted with shards.cuda_graphs = false"),
    ]
