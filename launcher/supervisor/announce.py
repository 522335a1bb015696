"""Tells the operator how a start is going: bars on a terminal, lines in any log, then the banner."""

import json
import shlex
from collections.abc import Sequence

import structlog

from launcher import wording
from launcher.config.schema import ServerConfig
from launcher.logs.console import Activity
from launcher.logs.sink import Sink
from launcher.supervisor.ports import Ports
from launcher.supervisor.processes.child import Child
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Plan

_REPEAT_AFTER = 5.0
_FRAME = 0.1


class Narrator:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._told: dict[Child, tuple[Phase, float]] = {}
        self._drawn_at: float | None = None

    def follow(self, children: Sequence[Child], now: float) -> None:
        working = [child for child in children if child.phase not in (Phase.STARTING, Phase.WAITING, Phase.SERVING)]
        self._told = {child: told for child, told in self._told.items() if child in working}
        for child in working:
            phase, when = self._told.get(child, (None, 0.0))
            if not self._sink.animated and (phase != child.phase or now - when >= _REPEAT_AFTER):
                self._told[child] = child.phase, now
                self._log_phase(child, now - child.phase_began)
        if not working and self._drawn_at is not None:
            self._sink.show([])
            self._drawn_at = None
        elif working and now - (self._drawn_at or -_FRAME) >= _FRAME:
            self._drawn_at = now
            self._sink.show(
                [
                    Activity(
                        each.name, each.phase.label, now - each.phase_began, each.progress.done, each.progress.total
                    )
                    for each in working
                ]
            )

    @staticmethod
    def _log_phase(child: Child, seconds: float) -> None:
        done, total = child.progress.done, child.progress.total
        fields = {"bytes": done, "total_bytes": total} if total else {}
        if total and seconds:
            fields["bytes_per_second"] = int(done / seconds)
        child.log.info(child.phase.label, **fields)


def warn_if_exposed(ports: Ports, server: ServerConfig) -> None:
    if ports.exposed and not server.api_key:
        structlog.get_logger().warning(
            f"anyone who can reach {ports.host} can use this server and read its status; set server.api_key_file"
        )


def announce_plan(plan: Plan) -> None:
    log = structlog.get_logger()
    for note in plan.notes:
        log.info(note)
    for warning in plan.warnings:
        log.warning(warning)
    if plan.bundle:
        log.info("plan", replicas=len(plan.replicas), bundle=dict(plan.bundle), max_context=plan.max_context)
        return
    log.info(
        "plan",
        device=plan.device,
        dtype=plan.replicas[0].dtype,
        attention=plan.replicas[0].backends[0],
        cpu_isa=plan.cpu_isas[0],
        replicas=len(plan.replicas),
        tensor_parallel=len(plan.replicas[0].devices),
        max_context=plan.max_context,
        threads=plan.threads,
        weights=wording.size(plan.replicas[0].weight_bytes),
    )


def announce_ready(plan: Plan | None, ports: Ports, server: ServerConfig, seconds: float) -> None:
    url = f"{'https' if server.tls_cert else 'http'}://{ports.address(ports.http_port, for_clients=True)}"
    if plan is None:
        structlog.get_logger().info("ready", http=url, seconds=round(seconds, 1))
        return
    ask: dict[str, object]
    if plan.model.chat_template:
        route, ask = ("chat/completions", {"messages": [{"role": "user", "content": "What is the capital of France?"}]})
    else:
        route, ask = "completions", {"prompt": "The capital of France is"}
    body = json.dumps({"model": plan.model.name, **ask, "max_tokens": min(32, plan.max_context // 4), "temperature": 0})
    key = ' -H "Authorization: Bearer $LAUNCHER_API_KEY"' if server.api_key else ""
    structlog.get_logger().info(
        "ready",
        model=plan.model.name,
        http=url,
        grpc=ports.address(ports.grpc_port, for_clients=True),
        seconds=round(seconds, 1),
        example=f"curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}",
    )
