"""What `launcher check` prints: preflight's result as plain data, and that data as text."""

import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.cli.check_placement import describe_placement, device_rows, use_rows
from launcher.wording import cache_costs, listed, size

if TYPE_CHECKING:
    from launcher.config import Config
    from shard_proto.v1.control_pb2 import Plan, PreflightResult, ReplicaPlan

_LABEL_WIDTH = 12
_NARROWEST_TEXT = 30
_ROUTES = {"native": "native: shardkeeper's own code runs it", "transformers": "through transformers, which is slower"}
_FOR_ANOTHER_DEVICE = "needs device"  # how `shard_kernels.selection` begins that reason
_Row = tuple[str, str]
"""A label, and the text beside it."""


def as_dict(result: "PreflightResult", config: "Config") -> dict[str, Any]:
    plans = [_describe_plan(model.plan) if model.HasField("plan") else None for model in result.models]
    problems = list(result.problems)
    if config.serves_several:
        problems += [f"model {model.name}: {problem}" for model in result.models for problem in model.problems]
    report = {
        "ok": not problems,
        "problems": problems,
        "hardware": json.loads(result.hardware_json) if result.hardware_json else None,
        "plan": plans[0] if plans else None,
        "worker_gpus": {name: list(gpus.devices) for name, gpus in sorted(result.worker_gpus.items())},
    }
    if not _has_one_plain_model(result, config):
        report |= describe_placement(result, config, plans)
    return report


def _has_one_plain_model(result: "PreflightResult", config: "Config") -> bool:
    """Then `plan` says it all."""
    if config.serves_several:
        return False
    plans = [model.plan for model in result.models if model.HasField("plan")]
    if not plans:
        return True
    return config.model.load == "start" and not config.model.adapters and not plans[0].model.HasField("pooling")


def _describe_plan(plan: "Plan") -> dict[str, Any]:
    placement = _describe_cluster(plan) if plan.bundle else _describe_machine(plan)
    return {
        "model": plan.model.name,
        "family": plan.model.family,
        "route": "transformers" if plan.via_transformers else "native",
        "folder": plan.model.folder,
        **placement,
        "notes": list(plan.notes),
        "warnings": list(plan.warnings),
    }


def _describe_cluster(plan: "Plan") -> dict[str, Any]:
    return {
        "device": plan.device,
        "max_context": plan.max_context,
        "bundles": [dict(plan.bundle) for _ in plan.replicas],
    }


def _describe_machine(plan: "Plan") -> dict[str, Any]:
    """The first replica's choices stand at the top. `groups` has those of each, which differ with mixed cards."""
    first = plan.replicas[0]
    return {
        "cpu_isa": plan.cpu_isas[0],
        "tensor_parallel": len(first.devices),
        "replicas": [list(replica.devices) for replica in plan.replicas],
        **_describe_choices(first),
        "device": plan.device,
        "quantize": plan.quantize,
        "weights_checked": bool(plan.model.weights),
        "threads": plan.threads,
        "max_context": plan.max_context,
        "max_batch_size": plan.max_batch_size,
        "max_step_tokens": plan.max_step_tokens,
        "groups": [{"devices": list(replica.devices), **_describe_choices(replica)} for replica in plan.replicas],
    }


def _describe_choices(replica: "ReplicaPlan") -> dict[str, Any]:
    return {
        "attention": replica.backends[0],  # This is the public name of the back end's field.
        "fallbacks": replica.backends[1:],
        "rejected": dict(sorted(replica.rejected.items())),
        "dtype": replica.dtype,
        "compute_dtype": replica.compute_dtype,
        "weight_dtype": replica.weight_dtype,
        "quantised": replica.quantised,
        "rounds_activations": replica.rounds_activations,
        "weight_bytes": replica.weight_bytes,
        "total_weight_bytes": replica.total_weight_bytes,
        "cache_bytes": replica.cache_bytes,
        "cache_tokens": replica.cache_tokens,
        "bytes_per_token": replica.bytes_per_token,
        "bytes_per_old_token": replica.bytes_per_old_token,
        "bytes_per_state": replica.bytes_per_state,
    }


def as_text(report: dict[str, Any], width: int | None = None) -> str:
    """`report` is what `as_dict` returned. `width` is the terminal's, and None for a file or a pipe."""
    rows = "\n".join(_line(label, text, width) for label, text in _rows(report))
    return f"{rows.rstrip()}\n\n{_verdict(report)}"


def _line(label: str, text: str, width: int | None) -> str:
    lines = text.splitlines()
    if width:
        room = max(width - _LABEL_WIDTH - 1, _NARROWEST_TEXT)
        wrapper = textwrap.TextWrapper(room, break_long_words=False, break_on_hyphens=False)
        lines = [part for line in lines for part in wrapper.wrap(line)]
    margin = "\n" + " " * (_LABEL_WIDTH + 1)
    return f"{label:{_LABEL_WIDTH}} {margin.join(lines)}".rstrip()


def _verdict(report: dict[str, Any]) -> str:
    if report["ok"]:
        return "OK"
    if not report.get("would_start"):
        return "This server would not start."
    left_out = [model["name"] for model in report["models"] if model["problems"]]
    return f"This server would start without {', '.join(left_out)}."


