"""From an assignment to a model that is ready to run, phase by phase."""

import ctypes
import os
from collections.abc import Callable

import torch

from shard.architecture.cache import cache_bytes_per_token
from shard.batch import Batch, Span, pages_for
from shard.engine.cache_manager import CacheManager
from shard.engine.engine import Engine
from shard.engine.grammar import MaskWorkers
from shard.engine.scheduler import Scheduler
from shard.load_model import load_model
from shard.models.mapped_files import WeightFiles
from shard.parallel.distributed import DistributedGroup
from shard.parallel.group import RankGroup
from shard.runner import cuda_device, cuda_warmup
from shard.runner.cuda_progress import CudaProgressReporter
from shard.runner.progress import ProgressReporter
from shard.runner.runner import Runner
from shard.sampling.row import SamplingRow
from shard.sampling.sampler import sample
from shard_kernels.interface import BackendSettings
from shard_kernels.selection import BACKENDS
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Sampling

_IMAGE_TILES_PER_STEP = {"cpu": 1, "cuda": 4}


def start(assignment: Assignment, files: WeightFiles, progress: Progress) -> Runner:
    progress.enter(Phase.OPENING_DEVICE)
    settings = _open(assignment, progress)
    group = _connect(assignment, settings.device, progress)
    backend, model, tower = load_model(assignment, settings, group, files, progress)
    group.barrier()  # here the supervisor sees which rank is late, which it cannot for collectives queued on a GPU

    progress.enter(Phase.WARMING_UP)
    if settings.device.type == "cuda":
        runner = Runner(model, backend, CudaProgressReporter(progress), progress, tower)
        bytes_per_token = cache_bytes_per_token(model.caches, settings.dtype.itemsize)
        cuda_warmup.warm_up(runner, group, assignment, bytes_per_token)
    else:
        runner = Runner(model, backend, ProgressReporter(progress), progress, tower)
        cache_tokens = assignment.plan.replicas[assignment.replica].cache_tokens
        runner.allocate(pages_for(cache_tokens, settings.page_size))
        _warm_up_cpu(runner)
    return runner


def build_engine(assignment: Assignment, runner: Runner, run: Callable[[Batch], torch.Tensor | None]) -> Engine:
    """`run` runs a batch on all ranks, and `runner` is rank 0's."""
    plan = assignment.plan
    prefix_cache_tokens = plan.replicas[assignment.replica].prefix_cache_tokens
    cache = CacheManager(runner.pages, runner.backend.settings.page_size, prefix_cache_tokens)
    max_tiles = _IMAGE_TILES_PER_STEP[plan.device]
    scheduler = Scheduler(cache, plan.max_batch_size, plan.max_step_tokens, plan.draft_tokens, max_tiles)
    return Engine(scheduler, run, runner.reporter, MaskWorkers(plan.model))


def _open(assignment: Assignment, progress: Progress) -> BackendSettings:
    """Sets up the process for its device, and opens the device."""
    plan = assignment.plan
    replica = plan.replicas[assignment.replica]
    os.environ.update(assignment.environment)
    has_writable_home = os.access(os.path.expanduser("~"), os.W_OK)  # not in a container, for one
    if assignment.scratch_directory and not has_writable_home:  # Triton must write what it compiles
        os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(assignment.scratch_directory, "triton"))
    torch.set_num_threads(plan.threads)
    device = cuda_device.open_device(replica.devices, assignment.rank) if plan.device == "cuda" else torch.device("cpu")
    return BackendSettings(
        device=device,
        dtype=getattr(torch, replica.compute_dtype),
        weight_dtype=getattr(torch, replica.weight_dtype),
        page_size=BACKENDS[assignment.backend].page_size,
        cpu_isa=assignment.cpu_isa,
        triton=replica.triton,
        progress_address=ctypes.addressof(progress),
    )


def _connect(assignment: Assignment, device: torch.device, progress: Progress) -> RankGroup:
    ranks = len(assignment.plan.replicas[assignment.replica].devices)
    if ranks <= 1:
        return RankGroup()
    progress.enter(Phase.CONNECTING)
    return DistributedGroup(assignment.rank, ranks, device, assignment.store_file, progress)


def _warm_up_cpu(runner: Runner) -> None:
    """Runs one small step, so that the first request does not pay for all that is set up on first use."""
    batch = Batch(tokens=[0, 0], spans=[Span(start=0, length=2, pages=[0])], logit_rows=[1])
    logits = runner.run(batch)
    if logits is not None:
        sampling = Sampling(temperature=1, top_k=2, top_p=1, repetition_penalty=1)
        sample(logits, [SamplingRow(sampling, position=0)])
