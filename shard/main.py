"""A shard's life. Every shard starts as a spare: torch imported, no device touched, waiting for an assignment."""

import gc
import importlib
from functools import partial

import torch

from shard.cuda.device import naming_gpu_errors
from shard.engine.listener import listen_for, listen_locally
from shard.engine.service import Service
from shard.models.files import WeightFiles
from shard.parallel.plans import Follower, Leader
from shard.startup import build_engine, start
from shard_proto.child import Supervisor
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Report


@torch.inference_mode()
@naming_gpu_errors()
def main(supervisor: Supervisor) -> None:
    progress = supervisor.progress
    while True:
        gc.freeze()  # a full collection would walk all that has been imported, in the middle of a step
        progress.enter(Phase.WAITING)
        if not (order := supervisor.wait_for_order()).preload:
            break
        progress.enter(Phase.IMPORTING)
        importlib.import_module(order.preload)
    assignment = order.assignment
    plan, rendezvous = assignment.plan, assignment.rendezvous
    progress.enter(Phase.CHECKING)
    files = WeightFiles(plan.model.weights, progress)
    runner = start(assignment, files, progress)
    if assignment.rank == 0:
        leader = Leader(runner, len(plan.replicas[assignment.replica].devices), rendezvous, progress)
        is_remote = assignment.HasField("exposure")
        listener = listen_for(assignment.exposure) if is_remote else listen_locally(f"{rendezvous}.router")
        supervisor.report(Report(listening=listener.route))
        service = Service(build_engine(assignment, runner, leader.run), listener.socket, progress)
        serve = partial(service.serve, files.verify)
    else:
        serve = partial(Follower(runner, assignment.rank, rendezvous, progress).serve)
    progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
    serve()
