"""A shard's life. Every shard starts as a spare: torch imported, no device touched, waiting for an assignment."""

import gc

import torch

from shard.engine.service import Service
from shard.models.files import WeightFiles
from shard.startup import build_engine, start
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
    runner = start(assignment, files, progress)
    engine = build_engine(plan, runner, runner.run)
    service = Service(engine, assignment.endpoint, progress)
    progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
    service.serve(files.verify)
