"""A shard's life. Every shard starts as a spare: torch imported, no device touched, waiting for an assignment."""

from collections.abc import Callable
from typing import NoReturn

import torch

from shard.engine.loop import EngineLoop, Stepper
from shard.engine.router_socket import listen_for, listen_locally
from shard.gpu_errors import naming_gpu_errors
from shard.models.mapped_files import WeightFiles
from shard.runner.followers import Follower, Leader
from shard.runner.runner import Runner
from shard.startup import build_decoder_engine, build_engine, reads_inputs_whole, start, start_encoder
from shard_proto.child import SupervisorLink
from shard_proto.imports import import_for_good
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Assignment, Report


@torch.inference_mode()
@naming_gpu_errors()
def main(supervisor: SupervisorLink) -> None:
    assignment = _wait_as_spare(supervisor)
    progress = supervisor.progress
    progress.enter(Phase.CHECKING)
    files = WeightFiles(assignment.plan.model.weights, progress)
    if reads_inputs_whole(assignment.plan):
        _serve(supervisor, assignment, start_encoder(assignment, files, progress), files, when_idle=lambda: None)
    runner = start(assignment, files, progress)
    if runner.step_memory:
        supervisor.report(Report(step_memory=runner.step_memory))
    if assignment.rank == 0:
        _serve_as_leader(supervisor, assignment, runner, files)
    else:
        _serve_as_follower(supervisor, assignment, runner)


def _wait_as_spare(supervisor: SupervisorLink) -> Assignment:
    """Imports whatever the supervisor says will be needed, until it sends an assignment."""
    while True:
        supervisor.progress.enter(Phase.WAITING)
        order = supervisor.wait_for_order()
        if not order.preload:
            return order.assignment
        supervisor.progress.enter(Phase.IMPORTING)
        import_for_good(order.preload)


def _serve_as_leader(
    supervisor: SupervisorLink, assignment: Assignment, runner: Runner, files: WeightFiles
) -> NoReturn:
    """Rank 0 takes the router's requests, and decides the steps of all ranks."""
    leader = Leader(runner, assignment.rendezvous, supervisor.progress)
    if assignment.plan.model.HasField("pooling"):
        pooling_engine = build_decoder_engine(assignment, runner, leader.run, files)
        _serve(supervisor, assignment, pooling_engine, files, leader.capture_if_due)
    engine = build_engine(assignment, runner, leader.run)

    def when_idle() -> None:
        engine.tidy()
        leader.capture_if_due()

    _serve(supervisor, assignment, engine, files, when_idle)


def _serve(
    supervisor: SupervisorLink,
    assignment: Assignment,
    engine: Stepper,
    files: WeightFiles,
    when_idle: Callable[[], None],
) -> NoReturn:
    if assignment.HasField("remote_access"):
        router_socket = listen_for(assignment.remote_access)
    else:
        router_socket = listen_locally(assignment.rendezvous)
    supervisor.report(Report(listening=router_socket.route))
    loop = EngineLoop(engine, router_socket.socket, supervisor.progress)
    files.verify()  # they may have changed while they were read
    _report_ready(supervisor)
    reads_files = assignment.plan.device == "cpu"  # a GPU has its own copy by now
    loop.serve(files.verify if reads_files else lambda: None, when_idle)


def _serve_as_follower(supervisor: SupervisorLink, assignment: Assignment, runner: Runner) -> NoReturn:
    follower = Follower(runner, assignment.rank, assignment.rendezvous, supervisor.progress)
    _report_ready(supervisor)
    follower.serve()


def _report_ready(supervisor: SupervisorLink) -> None:
    supervisor.progress.enter(Phase.SERVING)
    supervisor.report(Report(ready=True))
