"""A shard's life. Every shard starts as a spare: torch imported, no device touched, waiting for an assignment."""

import gc

import torch

from shard.engine.engine import Engine
from shard.engine.pages import PagePool
from shard.engine.scheduler import Scheduler
from shard.engine.service import Service
from shard.models.files import WeightFiles
from shard.startup import start
from shard_kernels.selection import BACKENDS
from shard_proto.child import Supervisor
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Report


@torch.inference_mode()
def main(supervisor: Supervisor) -> None:
    progress = supervisor.progress
    gc.freeze()  # a full collection would walk all that torch imported, in the middle of a step
    progress.enter(Phase.WAITING)
    assignment = supervisor.wait_for_order().assignment
    plan = assignment.plan
    progress.enter(Phase.CHECKING)
    files = WeightFiles(plan.model.weights, progress)
    runner, pages = start(assignment, files, progress)
    pool = PagePool(pages, BACKENDS[assignment.backend].page_size)
    engine = Engine(Scheduler(pool, plan.max_batch_size, plan.max_step_tokens), runner.run)
    service = Service(engine, assignment.endpoint, progress)
    progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
    service.serve(files.verify)
