"""From an assignment to a model that is ready to run, phase by phase."""

import ctypes
import os
from collections.abc import Callable

import torch

from shard.architecture.cache import cache_bytes_per_token
from shard.batch import Batch, Span
from shard.engine.engine import Engine
from shard.engine.grammar import Compiler
from shard.engine.pages import PagePool
from shard.engine.sampler import Draw, sample
from shard.engine.scheduler import Scheduler
from shard.load_model import load_model
from shard.models.mapped_files import WeightFiles
from shard.parallel.distributed import DistributedGroup
from shard.parallel.group import RankGroup
from shard.runner import cuda_device as cuda
from shard.runner.cuda_progress import CudaPacer
from shard.runner.cuda_warmup import warm_up
from shard.runner.progress import Pacer
from shard.runner.runner import Runner
from shard_kernels.interface import BackendSettings
from shard_kernels.selection import BACKENDS
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Sampling

_STEP_TILES = {"cpu": 1, "cuda": 4}


def start(assignment: Assignment, files: WeightFiles, progress: Progress) -> Runner:
    planned = assignment.plan.replicas[assignment.replica]
    progress.enter(Phase.OPENING_DEVICE)
    settings, group = _open(assignment, progress), RankGroup()
    if (ranks := len(planned.devices)) > 1:
        progress.enter(Phase.CONNECTING)
        group = DistributedGroup(assignment.rank, ranks, settings.device, assignment.rendezvous, progress)

    backend, model, tower = load_model(assignment, settings, group, files, progress)
    group.least(0)  # here the supervisor sees who waits for whom, as it could not inside a GPU's queue

    progress.enter(Phase.WARMING_UP)
    if settings.device.type == "cuda":
        runner = Runner(model, backend, CudaPacer(progress), progress, tower)
        warm_up(runner, group, assignment, cache_bytes_per_token(model.caches, settings.dtype.itemsize))
    else:
        runner = Runner(model, backend, Pacer(progress), progress, tower)
        runner.allocate(-(-planned.cache_tokens // settings.page_size))
        if (logits := runner.run(Batch([0, 0], [Span(0, 2, [0])], [1]))) is not None:
            sample(logits, [Draw(Sampling(temperature=1, top_k=2, top_p=1, repetition_penalty=1), [0], 1)])
    return runner


def build_engine(assignment: Assignment, runner: Runner, run: Callable[[Batch], torch.Tensor | None]) -> Engine:
    plan, page_size = assignment.plan, runner.backend.settings.page_size
    pool = PagePool(runner.pages, page_size, plan.replicas[assignment.replica].prefix_cache_tokens // page_size)
    scheduler = Scheduler(pool, plan.max_batch_size, plan.max_step_tokens, plan.draft_tokens, _STEP_TILES[plan.device])
    return Engine(scheduler, run, Compiler(plan.model))


def _open(assignment: Assignment, progress: Progress) -> BackendSettings:
    plan, planned = assignment.plan, assignment.plan.replicas[assignment.replica]
    os.environ.update(assignment.environment)
    if not os.access(os.path.expanduser("~"), os.W_OK):  # as in a container; Triton must write what it compiles
        os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.path.dirname(assignment.rendezvous), "triton"))
    torch.set_num_threads(plan.threads)
    return BackendSettings(
        device=cuda.open_device(planned.devices, assignment.rank) if plan.device == "cuda" else torch.device("cpu"),
        dtype=getattr(torch, planned.compute_dtype),
        weight_dtype=getattr(torch, planned.weight_dtype),
        page_size=BACKENDS[assignment.backend].page_size,
        cpu_isa=assignment.cpu_isa,
        triton=planned.triton,
        progress_address=ctypes.addressof(progress),
    )
