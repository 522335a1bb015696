"""Decides how many replicas a Ray cluster gets, and what each one asks for. Its node plans the rest."""

from collections.abc import Mapping, Sequence

from launcher.config import Config
from launcher.errors import StartError
from launcher.preflight.plan.settings import given_or, impossible_settings
from shard.architecture.spec import ModelSpec
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan

_LEFT_TO_THE_NODE = 0


def plan_cluster(config: Config, spec: ModelSpec, nodes: Sequence[Mapping[str, float]]) -> Plan:
    """`nodes` has each node's resources. Unless the config says otherwise, a replica fills the smallest node."""
    shards = config.shards
    problems = impossible_settings(config, spec)
    if problems:
        raise StartError(*problems)

    resource = _resource(config, nodes)
    amounts = [int(node.get(resource, 0)) for node in nodes]
    smallest_node = min((amount for amount in amounts if amount), default=1)
    if resource == "GPU":
        most_ranks = 1 if spec.via_transformers else spec.max_ranks
        ranks = given_or(shards.tensor_parallel, min(smallest_node, most_ranks))
        threads = given_or(shards.threads, _LEFT_TO_THE_NODE)
        per_replica = ranks
    else:
        ranks = given_or(shards.tensor_parallel, 1)
        threads = given_or(shards.threads, max(1, smallest_node // ranks))
        per_replica = ranks * threads

    room = sum(amount // per_replica for amount in amounts)  # No replica spans two nodes.
    replica_count = given_or(shards.replicas, room)
    if replica_count == 0:
        raise StartError(
            f"no node of the Ray cluster has {per_replica} {resource}s for a replica; "
            "add one, or set shards.replicas to wait",
            exit_code=EXIT_TEMPORARY,
        )
    plan = Plan(
        device="cuda" if resource == "GPU" else "cpu",
        bundle={resource: per_replica},
        threads=threads,
        max_context=given_or(config.model.max_context, spec.max_positions),
        max_batch_size=given_or(shards.max_batch_size, _LEFT_TO_THE_NODE),
        quantize=config.model.quantize,
        via_transformers=spec.via_transformers,
    )
    for index in range(replica_count):
        plan.replicas.append(ReplicaPlan(devices=[f"bundle {index}"] * ranks, dtype=config.model.dtype))
    if replica_count > room:
        plan.warnings.append(f"the cluster has room for only {room} of {replica_count} replicas so far")
    return plan


def _resource(config: Config, nodes: Sequence[Mapping[str, float]]) -> str:
    """Ray's name for what the replicas run on."""
    if config.shards.device == "auto":
        return "GPU" if any("GPU" in node for node in nodes) else "CPU"
    return "GPU" if config.shards.device == "cuda" else "CPU"
