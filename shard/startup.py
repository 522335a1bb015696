"""From an assignment to a model that is ready to run, phase by phase."""

import ctypes
import json
from collections.abc import Callable

import torch

from shard.checkpoint.catalog import read_catalog
from shard.checkpoint.families import read_spec
from shard.checkpoint.split import shares
from shard.engine.batch import Batch, Span
from shard.engine.engine import Engine
from shard.engine.pages import PagePool
from shard.engine.runner import Runner
from shard.engine.sampler import Draw, sample
from shard.engine.scheduler import Scheduler
from shard.models.decoder import Decoder, describe_attention
from shard.models.files import WeightFiles
from shard.models.loader import Loader
from shard.parallel.group import Group
from shard_kernels import proof
from shard_kernels.interface import Settings
from shard_kernels.selection import BACKENDS
from shard_proto.child import Fault
from shard_proto.progress import Phase, Progress
from shard_proto.v1.control_pb2 import Assignment, Plan
from shard_proto.v1.engine_pb2 import Sampling


def start(assignment: Assignment, files: WeightFiles, progress: Progress) -> Runner:
    plan, group = assignment.plan, assignment.plan.replicas[assignment.replica]
    torch.set_num_threads(plan.threads)
    settings = Settings(
        device=torch.device(plan.device),
        dtype=getattr(torch, group.compute_dtype),
        weight_dtype=getattr(torch, group.weight_dtype),
        page_size=BACKENDS[assignment.backend].page_size,
        cpu_isa=assignment.cpu_isa,
        progress_address=ctypes.addressof(progress),
    )
    catalog = read_catalog(read_spec(json.loads(plan.model.config_json)), files.paths)
    spec = catalog.spec
    share = shares(spec, 1)[assignment.rank]

    progress.enter(Phase.SELF_TEST)
    try:
        proof.self_test(
            assignment.backend, settings, describe_attention(spec, share, 1, settings.device), spec.activation
        )
    except proof.SelfTestError as error:
        raise Fault("self_test_failed", str(error)) from None

    backend = proof.create(assignment.backend, settings)
    loader = Loader(catalog, share, files, backend)
    progress.enter(Phase.LOADING, loader.total_bytes)
    runner = Runner(Decoder(spec, share, loader, backend, Group(), plan.max_context), backend, progress)

    progress.enter(Phase.WARMING_UP)
    runner.allocate(-(-group.cache_tokens // settings.page_size))
    if (logits := runner.run(Batch([0, 0], [Span(0, 2, [0])], [1]))) is not None:
        sample(logits, [Draw(Sampling(temperature=1, top_k=2, top_p=1, repetition_penalty=1), [0], 1)])
    return runner


def build_engine(plan: Plan, runner: Runner, run: Callable[[Batch], torch.Tensor | None]) -> Engine:
    pool = PagePool(runner.pages, runner.backend.settings.page_size)
    return Engine(Scheduler(pool, plan.max_batch_size, plan.max_step_tokens), run)
