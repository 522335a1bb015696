"""A shard's life. Every shard starts as a spare: torch imported, no device touched, waiting for an assignment."""

import gc
import importlib
from functools import partial

import torch

from shard.engine.loop import EngineLoop
from shard.engine.router_socket import listen_for, listen_locally
from shard.models.mapped_files import WeightFiles
from shard.runner.cuda_device import naming_gpu_errors
from shard.runner.followers import Follower, Leader
from shard.startup import build_engine, start
from shard_proto.child import SupervisorLink
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Report


@torch.inference_mode()
@naming_gpu_errors()
def main(supervisor: SupervisorLink) -> None:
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
        is_remote = assignment.HasField("remote_access")
        listener = listen_for(assignment.remote_access) if is_remote else listen_locally(f"{rendezvous}.router")
        supervisor.report(Report(listening=listener.route))
        service = EngineLoop(build_engine(assignment, runner, leader.run), listener.socket, progress)
        serve = partial(service.serve, files.verify)
    else:
        serve = partial(Follower(runner, assignment.rank, rendezvous, progress).serve)
    progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
    serve()
