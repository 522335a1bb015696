"""The settings that the supervisor may change to get past a fault, and which of them a failure points to.

Each setting has a ladder of choices, best first. The plan lists only what may be chosen, so a choice that the operator
forced has no fallback.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shard_kernels.selection import BACKENDS
from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.inference_pb2 import Incident

# The names of the settings are public: they are in /status and in the metrics.
BACKEND = "shards.attention"  # the released name of shards.backend
CUDA_GRAPHS = "shards.cuda_graphs"
CPU_ISA = "shards.cpu_isa"
CACHE_SCALE = "cache_scale"
NCCL_FALLBACKS = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE")  # to shared memory, then to sockets

CACHE_SCALES = ("1", "0.8", "0.6", "0.4", "0.2")
GRAPH_CHOICES = ("true", "false")
_SLOWEST_BACKEND = "reference"
_OFF_THEN_ON = ("0", "1")

# The causes that the next back end may avoid, if they arose in a self-test or inside the kernels.
_BACKEND_CRASHES = (
    Cause.ILLEGAL_INSTRUCTION,
    Cause.SEGFAULT,
    Cause.ABORTED,
    Cause.EXCEPTION,
    Cause.SELF_TEST_FAILED,
    Cause.GPU_FAULT,
)
# A GPU's error shows at some later call, or aborts the process from NCCL's thread, and a hung kernel shows nowhere.
# So the stack says nothing about these.
_GPU_FAILURES = (Cause.GPU_FAULT, Cause.STALLED, Cause.ABORTED)
_TRANSPORT_FAILURES = (Cause.STALLED, Cause.COLLECTIVE_FAILED)
_PHASES_WITH_KERNELS = (Phase.LOADING.label, Phase.WARMING_UP.label, Phase.SERVING.label)
_PHASES_WITH_CACHE = (Phase.WARMING_UP.label, Phase.SERVING.label)


class Rung(NamedTuple):
    """The choice that a shard had for one setting."""

    setting: str
    choice: str
    ladder: Sequence[str]
    one_crash_is_proof: bool = False

    @property
    def key(self) -> tuple[str, str]:
        return self.setting, self.choice


def suspect_rung(incident: Incident, crashed: Assignment, operators_variables: Collection[str]) -> Rung | None:
    """The choice that may have caused this failure, if there is a lower one to try."""
    plan = crashed.plan
    replica = plan.replicas[crashed.replica]
    candidates = []
    if plan.device == "cuda":
        if incident.cause == Cause.GPU_OOM and incident.phase in _PHASES_WITH_CACHE and not replica.cache_is_fixed:
            candidates.append(Rung(CACHE_SCALE, f"{crashed.cache_scale:g}", CACHE_SCALES, one_crash_is_proof=True))
        if incident.cause in _TRANSPORT_FAILURES and incident.phase == Phase.CONNECTING.label:
            unset = [name for name in NCCL_FALLBACKS if name not in {*crashed.environment, *operators_variables}]
            candidates += [Rung(name, "0", _OFF_THEN_ON) for name in unset]
        if plan.cuda_graphs and BACKENDS[crashed.backend].is_paged and _may_come_from_a_graph(incident):
            is_proof = incident.cause in (Cause.GRAPH_FAILED, Cause.GPU_OOM)
            candidates.append(Rung(CUDA_GRAPHS, GRAPH_CHOICES[0], GRAPH_CHOICES, one_crash_is_proof=is_proof))
    # The tile unit has registers of its own, which a hypervisor may mishandle while the vector units work.
    failed_on_tiles = incident.cause == Cause.SELF_TEST_FAILED and (crashed.backend, crashed.cpu_isa) == ("cpu", "amx")
    if incident.cause == Cause.ILLEGAL_INSTRUCTION or failed_on_tiles:
        candidates.append(Rung(CPU_ISA, crashed.cpu_isa, plan.cpu_isas))
    if _crashed_in_backend(incident) or (plan.device == "cuda" and _may_come_from_a_gpu_kernel(incident)):
        ladder = list(replica.backends)
        if incident.cause == Cause.STALLED and crashed.backend != ladder[-1] == _SLOWEST_BACKEND:
            ladder.pop()  # the step may only have been slow
        candidates.append(Rung(BACKEND, crashed.backend, ladder))
    return next((rung for rung in candidates if rung.choice != rung.ladder[-1]), None)


def best_choice(setting: str, ladder: Sequence[str], ruled_out: Collection[tuple[str, str]]) -> str:
    return next((choice for choice in ladder if (setting, choice) not in ruled_out), ladder[-1])


def _may_come_from_a_graph(incident: Incident) -> bool:
    if incident.phase not in _PHASES_WITH_CACHE:
        return False
    crashed_in_a_graph = incident.cause in (*_BACKEND_CRASHES, Cause.GPU_OOM) and "cuda_graphs.py" in incident.stack
    return crashed_in_a_graph or incident.cause in (Cause.GRAPH_FAILED, *_GPU_FAILURES)


def _may_come_from_a_gpu_kernel(incident: Incident) -> bool:
    if incident.phase == Phase.LOADING.label:  # where a stall is the disk's
        return incident.cause == Cause.GPU_FAULT
    return incident.cause in _GPU_FAILURES and incident.phase in (Phase.SELF_TEST.label, *_PHASES_WITH_CACHE)


def _crashed_in_backend(incident: Incident) -> bool:
    if incident.cause not in _BACKEND_CRASHES:
        return False
    if incident.phase == Phase.SELF_TEST.label:
        return True
    return incident.phase in _PHASES_WITH_KERNELS and "shard_kernels/" in incident.stack
