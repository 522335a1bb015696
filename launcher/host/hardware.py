"""What a machine offers, as plain data: `launcher check --hardware` can put another machine's in its place."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from launcher.errors import StartError

ComputeMode = Literal["default", "prohibited", "exclusive_process"]

# The driver takes some memory of an idle card too: at most this much, or a twentieth of a large card.
_IDLE_BYTES = 1 << 30


class Tenant(BaseModel):
    """A process that uses a GPU."""

    pid: int  # The driver's number, which in a container may be the host's pid.
    memory: int | None = None
    mps: bool = False


class Gpu(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    uuid: str
    name: str = "unknown"
    compute_capability: Annotated[str, Field(pattern=r"^\d+\.\d+$")]
    memory_total: int
    memory_free: int | None = None
    compute_mode: ComputeMode = "default"
    tenants: list[Tenant] = []
    distances: dict[str, int] = {}  # By the other GPU's UUID. It is 0 over NVLink, and grows with each bridge.
    error: str | None = None
    retired_after: Annotated[str | None, Field(exclude=True)] = None  # The Xid for which the supervisor retired it.

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.compute_capability.split(".")
        return int(major), int(minor)

    @property
    def free(self) -> int:
        return self.memory_total if self.memory_free is None else self.memory_free

    @property
    def busy(self) -> bool:
        """Containers often hide other tenants' pids, but not their memory."""
        used = self.memory_total - self.free
        used_when_idle = max(_IDLE_BYTES, self.memory_total // 20)
        return bool(self.tenants) or used > used_when_idle

    def __str__(self) -> str:
        return f"{self.name} ({self.uuid})"


class Hardware(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    machine: str = "x86_64"
    cpu_model: str = "unknown"
    cpu_flags: list[str] = []
    cpu_cores: int = 1
    cpu_builds: list[str] = []
    host_memory: int = 0
    host_memory_available: int = 0
    cgroup_memory_limit: int | None = None
    shm_free: int | None = None
    c_compiler: bool = True  # It counts only with Python's headers, which Triton needs.
    mps_daemon: bool = False
    torch_version: str = ""
    torch_cuda: str | None = None
    torch_arch_list: list[str] = []
    triton: bool = False
    driver_version: str | None = None
    driver_error: str | None = None  # It is set if a GPU is there but cannot be asked.
    cuda_visible_devices: str | None = None
    gpus: list[Gpu] = []  # They are in NVML's order.

    @property
    def usable_memory(self) -> int:
        return min(self.host_memory_available, self.cgroup_memory_limit or self.host_memory_available)


def read_overrides(path: Path) -> str:
    """The facts in a file, as JSON: a `hardware` object, or the whole output of `launcher check --json`."""
    try:
        facts = json.loads(Path(os.path.expanduser(path)).read_bytes())
        if isinstance(facts, dict) and "hardware" in facts:
            facts = facts["hardware"]
        return Hardware.model_validate(facts).model_dump_json(exclude_unset=True)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as invalid:
        problems = []
        for mistake in invalid.errors():
            field = ".".join(map(str, mistake["loc"]))
            problems.append(f"{path}: {field}: {mistake['msg']}")
        raise StartError(*problems) from None
    except ValueError as error:
        raise StartError(f"{path} is not valid JSON: {error}") from None
