"""A start on a GPU, on the stand-in: the warm-up, the size of the cache, and the graphs."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from shard.architecture.cache import KvCacheSpec
from shard.architecture.gpu_overheads import CUDA_CONTEXT
from shard.runner import cuda_graphs, cuda_warmup, followers
from shard.runner.runner import Runner
from shard_kernels.paged import PagedMetadata
from shard_proto.child import Fault
from shard_proto.v1.control_pb2 import Assignment, StepMemory
from tests.support import oracle
from tests.support.gpu import stand_in
from tests.support.hardware import GIB

FLOAT16 = {"tolerance": 0.05, "tie": 0.05}


@pytest.fixture
def batches(monkeypatch):
    """All that go through the model without a graph."""
    seen = []
    run = Runner.run_eagerly
    monkeypatch.setattr(Runner, "run_eagerly", lambda *arguments: (seen.append(arguments[2]), run(*arguments))[1])
    return seen


def test_replayed_decode_steps_give_the_right_tokens(start_on_a_gpu, batches, tiny):
    local = start_on_a_gpu()
    assert local.runner.graphs.missing_sizes == []
    batches.clear()
    for lengths in ([250, 3, 500], [9] * 5, [1]):
        prompts = oracle.random_prompts(lengths)
        for prompt, output in zip(prompts, local.generate(prompts), strict=True):
            oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs, **FLOAT16)
    assert all(max(batch.lengths) > 1 for batch in batches)


@pytest.mark.parametrize(("cache_tokens", "seats"), [(1024, 6), (1100, 6), (4096, 1), (50_000, 6)])
def test_no_step_of_the_warm_up_is_larger_than_the_cache_and_none_is_run_twice(
    start_on_a_gpu, batches, cache_tokens, seats
):
    start_on_a_gpu({"shards.cache_tokens": cache_tokens, "shards.max_batch_size": seats, "shards.cuda_graphs": False})
    prefill, decode, _, _ = batches
    for batch in (prefill, decode):
        assert sum(batch.starts) + sum(batch.lengths) <= cache_tokens
    assert (len(prefill.tokens), prefill.starts[0] + prefill.lengths[0], len(decode.tokens)) == (300, 1024, seats)


def test_the_cache_gets_what_the_worst_case_leaves(start_on_a_gpu, monkeypatch):
    local = start_on_a_gpu({"shards.gpu_memory_fraction": 0.925})
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 2 * GIB)

    @torch.inference_mode()
    def pages(bytes_per_token, free=(5 * GIB, 4 * GIB), **assigned):
        monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=[(each, 10 * GIB) for each in free]))
        local.runner.layout = replace(local.runner.layout, caches=(KvCacheSpec(1, bytes_per_token // 2),), item_size=1)
        memory = cuda_warmup.warm_up(local.runner, Assignment(plan=local.plan, **assigned))
        assert memory == StepMemory(kept=GIB, transient=GIB)
        return local.runner.size.pages

    local.plan.replicas[0].cache_tokens = 4096
    # 4 free - 1 transient - 0.75 reserved - 0.25 for graphs = 2 GiB
    assert [pages(GIB // 2048, cache_scale=scale) for scale in (1, 0.5)] == [16, 8]
    assert pages(GIB // 2048, [5 * GIB], cache_scale=1, step_memory=StepMemory(kept=GIB, transient=GIB)) == 16
    with pytest.raises(Fault, match="room to cache 655 tokens, but 1024 are needed"):
        pages(GIB // 256, cache_scale=1)


def test_a_shard_that_shares_its_card_keeps_to_its_budget_whatever_is_free(start_on_a_gpu, monkeypatch):
    local = start_on_a_gpu({"shards.gpu_memory_fraction": 0.9})
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 2 * GIB)
    replica = local.plan.replicas[0]
    replica.cache_tokens = 4096
    # Its context, 2 GiB of weights, 1 for a step, 0.25 for graphs, and 2 and a little for the cache.
    replica.claim_bytes = replica.memory_budget = CUDA_CONTEXT + 21 * GIB // 4 + GIB // 32

    @torch.inference_mode()
    def pages(bytes_per_token, free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=[(each, 40 * GIB) for each in free]))
        local.runner.layout = replace(local.runner.layout, caches=(KvCacheSpec(1, bytes_per_token // 2),), item_size=1)
        memory = cuda_warmup.warm_up(local.runner, Assignment(plan=local.plan, cache_scale=1))
        assert memory == StepMemory(kept=0, transient=GIB)
        return local.runner.size.pages

    alone = (37 * GIB, 37 * GIB)
    while_another_loads = (30 * GIB, 4 * GIB)
    assert [pages(GIB // 2048, free) for free in (alone, while_another_loads)] == [17, 17]
    local.plan.model.requests.adapters.add(size=GIB)
    assert pages(GIB // 2048, alone) == 9
    with pytest.raises(Fault, match="but 1024 are needed"):  # more than a quarter of the reserve is missing
        pages(GIB // 256, alone)


def test_a_restart_serves_at_once_and_captures_its_graphs_between_steps(start_on_a_gpu, batches, tiny, monkeypatch):
    local = start_on_a_gpu(step_memory=StepMemory())
    graphs = local.runner.graphs
    assert ([len(batch.tokens) for batch in batches], graphs.missing_sizes) == ([2, 1], [1, 2, 4, 6])

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(followers, "time", clock)
    leader = followers.Leader(local.runner, "", local.progress)
    missing_at_each_step = []

    def take_a_second(work):
        clock.now += 1
        return work

    def run(batch, last_sampled):
        logits = leader.run(batch, last_sampled)
        missing_at_each_step.append(len(graphs.missing_sizes))
        clock.now += 0.5
        return logits

    graphs._record = take_a_second
    local.engine._run = run
    prompts = oracle.random_prompts([20, 3, 7])
    for prompt, output in zip(prompts, local.generate(prompts), strict=True):
        oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs, **FLOAT16)
    assert missing_at_each_step[:10] == [4, 4, 3, 3, 2, 2, 1, 1, 0, 0]


def refuse(work):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        ((stand_in, "record"), refuse, "operation not permitted"),
        ((stand_in, "record"), lambda work: lambda: None, "off by nan"),
        ((PagedMetadata, "refill"), lambda *_: None, "off by [0-9]"),
    ],
    ids=["it cannot be captured", "it does nothing", "it keeps its first positions"],
)
def test_a_bad_graph_ends_the_start_with_a_cause_of_its_own(start_on_a_gpu, monkeypatch, target, fault, message):
    monkeypatch.setattr("shard_kernels.self_test.self_test", lambda *_: None)
    monkeypatch.setattr(*target, fault)
    with pytest.raises(Fault, match=f"the CUDA graph for 6 rows: .*{message}") as raised:
        start_on_a_gpu()
    assert raised.value.cause == "graph_failed"


def test_an_error_of_the_step_before_a_capture_is_not_the_graphs(start_on_a_gpu, stream, monkeypatch):
    runner = start_on_a_gpu(step_memory=StepMemory()).runner
    failed = Mock(query=Mock(side_effect=RuntimeError("CUDA error: an illegal memory access was encountered")))
    monkeypatch.setattr(stream, "record_event", lambda: failed)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        runner.graphs.capture_next()


def test_a_failed_capture_leaves_its_stream(monkeypatch):
    streams = []

    @contextlib.contextmanager
    def on_stream(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    graph = Mock(capture_end=Mock(side_effect=RuntimeError("capture invalidated")))
    for name, value in {
        "stream": on_stream,
        "Stream": Mock,
        "graph_pool_handle": Mock,
        "CUDAGraph": lambda: graph,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    depths = []
    with pytest.raises(RuntimeError, match="capture invalidated"):
        cuda_graphs.cuda_recorder()(lambda: depths.append(len(streams)))
    assert (depths, streams) == ([1], [])
