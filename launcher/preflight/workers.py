"""Checks the workers' commands, and settles which GPUs are theirs."""

import os
import shutil
from collections.abc import Sequence

from launcher.config.schema import WorkerConfig
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.plan.devices import named_gpus
from shard_proto.v1.control_pb2 import PreflightResult


def check_commands(workers: Sequence[WorkerConfig]) -> None:
    problems = []
    for worker in workers:
        if problem := _command_problem(worker):
            problems.append(f"worker {worker.name}: {problem}")
    if problems:
        raise StartError(*problems)


def _command_problem(worker: WorkerConfig) -> str | None:
    if not os.path.isdir(worker.cwd):
        return f"its cwd {worker.cwd} is not a folder"
    program = worker.command[0]
    if "/" in program:
        path = os.path.join(worker.cwd, program)
        return None if shutil.which(path) else f"{path} is missing or not executable"
    if shutil.which(program, path=_search_path(worker)):
        return None
    problem = f"{program.split()[0]!r} is not on the PATH"
    if " " in program:
        problem += "; give each argument its own string"
    return problem


def _search_path(worker: WorkerConfig) -> str:
    """The worker's PATH, with each relative entry as the worker will see it from its cwd."""
    inherited = os.environ.get("PATH", os.defpath)
    entries = worker.env.get("PATH", inherited).split(os.pathsep)
    return os.pathsep.join(os.path.join(worker.cwd, entry) for entry in entries)


def pin_gpus(
    workers: Sequence[WorkerConfig], hardware: Hardware, running: PreflightResult, result: PreflightResult
) -> set[str]:
    """Notes each worker's GPU UUIDs in `result`, and returns them all. Workers may share a GPU with each other."""
    taken: set[str] = set()
    for worker in workers:
        if worker.gpus is None:
            continue
        # An empty list gets an entry too, which hides every GPU from that worker.
        gpus = named_gpus(worker.gpus, hardware, f"worker {worker.name}") if worker.gpus else []
        uuids = [gpu.uuid for gpu in gpus]
        result.worker_gpus[worker.name].devices.extend(uuids)
        taken.update(uuids)
    used_by_shards = {uuid for model in running.models for replica in model.plan.replicas for uuid in replica.devices}
    if moved := taken & used_by_shards:
        raise StartError(f"only a restart can move {', '.join(sorted(moved))} from the shards to a worker")
    return taken
