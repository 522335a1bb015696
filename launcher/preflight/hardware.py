"""Takes stock of this machine."""

import importlib.util
import os
import platform
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from launcher.host import cpu, nvml
from launcher.host.cgroup import Cgroups
from launcher.host.hardware import Hardware
from launcher.preflight import torch_build
from launcher.preflight.ask_python import Helper
from shard_kernels.cpu.isa import current_builds


def probe(given: dict[str, Any], helper: Helper, *, for_shards: bool = True) -> Hardware:
    """`given` holds facts about another machine, which stand in for this one's."""
    facts = _host() | torch_build.versions() | ({} if "gpus" in given else _gpus()) | given
    if given.get("torch_cuda") and "triton" not in given:
        facts["triton"] = True  # every CUDA build of torch brings it
    if (
        for_shards
        and facts.get("gpus")
        and facts["torch_cuda"]
        and not {"torch_arch_list", "torch_cuda"} & given.keys()
    ):
        facts["torch_arch_list"] = torch_build.architectures(helper)
    return Hardware.model_validate(facts)


def _host() -> dict[str, Any]:
    cgroups, memory, (model, flags) = Cgroups(), psutil.virtual_memory(), cpu.describe()
    compiler, shm_free = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"), None
    with suppress(OSError):
        shm_free = shutil.disk_usage("/dev/shm").free
    return {
        "machine": platform.machine(),
        "cpu_model": model,
        "cpu_flags": flags,
        "cpu_cores": cpu.usable_cores(cgroups),
        "cpu_builds": current_builds(),
        "host_memory": memory.total,
        "host_memory_available": memory.available,
        "cgroup_memory_limit": cgroups.memory_limit(),
        "shm_free": shm_free,
        "c_compiler": bool(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists(),
        "mps_daemon": os.path.exists(Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control")),
        "triton": importlib.util.find_spec("triton") is not None,
    }


def _gpus() -> dict[str, Any]:
    facts: dict[str, Any] = {"cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES")}
    try:
        if facts["cuda_visible_devices"] != "" and nvml.start():
            facts |= {"driver_version": nvml.driver_version(), "gpus": nvml.inventory()}
    except nvml.DriverError as error:
        facts["driver_error"] = str(error)
    return facts
