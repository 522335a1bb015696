"""The remedies in force: the settings that the verdicts on a generation's failures have changed."""

import os
from collections.abc import Collection, Sequence

import structlog

from launcher.config import Config
from launcher.supervisor.recovery import ladders
from launcher.supervisor.recovery.judge import CRASHES_COUNT_FOR, Evidence, Precedent, Verdict, judge, ruled_out
from shard_kernels.selection import modules_of
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan
from shard_proto.v1.inference_pb2 import Remedy

# Torch and its libraries read these at import.
_TORCH_AT_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_TORCH_ISA_VARIABLES = {
    "avx512_bf16": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16", "MKL_ENABLE_INSTRUCTIONS": "AVX512_E3"},
    "avx512_vnni": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI", "MKL_ENABLE_INSTRUCTIONS": "AVX512_E1"},
    "avx512": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "MKL_ENABLE_INSTRUCTIONS": "AVX512"},
    "avx_vnni": _TORCH_AT_AVX2,
    "avx2": _TORCH_AT_AVX2,
    "baseline": {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "MKL_CBWR": "COMPATIBLE",
    },
}


class Remedies:
    """The remedies of one generation. All of its replicas share them, and a reload ends them."""

    def __init__(self, config: Config) -> None:
        self._forced_isa = None if config.shards.cpu_isa == "auto" else config.shards.cpu_isa
        # By the number of the crash, oldest first, the failures that count against a choice.
        self._precedents: dict[int, Precedent] = {}

    @property
    def in_force(self) -> dict[str, Remedy]:
        """By setting."""
        remedies = [verdict.remedy for _, verdict in self._precedents.values() if verdict.remedy]
        return {remedy.setting: remedy for remedy in remedies}

    def backend(self, replica_plan: ReplicaPlan) -> str:
        return self._best(ladders.BACKEND, replica_plan.backends)

    def triton(self, replica_plan: ReplicaPlan) -> bool:
        """Whether Triton's kernels may be used. The back ends below it would otherwise bring them back."""
        is_ruled_out = (ladders.BACKEND, "triton") in ruled_out(list(self._precedents.values()))
        return replica_plan.triton and not is_ruled_out

    def cuda_graphs(self, plan: Plan) -> bool:
        return plan.cuda_graphs and ladders.CUDA_GRAPHS not in self.in_force

    def modules_to_preload(self, plan: Plan) -> list[str]:
        """The slow imports that a shard of this plan will need, which a spare makes while it waits."""
        modules = [plan.preload] if plan.preload else []
        for replica_plan in plan.replicas:
            if replica_plan.backends:  # in a cluster, each node chooses its own
                modules += modules_of(self.backend(replica_plan), triton=self.triton(replica_plan))
        return list(dict.fromkeys(modules))

    def cpu_isa(self, plan: Plan) -> str:
        return self._best(ladders.CPU_ISA, plan.cpu_isas)

    @property
    def cache_scale(self) -> float:
        return float(self._best(ladders.CACHE_SCALE, ladders.CACHE_SCALES))

    def nccl_environment(self) -> dict[str, str]:
        return {name: "1" for name in ladders.NCCL_FALLBACKS if name in self.in_force}

    def torch_environment(self) -> dict[str, str]:
        """The variables that a shard must start with. They only ever lower torch's instruction set."""
        remedy = self.in_force.get(ladders.CPU_ISA)
        isa = remedy.value if remedy else self._forced_isa
        variables = _TORCH_ISA_VARIABLES.get(isa or "", {})
        return {name: value for name, value in variables.items() if not _is_at_baseline_already(name)}

    def judge(self, crash: int, evidence: Evidence) -> Verdict:
        """Judges a shard's failure beside the earlier ones, and puts the verdict's remedy in force."""
        before = self.in_force
        self._forget_old_crashes(evidence.time)
        verdict = self._judge(crash, evidence)
        self._log_changes(before)
        return verdict

    def blame_request(self, crashes: Collection[int]) -> None:
        """Judges every failure again, now that a request is known to have caused these."""
        before = self.in_force
        precedents = self._precedents
        self._precedents = {}
        for crash, (evidence, _) in precedents.items():
            self._judge(crash, evidence._replace(reproduced_by_request=crash in crashes))
        self._log_changes(before)

    def _judge(self, crash: int, evidence: Evidence) -> Verdict:
        verdict = judge(evidence, list(self._precedents.values()))
        if verdict.rung:
            self._precedents[crash] = Precedent(evidence, verdict)
        return verdict

    def _forget_old_crashes(self, now: float) -> None:
        """Those that ruled a choice out stay, as the grounds of its remedy."""
        grounds = ruled_out(list(self._precedents.values()))
        for crash, (evidence, verdict) in list(self._precedents.items()):
            if now - evidence.time >= CRASHES_COUNT_FOR and verdict.rung and verdict.rung.key not in grounds:
                del self._precedents[crash]

    def _best(self, setting: str, ladder: Sequence[str]) -> str:
        return ladders.best_choice(setting, ladder, ruled_out(list(self._precedents.values())))

    def _log_changes(self, before: dict[str, Remedy]) -> None:
        log = structlog.get_logger()
        after = self.in_force
        for setting in before.keys() - after.keys():
            log.info("remedy ended: a request was at fault", setting=setting)
        for setting, remedy in after.items():
            if setting not in before or before[setting].value != remedy.value:
                message = "remedy in force; the server may be slower"
                log.warning(message, setting=setting, value=remedy.value, reason=remedy.reason)


def _is_at_baseline_already(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == _TORCH_ISA_VARIABLES["baseline"][variable].lower()
