"""`launcher check`."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.options import Arguments, AsJson, Model, Settings, config_source
from launcher.wording import printable, size

if TYPE_CHECKING:
    from launcher.config import Config
    from shard_proto.v1.control_pb2 import Plan, PreflightResult

_OF_PLAN = ("device", "quantize", "threads", "max_context", "max_batch_size", "max_step_tokens")
_OF_GROUP = ("dtype", "compute_dtype", "weight_dtype", "weight_bytes", "cache_bytes", "cache_tokens")

HardwareFile = Annotated[
    Path | None,
    typer.Option("--hardware", metavar="FILE", help="Plan for the machine in this JSON file, as --json prints it."),
]


def check(
    arguments: Arguments = None,
    model: Model = None,
    settings: Settings = None,
    hardware: HardwareFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the hardware, the plan and every problem, without loading the model."""
    checked = _preflight(config_source(arguments, model, settings)[0], hardware)
    report = {
        "ok": not checked.problems,
        "problems": list(checked.problems),
        "hardware": json.loads(checked.hardware_json or "null"),
        "plan": _describe(checked.plan) if checked.HasField("plan") else None,
        "worker_gpus": {name: list(group.devices) for name, group in sorted(checked.worker_gpus.items())},
    }
    print(json.dumps(report, indent=2) if as_json else printable(_readable(report)))
    raise typer.Exit(checked.exit_code)


def _preflight(load: Callable[[], "Config"], hardware: Path | None) -> "PreflightResult":
    from launcher import logs
    from launcher.errors import StartError
    from launcher.host.hardware import read_overrides
    from launcher.supervisor import main
    from shard_proto.v1.control_pb2 import PreflightResult

    try:
        loaded, facts = load(), read_overrides(hardware) if hardware else ""
        sink = logs.configure(loaded.log)
        try:
            return main.check(loaded, facts, sink)
        finally:
            sink.close()
    except StartError as error:
        return PreflightResult(problems=error.problems, exit_code=error.exit_code)


def _describe(plan: "Plan") -> dict[str, Any]:
    """The first replica's choices stand at the top; `groups` has each one's, which differ with mixed cards."""
    model = {"model": plan.model.name, "family": plan.model.family, "folder": plan.model.folder}
    remarks = {"notes": list(plan.notes), "warnings": list(plan.warnings)}
    if plan.bundle:
        bundles = [dict(plan.bundle)] * len(plan.replicas)
        return {**model, "device": plan.device, "max_context": plan.max_context, "bundles": bundles, **remarks}
    groups = [
        {
            "devices": list(group.devices),
            "attention": group.backends[0],
            "fallbacks": group.backends[1:],
            "rejected": dict(sorted(group.rejected.items())),
            **{name: getattr(group, name) for name in _OF_GROUP},
        }
        for group in plan.replicas
    ]
    return {
        **model,
        "cpu_isa": plan.cpu_isas[0],
        "tensor_parallel": len(plan.replicas[0].devices),
        "replicas": [group["devices"] for group in groups],
        **{name: value for name, value in groups[0].items() if name != "devices"},
        **{name: getattr(plan, name) for name in _OF_PLAN},
        "groups": groups,
        **remarks,
    }


def _readable(report: dict[str, Any]) -> str:
    rows = [
        *(_hardware_rows(report["hardware"]) if report["hardware"] else []),
        *(_plan_rows(report["plan"]) if report["plan"] else []),
        *(("worker", f"{name}: {', '.join(uuids) or 'no GPU'}") for name, uuids in report["worker_gpus"].items()),
        *(("problem", problem) for problem in report["problems"]),
    ]
    verdict = "OK" if report["ok"] else "This server would not start."
    return "\n".join([*(f"{label:12} {text}".rstrip() for label, text in rows), "", verdict])


def _hardware_rows(host: dict[str, Any]) -> Iterator[tuple[str, str]]:
    limit = f", cgroup limit {size(host['cgroup_memory_limit'])}" if host["cgroup_memory_limit"] else ""
    yield "CPU", f"{host['cpu_model']}, {host['cpu_cores']} usable cores"
    yield "memory", f"{size(host['host_memory_available'])} available of {size(host['host_memory'])}{limit}"
    build = f"CUDA {host['torch_cuda']}" if host["torch_cuda"] else "CPU only"
    driver = f"; driver {host['driver_version']}" if host["driver_version"] else ""
    yield "torch", f"{host['torch_version'].partition('+')[0]}, {build}{driver}"
    for index, gpu in enumerate(host["gpus"]):
        free = gpu["memory_total"] if gpu["memory_free"] is None else gpu["memory_free"]
        facts = f"capability {gpu['compute_capability']}, {size(free)} free of {size(gpu['memory_total'])}"
        tenants = f", {len(gpu['tenants'])} other processes" if gpu["tenants"] else ""
        yield f"GPU {index}", f"{gpu['name']}, {gpu['error'] or facts}{tenants} ({gpu['uuid']})"
    yield "", ""


def _plan_rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "model", f"{plan['model']} ({plan['family']}), context of {plan['max_context']:,} tokens"
    for index, bundle in enumerate(plan.get("bundles", ())):
        yield f"replica {index}", ", ".join(f"{count:g} {name} from Ray" for name, count in bundle.items())
    yield from _group_rows(plan) if "groups" in plan else ()
    yield from (("note", note) for note in plan["notes"])
    yield from (("warning", warning) for warning in plan["warnings"])


def _group_rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    said = None
    for index, group in enumerate(plan["groups"]):
        yield f"replica {index}", ", ".join(group["devices"])
        rows = [
            ("  types", f"{group['weight_dtype']} weights, {group['compute_dtype']} arithmetic"),
            ("  per shard", f"{size(group['weight_bytes'])} of weights, up to {size(group['cache_bytes'])} of cache"),
            ("  cache", f"{group['cache_tokens']:,} tokens"),
            ("  back end", ", then ".join([group["attention"], *group["fallbacks"]])),
            *(("  not", f"{name}: {reason}") for name, reason in group["rejected"].items()),
        ]
        yield from rows if rows != said else []
        said = rows
    yield "threads", f"{plan['threads']} per shard, {plan['cpu_isa']}"
