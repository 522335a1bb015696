"""Turns a finding into an incident: what happened, the evidence, and what to do.

Only signals and stalls are named here. A child that can tell its own cause reports it. shard_proto/causes.py says how
to add a cause.
"""

import re
import signal
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from launcher import wording
from launcher.host import cpu
from launcher.supervisor.incidents.detector import Finding
from launcher.supervisor.incidents.oom import OomWatch
from launcher.supervisor.processes.process import Exit
from launcher.supervisor.processes.procfs import signal_name
from shard_proto.causes import Cause
from shard_proto.v1.control_pb2 import Failure
from shard_proto.v1.inference_pb2 import Incident

_SIGNAL_CAUSES: dict[int, Cause] = {
    signal.SIGILL: Cause.ILLEGAL_INSTRUCTION,
    signal.SIGSEGV: Cause.SEGFAULT,
    signal.SIGFPE: Cause.SEGFAULT,
    signal.SIGTRAP: Cause.ABORTED,
    signal.SIGBUS: Cause.BUS_ERROR,
    signal.SIGABRT: Cause.ABORTED,
}
_FRAME = re.compile(r'File "(?P<file>[^<"][^"]*)", line (?P<line>\d+) in (?P<function>.+)')
_VECTOR_FLAGS = ("sse", "ssse", "avx", "fma", "f16c", "amx", "asimd", "sve")
_MAX_TRACEBACK = 16_000
_MAX_SUMMARY = 2000


class _Diagnosis(NamedTuple):
    cause: Cause
    what_happened: str  # completes a sentence that begins with the name of the process
    stack: str
    evidence: Sequence[str] = ()


def new_incident(cause: Cause, summary: str, **fields: Any) -> Incident:
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Incident(time=time, cause=cause, summary=summary[:_MAX_SUMMARY], advice=cause.advice, **fields)


def diagnose(finding: Finding, oom: OomWatch, now: float) -> Incident:
    child = finding.culprit
    child.process.read_all_output()
    end = None if finding.is_stall else child.process.exit
    failure = (finding.witness or child).failure

    if finding.is_stall:
        diagnosis = _diagnose_stall(finding)
    elif failure:
        diagnosis = _diagnose_reported_failure(finding, failure)
    elif end and end.signal:
        diagnosis = _diagnose_signal(finding, end, end.signal, oom, now)
    else:
        diagnosis = _Diagnosis(Cause.EXITED, f"exited with code {end and end.code}", finding.stacks)

    incident = new_incident(
        diagnosis.cause,
        f"{child.name} {diagnosis.what_happened}",
        phase=child.phase.label,
        evidence=[*finding.evidence, *diagnosis.evidence],
        stack=diagnosis.stack,
        log_tail=child.process.tail,
        **child.tags,
    )
    if end and end.signal:
        incident.signal = signal_name(end.signal)
    if end and end.code is not None:
        incident.exit_code = end.code
    if finding.stopped:
        incident.advice = Cause.STOPPED.advice
    return incident


def _diagnose_stall(finding: Finding) -> _Diagnosis:
    what_happened = f"made no progress for {finding.stalled_for:.1f} s"
    if finding.stopped:
        what_happened += ": it had been stopped"
    return _Diagnosis(Cause.STALLED, what_happened, finding.stacks)


def _diagnose_reported_failure(finding: Finding, failure: Failure) -> _Diagnosis:
    verb = "is out of step with its peers" if finding.witness else "failed"
    return _Diagnosis(Cause(failure.cause), f"{verb}: {failure.summary}", failure.traceback[-_MAX_TRACEBACK:])


def _diagnose_signal(finding: Finding, end: Exit, number: int, oom: OomWatch, now: float) -> _Diagnosis:
    cause = _SIGNAL_CAUSES.get(number, Cause.KILLED)
    what_happened = f"was killed by {signal_name(number)}"
    evidence = []
    if end.keeper_died:
        evidence.append("the signal hit its keeper process, which takes its child with it")
    oom_evidence = oom.claim(now) if number == signal.SIGKILL else []
    if oom_evidence:
        cause = Cause.HOST_OOM
        what_happened += ": the host ran out of memory"
        evidence += [*oom_evidence, f"the process's own peak was {wording.size(end.peak_bytes)}"]
    crashed_thread = finding.stacks.rpartition("Current thread")[2]
    if frame := _FRAME.search(crashed_thread):
        evidence.append(f"it was in {frame['function']}, {frame['file']} line {frame['line']}")
    if number == signal.SIGILL:
        evidence.append(_describe_processor())
    return _Diagnosis(cause, what_happened, finding.stacks, evidence)


def _describe_processor() -> str:
    model, flags = cpu.describe()
    if "hypervisor" in flags:
        model += ", in a virtual machine"
    vector_flags = [flag for flag in flags if flag.startswith(_VECTOR_FLAGS)]
    return f"CPU {model}; flags: {' '.join(vector_flags)}"
