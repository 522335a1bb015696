"""The part of `launcher check` that shows several models: how each is used, and how they share the devices."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from launcher.wording import size

if TYPE_CHECKING:
    from launcher.config import Config
    from launcher.config.schema import ModelConfig
    from shard_proto.v1.control_pb2 import PlannedModel, PreflightResult


def describe_placement(
    result: "PreflightResult", config: "Config", plans: Sequence[dict[str, Any] | None]
) -> dict[str, Any]:
    """`plans` has the description of each model's plan."""
    checked = zip(config.models, result.models, plans, strict=False)  # None is checked if the host itself is unusable.
    models = [_describe_model(model, planned, plan) for model, planned, plan in checked]
    devices = _describe_devices(result, config)
    for model in models:
        model["takes_turns_with"] = _rivals(model["name"], devices)
    serves_something = any(plans) or bool(config.routed_workers)
    return {"would_start": serves_something and not result.problems, "models": models, "devices": devices}


def _describe_model(model: "ModelConfig", planned: "PlannedModel", plan: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "name": model.name,
        "task": (planned.plan.model.pooling.task or "generate") if plan else None,
        "load": model.load,
        "idle_timeout": model.idle_timeout,
        "adapters": [{"name": each.name, "bytes": each.size} for each in planned.plan.model.requests.adapters],
        "problems": list(planned.problems),
        "plan": plan,
    }


def _describe_devices(result: "PreflightResult", config: "Config") -> list[dict[str, Any]]:
    loads = {model.name: model.load for model in config.models}
    claims: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for model in result.models:
        for replica in model.plan.replicas:
            for device in replica.devices:
                claims[device][model.name] += replica.claim_bytes
    return [
        {
            "device": device,
            "capacity": capacity,
            "claims": [{"model": name, "load": loads[name], "bytes": taken} for name, taken in claims[device].items()],
        }
        for device, capacity in sorted(result.capacity.items())
    ]


def _on_demand(device: dict[str, Any]) -> tuple[dict[str, int], int]:
    """The claims of the models that load on demand, and the room that the others leave them."""
    claims = {claim["model"]: claim["bytes"] for claim in device["claims"] if claim["load"] == "demand"}
    always_taken = sum(claim["bytes"] for claim in device["claims"] if claim["load"] == "start")
    return claims, device["capacity"] - always_taken


def _rivals(name: str, devices: Sequence[dict[str, Any]]) -> list[str]:
    """The models that can never be loaded at the same time as this one."""
    rivals = []
    for claims, room in map(_on_demand, devices):
        if name in claims:
            rivals += [other for other in claims if other != name and claims[name] + claims[other] > room]
    return list(dict.fromkeys(rivals))


def use_rows(model: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "task", model["task"]
    load = "at the start" if model["load"] == "start" else "on demand"
    if model["idle_timeout"] is not None:
        load += f", until idle for {model['idle_timeout']:g} s"
    if model["takes_turns_with"]:
        load += f"; it takes turns with {', '.join(model['takes_turns_with'])}"
    yield "load", load
    for adapter in model["adapters"]:
        yield "adapter", f"{adapter['name']}, {size(adapter['bytes'])}"


def device_rows(devices: Sequence[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for device in devices:
        if not device["claims"]:
            yield "device", f"{device['device']} is not used"
            continue
        yield "device", f"{device['device']}, with {size(device['capacity'])} for models"
        for claim in device["claims"]:
            when = "" if claim["load"] == "start" else ", on demand"
            yield "  holds", f"{claim['model']}: {size(claim['bytes'])}{when}"
        claims, room = _on_demand(device)
        if sum(claims.values()) > room:
            yield "  turns", "the models on demand do not all fit at once, so the one that is longest idle makes way"
