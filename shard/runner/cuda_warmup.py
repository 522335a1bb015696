"""Runs the worst case once, gives the cache the memory that this leaves, and records the decode graphs."""

import logging

import psutil
import torch

from shard.batch import Batch, Span
from shard.engine.sampler import Draw, sample
from shard.parallel.group import RankGroup
from shard.runner.cuda_graphs import DecodeGraphs, cuda_recorder
from shard.runner.runner import Runner
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.v1.control_pb2 import Assignment, Plan
from shard_proto.v1.engine_pb2 import Sampling

log = logging.getLogger(__name__)
_GRAPH_ALLOWANCE = 256 << 20
_COSTLIEST = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=20)


def warm_up(runner: Runner, group: RankGroup, assignment: Assignment, bytes_per_token: int) -> None:
    plan, planned = assignment.plan, assignment.plan.replicas[assignment.replica]
    page_size = runner.backend.settings.page_size
    graphs = plan.cuda_graphs and runner.backend.replayable
    runner.allocate(1)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _run_worst_cases(runner, plan)
    torch.cuda.empty_cache()
    transient = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    for_graphs = graphs * (_GRAPH_ALLOWANCE + 12 * plan.max_batch_size * plan.model.vocab_size)
    if torch.cuda.get_device_properties().is_integrated:  # CUDA counts the page cache that the load filled as used
        free = psutil.virtual_memory().available
    room, reserve = free - transient - for_graphs, int(total * (1 - plan.gpu_memory_fraction))

    affordable = group.least(max(0, room - reserve) // bytes_per_token)
    tokens = (
        planned.cache_tokens
        if planned.cache_is_fixed
        else max(plan.max_context, int(affordable * assignment.cache_scale))
    )
    # The plan promised this context on an estimate. Keeping the promise is worth most of the reserve.
    if (most := group.least(max(0, room - reserve // 4) // bytes_per_token)) < tokens:
        raise Fault(
            Cause.GPU_OOM, f"after the weights, the GPU has room to cache {most} tokens, but {tokens} are needed"
        )
    runner.allocate(-(-tokens // page_size))
    if graphs:
        runner.graphs = _record_graphs(runner, group, plan)
    _run_worst_cases(runner, plan)  # again, so that the allocator claims that memory before another tenant does
    if assignment.rank == 0:
        log.info("GPU cache sized", extra={"tokens": runner.pages * page_size, "cuda_graphs": bool(runner.graphs)})


def _run_worst_cases(runner: Runner, plan: Plan) -> None:
    """The longest prefill and the widest decode, at the end of the context. Every page is page 0."""
    page_size, context = runner.backend.settings.page_size, plan.max_context

    def ending(length: int) -> Span:
        return Span(context - length, length, [0] * -(-context // page_size))

    whole, rest = divmod(plan.max_step_tokens, context)
    width = min(plan.max_batch_size, plan.max_step_tokens)
    for spans in ([ending(context)] * whole + [ending(rest)] * bool(rest), [ending(1)] * width):
        rows = sum(span.length for span in spans)
        images = [runner.tower.blank()] if runner.tower else []
        if (logits := runner.run(Batch([0] * rows, spans, range(min(rows, 2 * width)), images))) is not None:
            sample(logits[:width], [Draw(_COSTLIEST, [0], 1)] * min(rows, width))  # the others score prompts
        runner.pacer.wait()


def _record_graphs(runner: Runner, group: RankGroup, plan: Plan) -> DecodeGraphs | None:
    width = min(plan.max_batch_size, plan.max_step_tokens)
    graphs, record = DecodeGraphs(runner.model, runner.backend, width, plan.max_context, runner.pages), cuda_recorder()
    for size in reversed(graphs.sizes):
        capture, recorded = graphs.prepare(size), True
        try:
            capture(record)
        except (RuntimeError, Fault) as error:
            recorded = False
            log.warning("CUDA graph capture failed; decoding will be slower", extra={"error": str(error)})
        if not group.least(recorded):  # all ranks replay, or none
            return None
        runner.pacer.wait()
    return graphs
