"""The log lines that tell the operator what was planned, and that the server is ready."""

import json
import shlex
from collections.abc import Mapping, Sequence

import structlog

from launcher import wording
from launcher.config import Config
from launcher.supervisor.ports import Ports
from shard_proto.v1.control_pb2 import Plan

_EXAMPLE_TOKENS = 32


def warn_if_exposed(ports: Ports, config: Config) -> None:
    if ports.exposed and not config.has_keys:
        structlog.get_logger().warning(
            f"anyone who can reach {ports.host} can use this server and read its status; set server.api_key_file"
        )


def announce_plan(plan: Plan, log_fields: Mapping[str, str]) -> None:
    log = structlog.get_logger().bind(**log_fields)
    for note in plan.notes:
        log.info(note)
    for warning in plan.warnings:
        log.warning(warning)
    if plan.bundle:
        log.info("plan", replicas=len(plan.replicas), bundle=dict(plan.bundle), max_context=plan.max_context)
        return
    first = plan.replicas[0]
    log.info(
        "plan",
        route="transformers" if plan.via_transformers else "native",
        device=plan.device,
        dtype=first.dtype,
        attention=first.backends[0],
        cpu_isa=plan.cpu_isas[0],
        replicas=len(plan.replicas),
        tensor_parallel=len(first.devices),
        max_context=plan.max_context,
        threads=plan.threads,
        weights=wording.size(first.weight_bytes),
        cache=wording.size(first.cache_bytes),
        cache_tokens=first.cache_tokens,
        bytes_per_token=first.bytes_per_token,
        **({"bytes_per_state": first.bytes_per_state} if first.bytes_per_state else {}),
    )


def announce_ready(plans: Sequence[Plan], ports: Ports, config: Config, seconds: float) -> None:
    log = structlog.get_logger()
    scheme = "https" if config.server.tls_cert else "http"
    url = f"{scheme}://{ports.address(ports.http_port, for_clients=True)}"
    if not plans:
        log.info("ready", http=url, status_page=f"{url}/ui", seconds=round(seconds, 1))
    for plan in plans:
        log.info(
            "ready",
            model=plan.model.name,
            http=url,
            status_page=f"{url}/ui",
            grpc=ports.address(ports.grpc_port, for_clients=True),
            seconds=round(seconds, 1),
            example=_example_request(plan, url, needs_key=config.has_keys),
        )


def _example_request(plan: Plan, url: str, *, needs_key: bool) -> str:
    route, fields = _example_call(plan)
    body = {"model": plan.model.name, **fields}
    words = ["curl", url + route]
    if needs_key:
        words += ["-H", '"Authorization: Bearer $LAUNCHER_API_KEY"']
    words += ["-H", "'Content-Type: application/json'", "-d", shlex.quote(json.dumps(body))]
    return " ".join(words)


def _example_call(plan: Plan) -> tuple[str, dict[str, object]]:
    question = "What is the capital of France?"
    if plan.model.pooling.task == "embed":
        return "/v1/embeddings", {"input": question}
    if plan.model.pooling.task == "rerank":
        return "/v1/rerank", {"query": question, "documents": ["Rome is in Italy.", "Paris is in France."]}
    limits = {"max_tokens": min(_EXAMPLE_TOKENS, plan.max_context // 4), "temperature": 0}
    if plan.model.chat_template:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": question}], **limits}
    return "/v1/completions", {"prompt": "The capital of France is", **limits}
