"""Measures the memory of the costliest steps, gives the cache what that leaves, and sees to the decode graphs.

A replica's first start does all of it. A restart takes over the measurement, and leaves its graphs for later.
"""

import logging

import psutil
import torch

from shard.architecture.cache import CacheSize
from shard.architecture.gpu_overheads import CUDA_CONTEXT, NCCL_BUFFERS
from shard.batch import Batch, most_drafted_tokens, pages_for
from shard.runner.cuda_graphs import DecodeGraphs, cuda_recorder
from shard.runner.runner import Runner
from shard.sampling.sampler import Sampler
from shard.sampling.state import SamplingRow, SamplingState
from shard_kernels.page_table import Span
from shard_kernels.paged import PagedBackend
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.v1.control_pb2 import Assignment, Plan, ReplicaPlan, StepMemory
from shard_proto.v1.engine_pb2 import Sampling

log = logging.getLogger(__name__)

# The memory that is set aside for the graphs: a fixed amount, and more for each logit of a full batch.
_GRAPH_BYTES = 256 << 20
_GRAPH_BYTES_PER_LOGIT = 12
_ROWS_AT_THE_END_OF_THE_CONTEXT = 256  # no back end takes more memory for a longer chunk
_COSTLIEST_SAMPLING = Sampling(temperature=1, top_k=50, top_p=0.9, repetition_penalty=1.1, logprobs=20)


