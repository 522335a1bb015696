"""Runs the worst case once, gives the cache the memory that this leaves, and captures the decode graphs."""

import logging

import psutil
import torch

from shard.batch import Batch, Span, pages_for
from shard.parallel.group import RankGroup
from shard.runner.cuda_graphs import DecodeGraphs, cuda_recorder
from shard.runner.runner import Runner
from shard.sampling.counts import TokenCounts
from shard.sampling.row import SamplingRow
from shard.sampling.sampler import sample
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.v1.control_pb2 import Assignment, Plan
from shard_proto.v1.engine_pb2 import Sampling

log = logging.getLogger(__name__)

# The memory that is set aside for the graphs: a fixed amount, and more for each logit of a full batch.
_GRAPH_BYTES = 256 << 20
_GRAPH_BYTES_PER_LOGIT = 12
_COSTLIEST_ROW = SamplingRow(
    Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=20), position=0, counts=TokenCounts([0])
)


def warm_up(runner: Runner, group: RankGroup, assignment: Assignment, bytes_per_token: int) -> None:
    plan = assignment.plan
    page_size = runner.backend.settings.page_size
    use_graphs = plan.cuda_graphs and runner.backend.replayable

    room, total = _measure_room(runner, plan)
    if use_graphs:
        room -= _GRAPH_BYTES + _GRAPH_BYTES_PER_LOGIT * plan.max_batch_size * plan.model.vocab_size
    reserve = int(total * (1 - plan.gpu_memory_fraction))
    cache_tokens = _size_cache(group, assignment, room, reserve, bytes_per_token)
    runner.allocate(pages_for(cache_tokens, page_size))

    if use_graphs:
        runner.graphs = _capture_graphs(runner, group, plan)
    _run_worst_cases(runner, plan)  # again, so that the allocator claims that memory before another tenant does
    if assignment.rank == 0:
        log.info("GPU cache sized", extra={"tokens": runner.pages * page_size, "cuda_graphs": bool(runner.graphs)})


def _measure_room(runner: Runner, plan: Plan) -> tuple[int, int]:
    """The bytes that stay free during the costliest step, and the bytes that the card has in all."""
    runner.allocate(1)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _run_worst_cases(runner, plan)
    torch.cuda.empty_cache()
    transient = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    if torch.cuda.get_device_properties().is_integrated:  # CUDA counts the page cache that the load filled as used
        free = psutil.virtual_memory().available
    return free - transient, total


def _size_cache(group: RankGroup, assignment: Assignment, room: int, reserve: int, bytes_per_token: int) -> int:
    """How many tokens the cache is to hold, which is the same on all ranks. `reserve` is what should stay free."""

    def tokens_that_fit(left_free: int) -> int:
        return group.minimum(max(0, room - left_free) // bytes_per_token)

    plan = assignment.plan
    replica = plan.replicas[assignment.replica]
    affordable = tokens_that_fit(reserve)
    if replica.cache_is_fixed:
        tokens = replica.cache_tokens
    else:
        tokens = max(plan.max_context, int(affordable * assignment.cache_scale))

    # The plan promised this context on an estimate. Up to three quarters of the reserve may be used to fit it.
    at_most = tokens_that_fit(reserve // 4)
    if at_most < tokens:
        raise Fault(
            Cause.GPU_OOM, f"after the weights, the GPU has room to cache {at_most} tokens, but {tokens} are needed"
        )
    return tokens


def _widest_batch(plan: Plan) -> int:
    return min(plan.max_batch_size, plan.max_step_tokens)


def _run_worst_cases(runner: Runner, plan: Plan) -> None:
    """Runs the longest prefill and the widest decode, both at the end of the context. Every page is page 0."""
    context = plan.max_context
    pages = [0] * pages_for(context, runner.backend.settings.page_size)

    whole_contexts, rest = divmod(plan.max_step_tokens, context)
    prefill = [Span(0, context, pages)] * whole_contexts
    if rest:
        prefill.append(Span(context - rest, rest, pages))
    _run_with_most_logits(runner, plan, prefill)

    decode = [Span(context - 1, 1, pages)] * _widest_batch(plan)
    _run_with_most_logits(runner, plan, decode)


def _run_with_most_logits(runner: Runner, plan: Plan, spans: list[Span]) -> None:
    """A step has at most a full batch of sampled rows, and as many rows again that score prompts."""
    rows = sum(span.length for span in spans)
    sampled_rows = min(rows, _widest_batch(plan))
    logit_rows = range(min(rows, 2 * sampled_rows))
    images = [runner.tower.blank()] if runner.tower else []
    logits = runner.run(Batch([0] * rows, spans, logit_rows, images))
    runner.reporter.wait()  # first, because sampling may block on the device without reporting progress
    if logits is not None:
        sample(logits[:sampled_rows], [_COSTLIEST_ROW] * sampled_rows)
    runner.reporter.wait()


def _capture_graphs(runner: Runner, group: RankGroup, plan: Plan) -> DecodeGraphs | None:
    """Returns None if any rank fails to capture any graph, since either all ranks replay or none does."""
    graphs = DecodeGraphs(runner.model, runner.backend, _widest_batch(plan), plan.max_context, runner.scratch_page)
    record = cuda_recorder()
    for size in reversed(graphs.sizes):
        capture = graphs.prepare(size)
        captured = True
        try:
            capture(record)
        except (RuntimeError, Fault) as error:
            captured = False
            log.warning("CUDA graph capture failed; decoding will be slower", extra={"error": str(error)})
        if not group.minimum(int(captured)):
            return None
        runner.reporter.wait()
    return graphs
