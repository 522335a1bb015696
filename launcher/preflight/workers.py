"""Checks the workers' commands, and settles which GPUs are theirs."""

import os
import shutil
from collections.abc import Iterator, Sequence

from launcher.config.schema import WorkerConfig
from launcher.errors import StartError
from launcher.host.hardware import Hardware
from launcher.preflight.plan.devices import named_gpus
from shard_proto.v1.control_pb2 import PreflightResult


def check_commands(workers: Sequence[WorkerConfig]) -> None:
    if problems := [problem for worker in workers for problem in _problems(worker)]:
        raise StartError(*problems)


def _problems(worker: WorkerConfig) -> Iterator[str]:
    program, search = worker.command[0], worker.env.get("PATH", os.environ.get("PATH", os.defpath))
    places = os.pathsep.join(os.path.join(worker.cwd, each) for each in search.split(os.pathsep))
    if not os.path.isdir(worker.cwd):
        yield f"worker {worker.name}: its cwd {worker.cwd} is not a folder"
    elif "/" in program and not shutil.which(os.path.join(worker.cwd, program)):
        yield f"worker {worker.name}: {os.path.join(worker.cwd, program)} is missing or not executable"
    elif "/" not in program and not shutil.which(program, path=places):
        hint = "; give each argument its own string" * (" " in program)
        yield f"worker {worker.name}: {program.split()[0]!r} is not on the PATH{hint}"


def pin_gpus(
    workers: Sequence[WorkerConfig], hardware: Hardware, running: PreflightResult, checked: PreflightResult
) -> set[str]:
    """Notes each worker's UUIDs in `checked`, and returns them all. Workers may share a GPU with each other."""
    for worker in workers:
        if worker.gpus is not None:
            gpus = named_gpus(worker.gpus, hardware, f"worker {worker.name}") if worker.gpus else []
            checked.worker_gpus[worker.name].devices.extend(gpu.uuid for gpu in gpus)
    taken = {uuid for group in checked.worker_gpus.values() for uuid in group.devices}
    if moved := taken & {uuid for group in running.plan.replicas for uuid in group.devices}:
        raise StartError(f"only a restart can move {', '.join(sorted(moved))} from the shards to a worker")
    return taken
