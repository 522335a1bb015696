"""From an assignment to a model that is ready to run, phase by phase."""

import ctypes
import json
import os
from collections.abc import Callable

import torch

from shard.checkpoint.catalog import read_catalog
from shard.checkpoint.families import is_native, read_spec
from shard.checkpoint.split import shares
from shard.cuda import device as cuda
from shard.cuda.pacer import CudaPacer
from shard.cuda.warmup import warm_up
from shard.engine.batch import Batch, Span
from shard.engine.engine import Engine
from shard.engine.grammar import Compiler
from shard.engine.pacer import Pacer
from shard.engine.pages import PagePool
from shard.engine.runner import Runner
from shard.engine.sampler import Draw, sample
from shard.engine.scheduler import Scheduler
from shard.models.decoder import Decoder, describe_attention
from shard.models.files import WeightFiles
from shard.models.loader import Loader
from shard.models.model import Model
from shard.parallel.distributed import DistributedGroup
from shard.parallel.group import Group
from shard_kernels import proof
from shard_kernels.interface import Attention, Settings
from shard_kernels.selection import BACKENDS
from shard_proto.child import Fault
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Sampling

_STEP_TILES = {"cpu": 1, "cuda": 4}


def start(assignment: Assignment, files: WeightFiles, progress: Progress) -> Runner:
    plan, planned = assignment.plan, assignment.plan.replicas[assignment.replica]
    progress.enter(Phase.OPENING_DEVICE)
    settings, group = _open(assignment, progress), Group()
    if (ranks := len(planned.devices)) > 1:
        progress.enter(Phase.CONNECTING)
        group = DistributedGroup(assignment.rank, ranks, settings.device, assignment.rendezvous, progress)

    progress.enter(Phase.SELF_TEST)
    backend, config = proof.create(assignment.backend, settings), json.loads(plan.model.config_json)

    def prove(attention: Attention, activation: str) -> None:
        try:
            proof.self_test(assignment.backend, settings, attention, activation, int8=plan.quantize == "int8")
        except proof.SelfTestError as error:
            raise Fault("self_test_failed", str(error)) from None

    model: Model
    tower = None
    if is_native(config):
        catalog = read_catalog(read_spec(config), files.paths)
        share = shares(catalog.spec, ranks)[assignment.rank]
        prove(describe_attention(catalog.spec, share, 1, settings.device), catalog.spec.activation)
        loader = Loader(catalog, share, files, backend, int8=plan.quantize == "int8")
        if catalog.spec.vision:
            progress.enter(Phase.IMPORTING)
            from shard.vision.tower import Tower  # importing transformers takes seconds

        progress.enter(Phase.LOADING, loader.total_bytes)
        if catalog.spec.vision:
            tower = Tower(catalog.spec, catalog.spec.vision, plan.model.vision, share, loader, backend, group)
        model = Decoder(catalog.spec, share, loader, backend, group, plan.max_context)
    else:
        progress.enter(Phase.IMPORTING)
        from shard.foreign.model import load

        model = load(config, files, backend, progress, prove)
    group.least(0)  # here the supervisor sees who waits for whom, as it could not inside a GPU's queue

    progress.enter(Phase.WARMING_UP)
    if settings.device.type == "cuda":
        runner = Runner(model, backend, CudaPacer(progress), progress, tower)
        warm_up(runner, group, assignment, model.cache_elements * settings.dtype.itemsize)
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


def _open(assignment: Assignment, progress: Progress) -> Settings:
    plan, planned = assignment.plan, assignment.plan.replicas[assignment.replica]
    os.environ.update(assignment.environment)
    if not os.access(os.path.expanduser("~"), os.W_OK):  # as in a container; Triton must write what it compiles
        os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.path.dirname(assignment.rendezvous), "triton"))
    torch.set_num_threads(plan.threads)
    return Settings(
        device=cuda.open_device(planned.devices, assignment.rank) if plan.device == "cuda" else torch.device("cpu"),
        dtype=getattr(torch, planned.compute_dtype),
        weight_dtype=getattr(torch, planned.weight_dtype),
        page_size=BACKENDS[assignment.backend].page_size,
        cpu_isa=assignment.cpu_isa,
        triton=planned.triton,
        progress_address=ctypes.addressof(progress),
    )
