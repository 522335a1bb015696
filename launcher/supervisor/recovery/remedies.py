"""Settings that the supervisor changes to get past a fault. The plan lists only what it may choose from, so a
choice that the operator forced has nothing to give way to."""

import os
from collections import Counter
from collections.abc import Sequence

import structlog

from launcher.config import Config
from shard_proto.v1.control_pb2 import Assignment, Plan, ReplicaPlan
from shard_proto.v1.inference_pb2 import Incident, Remedy

# Torch and its libraries read these at import. Per variable: the value for AVX2, then the one for the baseline.
_TORCH_ISA = {
    "ATEN_CPU_CAPABILITY": ("avx2", "default"),
    "ONEDNN_MAX_CPU_ISA": ("AVX2", "SSE41"),
    "MKL_ENABLE_INSTRUCTIONS": ("AVX2", "SSE4_2"),
    "MKL_CBWR": (None, "COMPATIBLE"),
}
_CRASHES = ("illegal_instruction", "segfault", "aborted", "exception", "self_test_failed", "gpu_fault")
_NCCL_FALLBACKS = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")  # to shared memory, then to sockets
_CACHE_SCALES = ("1", "0.8", "0.6", "0.4", "0.2")
_KERNEL_PHASES = ("loading", "warming_up", "serving")


class Remedies:
    def __init__(self, config: Config) -> None:
        self._forced_isa = None if config.shards.cpu_isa == "auto" else config.shards.cpu_isa
        self.in_force: dict[str, Remedy] = {}
        self._crashes: Counter[tuple[str, str]] = Counter()
        self._ruled_out: set[tuple[str, str]] = set()

    def backend(self, group: ReplicaPlan) -> str:
        return self._best("shards.attention", group.backends)

    def cpu_isa(self, plan: Plan) -> str:
        return self._best("shards.cpu_isa", plan.cpu_isas)

    @property
    def cache_scale(self) -> float:
        return float(self._best("cache_scale", _CACHE_SCALES))

    def nccl_environment(self) -> dict[str, str]:
        return {name: "1" for name in _NCCL_FALLBACKS if name in self.in_force}

    def environment(self) -> dict[str, str]:
        """For shards. It only ever lowers torch's instruction set."""
        isa = self._value("shards.cpu_isa") or self._forced_isa
        if isa not in ("avx2", "baseline"):
            return {}
        return {
            name: value
            for name, (avx2, baseline) in _TORCH_ISA.items()
            if (value := avx2 if isa == "avx2" else baseline) and os.environ.get(name, "").lower() != baseline.lower()
        }

    def consider(self, incident: Incident, crashed: Assignment) -> Remedy | None:
        """The remedy under which the next start differs from the one that crashed, if there is one."""
        isas, backends = crashed.plan.cpu_isas, crashed.plan.replicas[crashed.replica].backends
        if crashed.plan.device == "cuda" and (remedy := self._for_gpus(incident, crashed)):
            return remedy
        in_backend = incident.phase == "self_test" or (
            incident.phase in _KERNEL_PHASES and "shard_kernels/" in incident.stack
        )
        if incident.cause == "illegal_instruction" and crashed.cpu_isa != isas[-1]:
            return self._lower("shards.cpu_isa", isas, crashed.cpu_isa, incident)
        if incident.cause in _CRASHES and in_backend and crashed.backend != backends[-1]:
            return self._lower("shards.attention", backends, crashed.backend, incident)
        return None

    def _for_gpus(self, incident: Incident, crashed: Assignment) -> Remedy | None:
        group, scale = crashed.plan.replicas[crashed.replica], f"{crashed.cache_scale:g}"
        has_cache = incident.phase in ("warming_up", "serving") and not group.cache_is_fixed
        if incident.cause == "gpu_oom" and has_cache and scale != _CACHE_SCALES[-1]:
            return self._lower("cache_scale", _CACHE_SCALES, scale, incident, at_once=True)
        untried = [name for name in _NCCL_FALLBACKS if name not in crashed.environment and name not in os.environ]
        if incident.phase == "connecting" and incident.cause in ("stalled", "collective_failed") and untried:
            return self._lower(untried[0], ("0", "1"), "0", incident)
        return None

    def _best(self, setting: str, choices: Sequence[str]) -> str:
        return next((choice for choice in choices if (setting, choice) not in self._ruled_out), choices[-1])

    def _value(self, setting: str) -> str | None:
        return self.in_force[setting].value if setting in self.in_force else None

    def _lower(
        self, setting: str, choices: Sequence[str], used: str, incident: Incident, *, at_once: bool = False
    ) -> Remedy | None:
        if (setting, used) in self._ruled_out:  # another replica got there first
            return self.in_force[setting]
        self._crashes[setting, used] += 1
        if incident.phase == "serving" and not at_once and self._crashes[setting, used] < 2:
            return None  # once in service may be chance
        self._ruled_out.add((setting, used))
        reason = f"{incident.cause} with {setting} = {used} in phase {incident.phase}"
        remedy = self.in_force[setting] = Remedy(setting=setting, value=self._best(setting, choices), reason=reason)
        structlog.get_logger().warning(
            "remedy in force; the server may be slower", setting=setting, value=remedy.value, reason=reason
        )
        return remedy
