"""Asks NVIDIA's driver about the GPUs. Any call here can hang, so only children with a deadline make them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import pynvml

from launcher.host.hardware import ComputeMode, Gpu, Tenant

_PCI_VENDOR_NVIDIA = "0x10de"
_PCI_CLASS_DISPLAY = "0x03"
_Fact = TypeVar("_Fact")


class DriverError(Exception):
    """There is a GPU, and its driver cannot be used."""


def start() -> bool:
    """Whether there is a driver. Raises if there is a GPU that it cannot reach."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        has_device_file = any(Path("/dev").glob("nvidia[0-9]*"))
        if not has_device_file and not _nvidia_card_on_bus(error):
            return False
        raise DriverError(f"{error}; install NVIDIA's driver, and give a container the NVIDIA runtime") from None
    except pynvml.NVMLError_LibRmVersionMismatch:
        raise DriverError(
            "the driver's library and its kernel module differ in version; reboot to finish the upgrade"
        ) from None
    except pynvml.NVMLError as error:
        raise DriverError(f"{error}; see what nvidia-smi says") from None
    return True


def _nvidia_card_on_bus(error: Exception) -> bool:
    # A container sees the host's bus even if it was given no GPU, but then it has no library either.
    if isinstance(error, pynvml.NVMLError_LibraryNotFound):
        return False
    with suppress(OSError):
        for device in Path("/sys/bus/pci/devices").iterdir():
            vendor = (device / "vendor").read_text().strip()
            if vendor == _PCI_VENDOR_NVIDIA and (device / "class").read_text().startswith(_PCI_CLASS_DISPLAY):
                return True
    return False


def optional(query: Callable[..., _Fact], *arguments: object) -> _Fact | None:
    """Asks for a fact that some cards, drivers and containers do not give."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # The second means that the driver lacks the call.
        return None


def driver_version() -> str | None:
    return optional(pynvml.nvmlSystemGetDriverVersion)


def inventory() -> list[Gpu]:
    """A card in MIG mode appears as its instances. One broken card does not hide the others."""
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise DriverError(str(error)) from None
    found = [entry for index in range(count) for entry in _gpus_of_card(index)]
    _measure_distances([entry for entry in found if entry.card])
    return [entry.gpu for entry in found]


class _GpuOnCard(NamedTuple):
    gpu: Gpu
    card: Any  # The handle of the physical card, which MIG instances share. A broken card has None.


def _gpus_of_card(index: int) -> list[_GpuOnCard]:
    uuid = f"GPU-unknown-{index}"
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(card)
        return [_GpuOnCard(_describe(card, device), card) for device in _devices_of(card)]
    except pynvml.NVMLError as error:
        return [_GpuOnCard(Gpu(uuid=uuid, compute_capability="0.0", memory_total=0, error=str(error)), None)]


def _devices_of(card: Any) -> Iterator[Any]:
    """The handles of a card's MIG instances, or else its own."""
    current_and_pending_mode = optional(pynvml.nvmlDeviceGetMigMode, card)
    if not current_and_pending_mode or current_and_pending_mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield card
        return
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        instance = optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index)
        if instance:
            yield instance


def _describe(card: Any, device: Any) -> Gpu:
    total, free = _total_and_free_memory(device)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(device),
        name=pynvml.nvmlDeviceGetName(device),
        compute_capability=f"{major}.{minor}",
        memory_total=total,
        memory_free=free,
        compute_mode=compute_mode(card),
        tenants=tenants(device),
    )


def _total_and_free_memory(device: Any) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device)
    except pynvml.NVMLError_NotSupported:  # The GPU shares the host's memory, as a GB10 does.
        available = psutil.virtual_memory().available
        return available, available
    return memory.total, memory.free


def compute_mode(handle: Any) -> ComputeMode:
    mode = optional(pynvml.nvmlDeviceGetComputeMode, handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return "prohibited"
    if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
        return "exclusive_process"
    return "default"


def tenants(handle: Any) -> list[Tenant]:
    direct = optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    through_mps = optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    found = [Tenant(pid=process.pid, memory=process.usedGpuMemory) for process in direct]
    found += [Tenant(pid=process.pid, memory=process.usedGpuMemory, mps=True) for process in through_mps]
    return found


def _measure_distances(entries: Sequence[_GpuOnCard]) -> None:
    for one, other in permutations(entries, 2):
        if one.card is other.card:
            continue
        distance = _distance(one.card, other.card)
        if distance is not None:
            one.gpu.distances[other.gpu.uuid] = distance


def _distance(one: Any, other: Any) -> int | None:
    nvlink = optional(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if nvlink == pynvml.NVML_P2P_STATUS_OK:
        return 0
    return optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