def warm_up(runner: Runner, assignment: Assignment) -> StepMemory:
    """Returns the measurement, for a later restart."""
    plan = assignment.plan
    backend = runner.backend
    is_restart = assignment.HasField("step_memory")
    torch.cuda.empty_cache()
    replica = plan.replicas[assignment.replica]
    free, total = _free_and_total_bytes(replica)
    memory = assignment.step_memory if is_restart else _measure(runner, assignment, free)
    room = free - memory.kept - memory.transient
    room -= sum(adapter.size for adapter in plan.model.requests.adapters) // len(replica.devices)

    if plan.cuda_graphs and isinstance(backend, PagedBackend) and not runner.model.keeps_own_cache:
        runner.graphs = DecodeGraphs(runner, backend, cuda_recorder())
        room -= _GRAPH_BYTES + _GRAPH_BYTES_PER_LOGIT * runner.seats * plan.model.vocab_size
    reserve = int(total * (1 - plan.gpu_memory_fraction))
    cache_tokens = _size_cache(runner, assignment, room, reserve)
    runner.allocate(runner.size_for(cache_tokens))
    # Adapters that a reload adds get half of what is left free. On a shared card, that is this shard's part of it.
    left_free = room - runner.layout.bytes_for(cache_tokens) + (reserve // 4 if replica.claim_bytes else 0)
    runner.adapters.spare_on_a_gpu = max(0, left_free // 2)
    # The allocator keeps what is freed, so this claims the memory of a step before another tenant does.
    torch.empty(memory.transient, dtype=torch.uint8, device=backend.settings.device)

    while runner.graphs and runner.graphs.missing_sizes and not is_restart:
        runner.graphs.capture_next()
    if assignment.rank == 0:
        tokens = runner.size.pages * backend.settings.page_size
        log.info("GPU cache sized", extra={"tokens": tokens, "cuda_graphs": bool(runner.graphs)})
    return memory


def _free_and_total_bytes(replica: ReplicaPlan) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info()
    if replica.claim_bytes:
        # Other models load and unload on this card, so what is free on it says nothing. The shard counts its own.
        besides_tensors = CUDA_CONTEXT + (NCCL_BUFFERS if len(replica.devices) > 1 else 0)
        return replica.memory_budget - besides_tensors - torch.cuda.memory_reserved(), total
    if torch.cuda.get_device_properties().is_integrated:  # CUDA counts the page cache that the load filled as used
        free = psutil.virtual_memory().available
    return free, total


def _measure(runner: Runner, assignment: Assignment, free_before: int) -> StepMemory:
    # With fewer window pages than pages, a step has the metadata of both tables.
    runner.allocate(CacheSize(pages=2 if runner.layout.window else 1, window_pages=1, states=0))
    torch.cuda.reset_peak_memory_stats()
    replica = assignment.plan.replicas[assignment.replica]
    _run_worst_cases(runner, assignment.plan, replica.cache_tokens)
    torch.cuda.empty_cache()
    free_after, _ = _free_and_total_bytes(replica)
    transient = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return StepMemory(kept=max(0, free_before - free_after), transient=transient)


def _size_cache(runner: Runner, assignment: Assignment, room: int, reserve: int) -> int:
    """How many tokens the cache is to hold, which is the same on all ranks. `reserve` is what should stay free."""

    def tokens_that_fit(left_free: int) -> int:
        return runner.group.minimum(runner.layout.tokens_in(room - left_free))

    plan = assignment.plan
    replica = plan.replicas[assignment.replica]
    # The plan promised this context on an estimate. Up to three quarters of the reserve may be used to fit it, or one
    # quarter by a shard that shares its card. The room of such a shard is already without the reserve.
    affordable = tokens_that_fit(0 if replica.claim_bytes else reserve)
    at_most = tokens_that_fit(-(reserve // 4) if replica.claim_bytes else reserve // 4)
    if replica.cache_is_fixed:
        tokens = replica.cache_tokens
    else:
        tokens = max(plan.max_context, int(affordable * assignment.cache_scale))
    if at_most < tokens:
        raise Fault(
            Cause.GPU_OOM, f"after the weights, the GPU has room to cache {at_most} tokens, but {tokens} are needed"
        )
    return tokens


def _run_worst_cases(runner: Runner, plan: Plan, cache_tokens: int) -> None:
    """Runs the largest prefill and the widest decode that the planned cache could hold. Every page is page 0."""
    sampler = Sampler(runner.backend, runner.seats, most_drafted_tokens(plan.draft_tokens))
    page_size = runner.backend.settings.page_size

    def span(end: int, length: int) -> Span:
        if runner.model.keeps_own_cache:  # which cannot skip to a position
            end = length
        return Span(end - length, length, [0] * pages_for(end, page_size))

    # One prompt has reached the end of the context, and others have just begun.
    context = plan.max_context
    beside_it = min(cache_tokens - context, (runner.seats - 1) * context)
    fresh_rows = max(0, min(beside_it, plan.max_step_tokens - min(context, _ROWS_AT_THE_END_OF_THE_CONTEXT)))
    prefill = [span(context, min(context, plan.max_step_tokens - fresh_rows))]
    for start in range(0, fresh_rows, context):
        length = min(context, fresh_rows - start)
        prefill.append(span(length, length))
    _run_with_most_logits(runner, sampler, prefill)

    sequences = min(runner.seats, cache_tokens)
    _run_with_most_logits(runner, sampler, [span(min(context, cache_tokens // sequences), 1)] * sequences)


def _run_with_most_logits(runner: Runner, sampler: Sampler, spans: list[Span]) -> None:
    """A step has at most a full batch of sampled rows, and as many rows again that score prompts."""
    rows = sum(span.length for span in spans)
    sampled_rows = min(rows, runner.seats)
    logit_rows = range(min(rows, 2 * sampled_rows))
    images = [runner.tower.blank()] if runner.tower else []
    batch = Batch.of([0] * rows, spans, logit_rows, images)
    logits = runner.run(batch._replace(state_slots=[runner.scratch_state] * len(spans)))
    if logits is not None:
        costliest = SamplingRow(SamplingState(_COSTLIEST_SAMPLING, tokens=[0], prompt_length=1))
        sampler.sample(logits[:sampled_rows], [costliest] * sampled_rows)
    runner.reporter.wait()
    for seat in range(len(spans)):
        runner.model.release(seat)
