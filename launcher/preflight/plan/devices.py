"""Decides between CPU and GPUs, and which GPUs are usable. It needs no model, so it can run before a download."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.config.schema import ShardsConfig
from launcher.errors import StartError
from launcher.host import builds
from launcher.host.hardware import Gpu, Hardware

_OR_CPU = 'To serve on the CPU, set shards.device = "cpu"'


class Devices(NamedTuple):
    gpus: list[Gpu]  # none means the CPU
    warnings: list[str]


def choose_devices(config: ShardsConfig, hardware: Hardware, taken: Collection[str] = ()) -> Devices:
    """`taken` are the workers' GPUs."""
    if config.device == "cpu":
        return Devices([], [])
    if hardware.driver_error:
        raise StartError(f"this machine has an NVIDIA GPU that cannot be used: {hardware.driver_error}. {_OR_CPU}")
    wanted = _visible(hardware) if config.gpus == "auto" else named_gpus(config.gpus, hardware, "shards.gpus")
    chosen = [gpu for gpu in wanted if gpu.uuid not in taken]
    if chosen != wanted and config.gpus != "auto":
        raise StartError(f"shards.gpus and a worker both name {next(gpu for gpu in wanted if gpu not in chosen)}")
    if wanted and not chosen:
        raise StartError(f"the workers have every GPU. {_OR_CPU}")
    if not chosen:
        if config.device == "cuda":
            hidden = "" if hardware.cuda_visible_devices is None else " (CUDA_VISIBLE_DEVICES is set)"
            raise StartError(f"shards.device is cuda, but no NVIDIA GPU is visible{hidden}; Docker needs --gpus all")
        return Devices([], [])
    if problem := _build_problem(hardware, chosen):
        raise StartError(f"{problem}. {_remedy(hardware, chosen)}. {_OR_CPU}")
    flaws = {gpu.uuid: f"{gpu} {flaw}" for gpu in chosen if (flaw := _flaw(gpu, hardware))}
    usable = [gpu for gpu in chosen if gpu.uuid not in flaws]
    if flaws and (not usable or config.gpus != "auto"):
        raise StartError(*flaws.values())
    return Devices(usable, [f"not used: {flaw}" for flaw in flaws.values()])


def _find(name: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """By index, or by the start of one UUID."""
    if index := re.match(r"\d+", name):
        return gpus[int(index[0])] if int(index[0]) < len(gpus) else None
    matches = [gpu for gpu in gpus if gpu.uuid.lower() == name.lower()]
    matches = matches or [gpu for gpu in gpus if name and gpu.uuid.lower().startswith(name.lower())]
    return matches[0] if len(matches) == 1 else None


def _visible(hardware: Hardware) -> list[Gpu]:
    """NVML ignores CUDA_VISIBLE_DEVICES. Indices count as nvidia-smi does, in the order of the bus."""
    if (listed := hardware.cuda_visible_devices) is None:
        return hardware.gpus
    found: list[Gpu] = []
    for name in listed.split(","):
        if (gpu := _find(name.strip(), hardware.gpus)) is None:
            break  # as CUDA does
        found.append(gpu)
    hides_all = listed.strip().lower() in ("", "-1", "none", "void", "nodevfiles")
    if hardware.gpus and not hides_all and (not found or len({gpu.uuid for gpu in found}) < len(found)):
        raise StartError(
            f"CUDA_VISIBLE_DEVICES={listed} names no GPU of this machine, or one twice; correct or unset it"
        )
    return found


def named_gpus(names: Sequence[str], hardware: Hardware, by: str) -> list[Gpu]:
    visible = _visible(hardware)
    found = {name: _find(name, visible) for name in names}
    if unknown := [name for name, gpu in found.items() if gpu is None]:
        known = ", ".join(f"{index}: {gpu}" for index, gpu in enumerate(visible)) or "none"
        raise StartError(
            f"{by} names {', '.join(unknown)}, but the visible GPUs are {known}"
            + (f": {hardware.driver_error}" if hardware.driver_error else "")
        )
    return list({gpu.uuid: gpu for gpu in found.values() if gpu}.values())


def _build_problem(hardware: Hardware, gpus: Sequence[Gpu]) -> str | None:
    if not hardware.torch_cuda:
        return f"this machine has a GPU ({gpus[0].name}), but the installed torch is built for the CPU only"
    needed, driver = builds.MIN_DRIVER.get(hardware.torch_cuda.partition(".")[0], 0), hardware.driver_version or ""
    if driver.partition(".")[0].isdigit() and int(driver.partition(".")[0]) < needed:
        return (
            f"the installed torch is built for CUDA {hardware.torch_cuda}, which needs driver {needed}; found {driver}"
        )
    return None


def _remedy(hardware: Hardware, gpus: Sequence[Gpu]) -> str:
    cards = [gpu.capability for gpu in gpus if not gpu.error]
    if build := builds.fitting(hardware.driver_version, cards):
        return f"Install torch's {build.name} build (in a checkout: make run TORCH_BUILD={build.name})"
    if build := builds.fitting(None, cards):
        return f"Upgrade the driver to {build.min_driver} or newer and install torch's {build.name} build"
    return "No one build of torch supports these cards; choose among them with shards.gpus"


def _flaw(gpu: Gpu, hardware: Hardware) -> str | None:
    if gpu.error:
        return f"does not answer: {gpu.error}; see nvidia-smi and the kernel log"
    if hardware.torch_arch_list and not builds.runs_on(hardware.torch_arch_list, gpu.capability):
        return (
            f"has compute capability {gpu.compute_capability}, but the installed torch is built for "
            f"{', '.join(hardware.torch_arch_list)}. {_remedy(hardware, [gpu])}"
        )
    if gpu.compute_mode == "prohibited":
        return "is in the compute mode Prohibited; change it with nvidia-smi -c DEFAULT"
    shared_by_mps = hardware.mps_daemon or any(each.mps for each in gpu.tenants)
    if gpu.compute_mode == "exclusive_process" and gpu.tenants and not shared_by_mps:
        return f"is in the compute mode Exclusive Process, and process {gpu.tenants[0].pid} holds it"
    return None