def _rows(report: dict[str, Any]) -> Iterator[_Row]:
    if report["hardware"]:
        yield from _hardware_rows(report["hardware"])
        yield "", ""
    if "models" in report:
        for model in report["models"]:
            yield from _model_rows(model)
            yield "", ""
        yield from device_rows(report["devices"])
    elif report["plan"]:
        yield from _plan_rows(report["plan"])
    for name, uuids in report["worker_gpus"].items():
        gpus = ", ".join(uuids) or "no GPU"
        yield "worker", f"{name}: {gpus}"
    for problem in report["problems"]:
        yield "problem", problem


def _model_rows(model: dict[str, Any]) -> Iterator[_Row]:
    if not model["plan"]:
        yield "model", f"{model['name']} cannot be served; see its problems below"
        return
    heading, *details = _plan_rows(model["plan"])
    yield heading
    yield from use_rows(model)
    yield from details


def _hardware_rows(hardware: dict[str, Any]) -> Iterator[_Row]:
    yield "CPU", f"{hardware['cpu_model']}, {hardware['cpu_cores']} usable cores"
    yield "memory", _memory_text(hardware)
    yield "torch", _torch_text(hardware)
    if hardware["driver_error"]:
        yield "GPU", f"a card is there, but its driver does not answer: {hardware['driver_error']}"
    elif not hardware["gpus"]:
        is_hidden = hardware["cuda_visible_devices"] == ""
        yield "GPU", "none is visible, since CUDA_VISIBLE_DEVICES is empty" if is_hidden else "no NVIDIA GPU was found"
    for index, gpu in enumerate(hardware["gpus"]):
        yield f"GPU {index}", _gpu_text(gpu)


def _memory_text(hardware: dict[str, Any]) -> str:
    text = f"{size(hardware['host_memory_available'])} available of {size(hardware['host_memory'])}"
    if hardware["cgroup_memory_limit"]:
        text += f", cgroup limit {size(hardware['cgroup_memory_limit'])}"
    return text


def _torch_text(hardware: dict[str, Any]) -> str:
    version = hardware["torch_version"].partition("+")[0]
    build = f"CUDA {hardware['torch_cuda']}" if hardware["torch_cuda"] else "CPU only"
    text = f"{version}, {build}"
    if hardware["driver_version"]:
        text += f"; driver {hardware['driver_version']}"
    return text


def _gpu_text(gpu: dict[str, Any]) -> str:
    free = gpu["memory_total"] if gpu["memory_free"] is None else gpu["memory_free"]
    facts = f"capability {gpu['compute_capability']}, {size(free)} free of {size(gpu['memory_total'])}"
    text = f"{gpu['name']}, {gpu['error'] or facts}"
    if gpu["tenants"]:
        text += f", {len(gpu['tenants'])} other processes"
    return f"{text} ({gpu['uuid']})"


def _plan_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    yield "model", f"{plan['model']} ({plan['family']}), context of {plan['max_context']:,} tokens"
    yield "route", _ROUTES[plan["route"]]
    if "bundles" in plan:
        yield from _cluster_rows(plan)
    else:
        yield from _machine_rows(plan)
    for note in plan["notes"]:
        yield "note", note
    for warning in plan["warnings"]:
        yield "warning", warning


def _cluster_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    for index, bundle in enumerate(plan["bundles"]):
        resources = [f"{amount:g} {resource} from Ray" for resource, amount in bundle.items()]
        yield f"replica {index}", ", ".join(resources)


def _machine_rows(plan: dict[str, Any]) -> Iterator[_Row]:
    """A replica's choices are left out where they are those of the replica above it."""
    previous_choices = None
    for index, replica in enumerate(plan["groups"]):
        yield f"replica {index}", f"runs on {listed(replica['devices'])}"
        choices = list(_choice_rows(replica))
        if choices != previous_choices:
            yield from choices
        previous_choices = choices
    yield "threads", f"each shard has {plan['threads']}, and uses the CPU's {plan['cpu_isa']} instructions"


def _choice_rows(replica: dict[str, Any]) -> Iterator[_Row]:
    weights = "quantised" if replica["quantised"] else replica["weight_dtype"]
    rounding = " on activations that may be rounded" if replica["rounds_activations"] else ""
    yield "  types", f"{weights} weights, {replica['compute_dtype']} arithmetic{rounding}"
    if len(replica["devices"]) > 1:
        yield "  weights", f"{size(replica['total_weight_bytes'])} on {len(replica['devices'])} shards"
    yield from _memory_rows(replica)
    yield from _backend_rows(replica)


def _backend_rows(replica: dict[str, Any]) -> Iterator[_Row]:
    """It goes without saying that a GPU's back ends do not run on a CPU, and the other way round."""
    text = f"the {replica['attention']} kernels do the arithmetic"
    if replica["fallbacks"]:
        text += f"; if they fail, the server falls back to {listed(replica['fallbacks'], 'and then')}"
    yield "  back end", text
    for backend, reason in replica["rejected"].items():
        if not reason.startswith(_FOR_ANOTHER_DEVICE):
            yield "", f"{backend} is not used, because it {reason}"


def _memory_rows(replica: dict[str, Any]) -> Iterator[_Row]:
    weights = f"{size(replica['weight_bytes'])} of weights"
    if not replica["cache_bytes"]:  # an encoder
        yield "  per shard", weights
        return
    yield "  per shard", f"{weights}, up to {size(replica['cache_bytes'])} of cache"
    costs = cache_costs(replica["bytes_per_token"], replica["bytes_per_old_token"], replica["bytes_per_state"])
    yield "  cache", f"it holds {replica['cache_tokens']:,} tokens; a shard takes {costs}"
