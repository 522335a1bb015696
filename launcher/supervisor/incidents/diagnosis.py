"""Turns a finding into an incident: what happened, the evidence, and what to do."""

import re
import signal
from datetime import UTC, datetime

from launcher import wording
from launcher.supervisor.incidents import evidence
from launcher.supervisor.incidents.causes import ADVICE
from launcher.supervisor.incidents.detector import Finding
from shard_proto.v1.inference_pb2 import Incident

_SIGNAL_CAUSES: dict[int, str] = {
    signal.SIGILL: "illegal_instruction",
    signal.SIGSEGV: "segfault",
    signal.SIGFPE: "segfault",
    signal.SIGTRAP: "aborted",
    signal.SIGBUS: "bus_error",
    signal.SIGABRT: "aborted",
}
_FRAME = re.compile(r'File "([^<"][^"]*)", line (\d+) in (.+)')
_MAX_TRACEBACK = 16_000


def new_incident(cause: str, summary: str, **fields: object) -> Incident:
    time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Incident(time=time, cause=cause, summary=summary[:2000], advice=ADVICE[cause], **fields)  # type: ignore[arg-type]


def diagnose(finding: Finding, oom: evidence.OomWatch, now: float) -> Incident:
    child, facts, stack = finding.culprit, list(finding.evidence), finding.stacks
    child.process.read_all_output()
    end = None if finding.stalled_for is not None else child.process.exit
    failure = (finding.witness or child).failure
    if finding.stalled_for is not None:
        cause, what = "stalled", f"made no progress for {finding.stalled_for:.1f} s"
        what += ": it had been stopped" if finding.stopped else ""
    elif failure:
        cause, stack = failure.cause, failure.traceback[-_MAX_TRACEBACK:]
        what = f"{'is out of step with its peers' if finding.witness else 'failed'}: {failure.summary}"
    elif end and end.signal:
        cause, what = (_SIGNAL_CAUSES.get(end.signal, "killed"), f"was killed by {evidence.signal_name(end.signal)}")
        if end.keeper_died:
            facts.append("the signal hit its keeper process, which takes its child with it")
        if end.signal == signal.SIGKILL and (counted := oom.claim(now)):
            cause, what = "host_oom", f"{what}: the host ran out of memory"
            facts += [*counted, f"the process's own peak was {wording.size(end.peak_bytes)}"]
        if frame := _FRAME.search(stack.rpartition("Current thread")[2]):
            facts.append(f"it was in {frame[3]}, {frame[1]} line {frame[2]}")
        if end.signal == signal.SIGILL:
            facts.append(evidence.processor())
    else:
        cause, what = "exited", f"exited with code {end and end.code}"

    incident = new_incident(
        cause,
        f"{child.name} {what}",
        signal=evidence.signal_name(end.signal) if end and end.signal else None,
        exit_code=end.code if end else None,
        phase=child.phase.label,
        evidence=facts,
        stack=stack,
        log_tail=child.process.tail,
        **child.tags,
    )
    if finding.stopped:
        incident.advice = ADVICE["stopped"]
    return incident
