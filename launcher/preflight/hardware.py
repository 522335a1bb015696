"""Detects this machine's CPU, memory and GPUs, and what the installed torch can do with them."""

import os
import platform
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import psutil

from launcher.host import cpu, nvml
from launcher.host.cgroup import Cgroups
from launcher.host.hardware import Hardware
from launcher.preflight import torch_build
from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.extras import is_installed
from shard_kernels.cpu.isa import current_builds


def detect_hardware(given: dict[str, Any], interpreter: ChildInterpreter, *, for_shards: bool = True) -> Hardware:
    """`given` holds facts about another machine, which stand in for this one's."""
    facts = _host_facts() | torch_build.versions()
    if "gpus" not in given:
        facts |= _gpu_facts()
    facts |= given
    if given.get("torch_cuda") and "triton" not in given:
        facts["triton"] = True  # Every CUDA build of torch brings it.
    may_use_gpus = for_shards and facts.get("gpus") and facts["torch_cuda"]
    describes_another_torch = "torch_cuda" in given or "torch_arch_list" in given
    if may_use_gpus and not describes_another_torch:
        facts["torch_arch_list"] = torch_build.architectures(interpreter)
    return Hardware.model_validate(facts)


def _host_facts() -> dict[str, Any]:
    cgroups = Cgroups()
    memory = psutil.virtual_memory()
    cpu_model, cpu_flags = cpu.describe()
    return {
        "machine": platform.machine(),
        "cpu_model": cpu_model,
        "cpu_flags": cpu_flags,
        "cpu_cores": cpu.usable_cores(cgroups),
        "cpu_builds": current_builds(),
        "host_memory": memory.total,
        "host_memory_available": memory.available,
        "cgroup_memory_limit": cgroups.memory_limit(),
        "shm_free": _free_shared_memory(),
        "c_compiler": _can_compile_extensions(),
        "mps_daemon": _has_mps_daemon(),
        "triton": is_installed("triton"),
    }


def _free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return None


def _can_compile_extensions() -> bool:
    """Triton builds a Python extension when it first runs."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    python_header = Path(sysconfig.get_path("include"), "Python.h")
    return bool(compiler) and python_header.exists()


def _has_mps_daemon() -> bool:
    pipe_directory = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    return os.path.exists(os.path.join(pipe_directory, "control"))


def _gpu_facts() -> dict[str, Any]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    facts: dict[str, Any] = {"cuda_visible_devices": visible_devices}
    if visible_devices == "":
        return facts
    try:
        if nvml.start():
            facts |= {"driver_version": nvml.driver_version(), "gpus": nvml.inventory()}
    except nvml.DriverError as error:
        facts["driver_error"] = str(error)
    return facts
