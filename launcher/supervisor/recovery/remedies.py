"""Settings that the supervisor changes to get past a fault.

Each setting has a ladder of choices, best first, and a crash steps down one rung. The plan lists only what may be
chosen, so a choice that the operator forced has no fallback.
"""

import os
from collections import Counter
from collections.abc import Sequence

import structlog

from launcher.config import Config
from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Assignment, Plan, ReplicaPlan
from shard_proto.v1.inference_pb2 import Incident, Remedy

# The names of the settings are public: they are in /status and in the metrics.
_BACKEND = "shards.attention"  # the released name of shards.backend
_CPU_ISA = "shards.cpu_isa"
_CACHE_SCALE = "cache_scale"
_NCCL_FALLBACKS = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")  # to shared memory, then to sockets

_CACHE_SCALES = ("1", "0.8", "0.6", "0.4", "0.2")
_OFF_THEN_ON = ("0", "1")

# Torch and its libraries read these at import.
_TORCH_ISA_VARIABLES = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
    "baseline": {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "MKL_CBWR": "COMPATIBLE",
    },
}

# The causes that the next back end may avoid, if they arose in a self-test or inside the kernels.
_BACKEND_CRASHES = (
    Cause.ILLEGAL_INSTRUCTION,
    Cause.SEGFAULT,
    Cause.ABORTED,
    Cause.EXCEPTION,
    Cause.SELF_TEST_FAILED,
    Cause.GPU_FAULT,
)
_TRANSPORT_FAILURES = (Cause.STALLED, Cause.COLLECTIVE_FAILED)
_PHASES_WITH_KERNELS = (Phase.LOADING.label, Phase.WARMING_UP.label, Phase.SERVING.label)
_PHASES_WITH_CACHE = (Phase.WARMING_UP.label, Phase.SERVING.label)
_CRASHES_IN_SERVICE = 2  # it takes so many to rule out a choice that has been serving, since one crash may be chance


class Remedies:
    """The remedies of one generation. All of its replicas share them, and a reload ends them."""

    def __init__(self, config: Config) -> None:
        self.in_force: dict[str, Remedy] = {}  # by setting; has every setting of which a choice is ruled out
        self._forced_isa = None if config.shards.cpu_isa == "auto" else config.shards.cpu_isa
        # Both by setting and choice.
        self._crashes: Counter[tuple[str, str]] = Counter()
        self._ruled_out: set[tuple[str, str]] = set()

    def backend(self, replica_plan: ReplicaPlan) -> str:
        return self._best(_BACKEND, replica_plan.backends)

    def cpu_isa(self, plan: Plan) -> str:
        return self._best(_CPU_ISA, plan.cpu_isas)

    @property
    def cache_scale(self) -> float:
        return float(self._best(_CACHE_SCALE, _CACHE_SCALES))

    def nccl_environment(self) -> dict[str, str]:
        return {name: "1" for name in _NCCL_FALLBACKS if name in self.in_force}

    def torch_environment(self) -> dict[str, str]:
        """The variables that a shard must start with. They only ever lower torch's instruction set."""
        remedy = self.in_force.get(_CPU_ISA)
        isa = remedy.value if remedy else self._forced_isa
        variables = _TORCH_ISA_VARIABLES.get(isa or "", {})
        return {name: value for name, value in variables.items() if not _is_at_baseline_already(name)}

    def consider(self, incident: Incident, crashed: Assignment) -> Remedy | None:
        """The remedy under which the next start differs from the one that crashed, if there is one."""
        if crashed.plan.device == "cuda":
            remedy = self._shrink_cache(incident, crashed) or self._avoid_nccl_transport(incident, crashed)
            if remedy:
                return remedy
        isas = crashed.plan.cpu_isas
        if incident.cause == Cause.ILLEGAL_INSTRUCTION and crashed.cpu_isa != isas[-1]:
            return self._step_down(_CPU_ISA, isas, crashed.cpu_isa, incident)
        backends = crashed.plan.replicas[crashed.replica].backends
        if _crashed_in_backend(incident) and crashed.backend != backends[-1]:
            return self._step_down(_BACKEND, backends, crashed.backend, incident)
        return None

    def _shrink_cache(self, incident: Incident, crashed: Assignment) -> Remedy | None:
        if incident.cause != Cause.GPU_OOM or incident.phase not in _PHASES_WITH_CACHE:
            return None
        scale = f"{crashed.cache_scale:g}"
        if crashed.plan.replicas[crashed.replica].cache_is_fixed or scale == _CACHE_SCALES[-1]:
            return None
        return self._step_down(_CACHE_SCALE, _CACHE_SCALES, scale, incident, at_once=True)

    def _avoid_nccl_transport(self, incident: Incident, crashed: Assignment) -> Remedy | None:
        if incident.cause not in _TRANSPORT_FAILURES or incident.phase != Phase.CONNECTING.label:
            return None
        for name in _NCCL_FALLBACKS:
            if name not in crashed.environment and name not in os.environ:
                return self._step_down(name, _OFF_THEN_ON, "0", incident)
        return None

    def _best(self, setting: str, ladder: Sequence[str]) -> str:
        for choice in ladder:
            if (setting, choice) not in self._ruled_out:
                return choice
        return ladder[-1]

    def _step_down(
        self, setting: str, ladder: Sequence[str], used: str, incident: Incident, *, at_once: bool = False
    ) -> Remedy | None:
        if (setting, used) in self._ruled_out:  # another replica got there first
            return self.in_force[setting]
        self._crashes[setting, used] += 1
        may_be_chance = incident.phase == Phase.SERVING.label and self._crashes[setting, used] < _CRASHES_IN_SERVICE
        if may_be_chance and not at_once:
            return None
        self._ruled_out.add((setting, used))
        reason = f"{incident.cause} with {setting} = {used} in phase {incident.phase}"
        remedy = Remedy(setting=setting, value=self._best(setting, ladder), reason=reason)
        self.in_force[setting] = remedy
        structlog.get_logger().warning(
            "remedy in force; the server may be slower", setting=setting, value=remedy.value, reason=reason
        )
        return remedy


def _is_at_baseline_already(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == _TORCH_ISA_VARIABLES["baseline"][variable].lower()


def _crashed_in_backend(incident: Incident) -> bool:
    if incident.cause not in _BACKEND_CRASHES:
        return False
    if incident.phase == Phase.SELF_TEST.label:
        return True
    return incident.phase in _PHASES_WITH_KERNELS and "shard_kernels/" in incident.stack
