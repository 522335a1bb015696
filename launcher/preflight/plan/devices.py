"""Decides between CPU and GPUs, and which GPUs are usable. It needs no model, so it can run before a download."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.config.schema import ShardsConfig
from launcher.errors import StartError
from launcher.host import builds
from launcher.host.hardware import Gpu, Hardware

_OR_CPU = 'To serve on the CPU, set shards.device = "cpu"'
_HIDES_EVERY_GPU = ("", "-1", "none", "void", "nodevfiles")  # These are values of CUDA_VISIBLE_DEVICES.


class Devices(NamedTuple):
    gpus: list[Gpu]  # With none, the model runs on the CPU.
    warnings: list[str]


def choose_devices(config: ShardsConfig, hardware: Hardware, taken: Collection[str] = ()) -> Devices:
    """`taken` are the workers' GPUs. A GPU that is present and cannot serve is an error, never a reason for the CPU."""
    if config.device == "cpu":
        return Devices([], [])
    if hardware.driver_error:
        raise StartError(f"this machine has an NVIDIA GPU that cannot be used: {hardware.driver_error}. {_OR_CPU}")
    gpus = _gpus_for_shards(config, hardware, taken)
    if not gpus:
        if config.device == "cuda":
            hidden = "" if hardware.cuda_visible_devices is None else " (CUDA_VISIBLE_DEVICES is set)"
            raise StartError(f"shards.device is cuda, but no NVIDIA GPU is visible{hidden}; Docker needs --gpus all")
        return Devices([], [])
    problem = _torch_build_problem(hardware, gpus)
    if problem:
        raise StartError(f"{problem}. {_torch_build_advice(hardware, gpus)}. {_OR_CPU}")
    return _without_unusable_gpus(config, hardware, gpus)


def named_gpus(names: Sequence[str], hardware: Hardware, by: str) -> list[Gpu]:
    """The visible GPUs with these indices or UUIDs, each once. `by` is who named them, for the error."""
    visible = _visible_gpus(hardware)
    found: dict[str, Gpu] = {}
    unknown = []
    for name in dict.fromkeys(names):
        gpu = _find_gpu(name, visible)
        if gpu:
            found[gpu.uuid] = gpu
        else:
            unknown.append(name)
    if unknown:
        known = ", ".join(f"{index}: {gpu}" for index, gpu in enumerate(visible)) or "none"
        reason = f": {hardware.driver_error}" if hardware.driver_error else ""
        raise StartError(f"{by} names {', '.join(unknown)}, but the visible GPUs are {known}{reason}")
    return list(found.values())


def is_mig(gpu: Gpu) -> bool:
    """NCCL cannot join MIG instances."""
    return gpu.uuid.startswith("MIG-")


def takes_one_process(gpu: Gpu, hardware: Hardware) -> bool:
    shared_by_mps = hardware.mps_daemon or any(tenant.mps for tenant in gpu.tenants)
    return gpu.compute_mode == "exclusive_process" and not shared_by_mps


def _gpus_for_shards(config: ShardsConfig, hardware: Hardware, taken: Collection[str]) -> list[Gpu]:
    if config.gpus != "auto":
        named = named_gpus(config.gpus, hardware, "shards.gpus")
        for gpu in named:
            if gpu.uuid in taken:
                raise StartError(f"shards.gpus and a worker both name {gpu}")
        return named
    visible = _visible_gpus(hardware)
    left = [gpu for gpu in visible if gpu.uuid not in taken]
    if visible and not left:
        raise StartError(f"the workers have every GPU. {_OR_CPU}")
    return left


def _visible_gpus(hardware: Hardware) -> list[Gpu]:
    """NVML ignores CUDA_VISIBLE_DEVICES. Indices count as nvidia-smi does, in the order of the bus."""
    listed = hardware.cuda_visible_devices
    if listed is None:
        return hardware.gpus
    visible: list[Gpu] = []
    for name in listed.split(","):
        gpu = _find_gpu(name.strip(), hardware.gpus)
        if gpu is None:
            break  # CUDA, too, ignores all that follows an unknown name.
        visible.append(gpu)
    should_name_some = bool(hardware.gpus) and listed.strip().lower() not in _HIDES_EVERY_GPU
    names_one_twice = len({gpu.uuid for gpu in visible}) < len(visible)
    if should_name_some and (not visible or names_one_twice):
        raise StartError(
            f"CUDA_VISIBLE_DEVICES={listed} names no GPU of this machine, or one twice; correct or unset it"
        )
    return visible


def _find_gpu(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """`name` is an index, a UUID, or the start of just one UUID."""
    digits = re.match(r"\d+", name)
    if digits:
        index = int(digits[0])
        return gpus[index] if index < len(gpus) else None
    matches = [gpu for gpu in gpus if gpu.uuid.lower() == name.lower()]
    if name and not matches:
        matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _without_unusable_gpus(config: ShardsConfig, hardware: Hardware, gpus: Sequence[Gpu]) -> Devices:
    """An unusable GPU is passed over with a warning, unless the user named it or no other is left."""
    usable = []
    problems: dict[str, str] = {}
    for gpu in gpus:
        reason = _why_unusable(gpu, hardware)
        if reason:
            problems[gpu.uuid] = f"{gpu} {reason}"
        else:
            usable.append(gpu)
    if problems and (not usable or config.gpus != "auto"):
        raise StartError(*problems.values())
    return Devices(usable, [f"not used: {problem}" for problem in problems.values()])


def _why_unusable(gpu: Gpu, hardware: Hardware) -> str | None:
    if gpu.retired_after:
        return f"was retired after {gpu.retired_after}; reset it, and restart the launcher"
    if gpu.error:
        return f"does not answer: {gpu.error}; see nvidia-smi and the kernel log"
    if hardware.torch_arch_list and not builds.runs_on(hardware.torch_arch_list, gpu.capability):
        return (
            f"has compute capability {gpu.compute_capability}, but the installed torch is built for "
            f"{', '.join(hardware.torch_arch_list)}. {_torch_build_advice(hardware, [gpu])}"
        )
    if gpu.compute_mode == "prohibited":
        return "is in the compute mode Prohibited; change it with nvidia-smi -c DEFAULT"
    if gpu.tenants and takes_one_process(gpu, hardware):
        return f"is in the compute mode Exclusive Process, and process {gpu.tenants[0].pid} holds it"
    return None


def _torch_build_problem(hardware: Hardware, gpus: Sequence[Gpu]) -> str | None:
    cuda = hardware.torch_cuda
    if not cuda:
        return f"this machine has a GPU ({gpus[0].name}), but the installed torch is built for the CPU only"
    needed = builds.MIN_DRIVER.get(cuda.partition(".")[0], 0)
    driver = hardware.driver_version or ""
    driver_major = driver.partition(".")[0]
    if driver_major.isdigit() and int(driver_major) < needed:
        return f"the installed torch is built for CUDA {cuda}, which needs driver {needed}; found {driver}"
    return None


def _torch_build_advice(hardware: Hardware, gpus: Sequence[Gpu]) -> str:
    cards = [gpu.capability for gpu in gpus if not gpu.error]
    build = builds.fitting(hardware.driver_version, cards)
    if build:
        return f"Install torch's {build.name} build (in a checkout: make run TORCH_BUILD={build.name})"
    build = builds.fitting(None, cards)
    if build:
        return f"Upgrade the driver to {build.min_driver} or newer and install torch's {build.name} build"
    return "No one build of torch supports these cards; choose among them with shards.gpus"
