"""One fork of the helper. It does the router's tasks, and the kernel ends it if one goes over its budget."""

import pickle
import resource
import signal
import socket
import traceback

import psutil

from launcher.router.helpers.messages import LENGTH, OverBudget, Reply, Task, encode
from launcher.router.requests.constraints import compiler_thread
from launcher.router.requests.errors import RequestError
from launcher.router.requests.preparation import Workbench
from launcher.router.requests.prepared import NeedsImages
from launcher.router.requests.served_model import ServedModel
from shard_proto.v1.control_pb2 import Plan

TOO_SLOW_SIGNAL = signal.SIGPROF
OUT_OF_MEMORY = "takes more memory than a third of server.max_request_memory"
_WALL_SECONDS_PER_CPU_SECOND = 30  # a task that takes longer than this is waiting for something that will not come


def serve(connection: socket.socket, models: dict[int, ServedModel]) -> None:
    """Returns when the router closes the connection. `models` are by generation."""
    compiler_thread()  # its stack is large, and must not count against a task
    baseline = _data_bytes()
    incoming = connection.makefile("rb")
    while header := incoming.read(LENGTH.size):
        task: Task = pickle.loads(incoming.read(*LENGTH.unpack(header)))
        if task.generation is not None and task.generation not in models:
            assert task.plan is not None
            before = _data_bytes()
            models[task.generation] = ServedModel(Plan.FromString(task.plan))
            baseline += _data_bytes() - before
        model = None if task.generation is None else models[task.generation]
        for part in _run_within_budget(task, model, baseline):
            connection.sendall(part)
        del task  # its body may be large, and the next one long in coming


def _run_within_budget(task: Task, model: ServedModel | None, baseline: int) -> list[bytes]:
    usual_limits = resource.getrlimit(resource.RLIMIT_DATA)
    _, hard = usual_limits
    wanted = baseline + task.budget.memory_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))
    signal.setitimer(signal.ITIMER_PROF, task.budget.cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, task.budget.cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND)
    try:
        return encode(_run(task, model))
    except MemoryError:
        pass  # the reply is made below, once the traceback has let go of what was allocated
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, usual_limits)
    return encode(Reply(error=OverBudget(OUT_OF_MEMORY)))


def _run(task: Task, model: ServedModel | None) -> Reply:
    try:
        if model is None:
            return Reply(task.work(task.body))
        return Reply(task.work(Workbench(model, task.limits, is_in_helper=True, fetched=task.fetched), task.body))
    except (RequestError, NeedsImages) as error:
        return Reply(error=error)
    except MemoryError:
        raise
    except Exception as error:
        return Reply(error=RuntimeError("".join(traceback.format_exception(error))))
    except BaseException:  # a panic, which is how a library in Rust meets a Python object that could not be allocated
        raise MemoryError from None


def _data_bytes() -> int:
    return int(psutil.Process().memory_info().data)
