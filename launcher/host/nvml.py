"""Asks NVIDIA's driver about the GPUs. Any call here can hang, so only children with a deadline make them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml

from launcher.host.hardware import Gpu, Tenant

_COMPUTE_MODES = {2: "prohibited", 3: "exclusive_process"}
T = TypeVar("T")


class DriverError(Exception):
    pass


def start() -> bool:
    """Whether there is a driver. Raises if there is a GPU that it cannot reach."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        if not any(Path("/dev").glob("nvidia[0-9]*")) and not _nvidia_card_on_bus(error):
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
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith(
                "0x03"
            ):
                return True
    return False


def optional(query: Callable[..., T], *arguments: object) -> T | None:
    """For facts that some cards, drivers and containers do not give."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the latter when an older driver lacks the call
        return None


def driver_version() -> str | None:
    return optional(pynvml.nvmlSystemGetDriverVersion)


def inventory() -> list[Gpu]:
    """A card in MIG mode appears as its instances. One broken card does not hide the others."""
    found: list[tuple[Gpu, Any]] = []
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise DriverError(str(error)) from None
    for index in range(count):
        uuid = f"GPU-unknown-{index}"
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(card)
            found += [(_describe(card, part), card) for part in _parts(card)]
        except pynvml.NVMLError as error:
            found.append((Gpu(uuid=uuid, compute_capability="0.0", memory_total=0, error=str(error)), None))
    for gpu, card in found:
        for other, other_card in found:
            if card and other_card and card is not other_card and (steps := _distance(card, other_card)) is not None:
                gpu.distances[other.uuid] = steps
    return [gpu for gpu, _ in found]


def _parts(card: Any) -> Iterator[Any]:
    if (optional(pynvml.nvmlDeviceGetMigMode, card) or [0])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        yield card
        return
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        if instance := optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index):
            yield instance


def _describe(card: Any, part: Any) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(part)
        total, free = memory.total, memory.free
    except pynvml.NVMLError_NotSupported:  # unified memory, as on a GB10
        total = free = psutil.virtual_memory().available
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(part),
        name=pynvml.nvmlDeviceGetName(part),
        compute_capability="{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(card)),
        memory_total=total,
        memory_free=free,
        compute_mode=compute_mode(card),
        tenants=tenants(part),
    )


def compute_mode(handle: Any) -> Any:
    return _COMPUTE_MODES.get(optional(pynvml.nvmlDeviceGetComputeMode, handle) or 0, "default")


def tenants(handle: Any) -> list[Tenant]:
    queries = (
        (pynvml.nvmlDeviceGetComputeRunningProcesses, False),
        (pynvml.nvmlDeviceGetMPSComputeRunningProcesses, True),
    )
    return [
        Tenant(pid=each.pid, memory=each.usedGpuMemory, mps=mps)
        for query, mps in queries
        for each in optional(query, handle) or []
    ]


def _distance(one: Any, other: Any) -> int | None:
    if (
        optional(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        == pynvml.NVML_P2P_STATUS_OK
    ):
        return 0
    return optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
