"""Decides how many replicas a Ray cluster gets, and what each one asks for. Its node plans the rest."""

from collections.abc import Mapping, Sequence

from launcher.config import Config
from launcher.errors import StartError
from launcher.preflight.plan.make import impossible_settings
from shard.architecture.spec import ModelSpec
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan


def plan_cluster(config: Config, spec: ModelSpec, nodes: Sequence[Mapping[str, float]]) -> Plan:
    """`nodes` has each node's resources."""
    shards = config.shards
    if problems := impossible_settings(config, spec):
        raise StartError(*problems)
    on_gpus = shards.device == "cuda" or (shards.device == "auto" and any("GPU" in node for node in nodes))
    resource = "GPU" if on_gpus else "CPU"
    amounts = [amount for node in nodes if (amount := int(node.get(resource, 0)))]
    smallest = min(amounts, default=1)
    ranks = min(smallest, spec.heads) if on_gpus and not spec.via_transformers else 1
    ranks = ranks if shards.tensor_parallel == "auto" else shards.tensor_parallel
    threads = shards.threads if shards.threads != "auto" else 0 if on_gpus else max(1, smallest // ranks)
    each = ranks if on_gpus else ranks * threads
    room = sum(amount // each for amount in amounts)
    if not (count := room if shards.replicas == "auto" else shards.replicas):
        raise StartError(
            f"no node of the Ray cluster has {each} {resource}s for a replica; add one, or set shards.replicas to wait",
            exit_code=EXIT_TEMPORARY,
        )
    return Plan(
        device="cuda" if on_gpus else "cpu",
        bundle={resource: each},
        replicas=[ReplicaPlan(devices=[f"bundle {index}"] * ranks, dtype=config.model.dtype) for index in range(count)],
        threads=threads,
        max_context=spec.max_positions if config.model.max_context == "auto" else config.model.max_context,
        max_batch_size=0 if shards.max_batch_size == "auto" else shards.max_batch_size,
        quantize=config.model.quantize,
        warnings=[f"the cluster has room for only {room} of {count} replicas so far"] * (count > room),
    )
