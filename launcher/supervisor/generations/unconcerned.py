"""Which replicas and packed weights a changed config does not concern, so that a reload can keep them."""

from collections.abc import Collection

from launcher.config import Config
from shard.checkpoint.identity import surely_have_same_bytes
from shard_proto.v1.control_pb2 import Plan, ReplicaPlan

# No shard reads these. The weights and the replicas are compared apart from the rest.
_IGNORED_IN_PLAN = ("generation", "notes", "warnings", "replicas")
_IGNORED_IN_MODEL = (
    "name",
    "weights",
    "tokenizer_file",
    "chat_template",
    "tool_template",
    "requests",
    "no_chat_reason",
    "chat_stops",
    "special_tokens",
)
_IGNORED_IN_REPLICA = ("standby", "rejected", "shared", "claim_bytes")
# These follow the memory that happens to be free.
_MEASURED_IN_REPLICA = ("cache_tokens", "cache_bytes", "memory_budget", "prefix_cache_tokens")
_WHICH_REPLICAS_EXIST = {"replicas", "gpus"}


def unconcerned_replicas(
    old_config: Config, old: Plan, new_config: Config, new: Plan, healthy: Collection[int], crowded: Collection[str]
) -> list[int]:
    """The indexes, among `healthy`, of the replicas that would start under the new plan just as they run now."""
    if not shards_read_the_same(old_config, old, new_config, new):
        return []

    # On a CPU the replicas divide one memory, so a change in their number concerns the cache of each.
    has_same_room = new.device == "cuda" or len(old.replicas) == len(new.replicas)
    # A shard that shares its device must have the very size that the other models' plans count on.
    may_differ_in_size = has_same_room and not any(replica.claim_bytes for replica in new.replicas)
    ignored = _IGNORED_IN_REPLICA + _MEASURED_IN_REPLICA if may_differ_in_size else _IGNORED_IN_REPLICA
    same = [
        index
        for index, (before, after) in enumerate(zip(old.replicas, new.replicas, strict=False))
        if index in healthy and _without(before, ignored) == _without(after, ignored)
    ]
    # One that stays cannot make way for a new one.
    needed = {device for index, each in enumerate(new.replicas) if index not in same for device in each.devices}
    return [index for index in same if not needed.intersection(crowded, old.replicas[index].devices)]


def packs_the_same(old: Plan, new: Plan) -> bool:
    """Whether the shards of each rank would make the very same packed matrices under both plans."""
    return surely_have_same_bytes(old.model.weights, new.model.weights) and _for_packing(old) == _for_packing(new)


def _for_packing(plan: Plan) -> tuple[object, ...]:
    replica = plan.replicas[0]  # on a CPU they are all alike
    return _for_shards(plan).model, plan.device, plan.quantize, len(replica.devices), replica.weight_dtype


def shards_read_the_same(old_config: Config, old: Plan, new_config: Config, new: Plan) -> bool:
    old_settings = old_config.shards.model_dump(exclude=_WHICH_REPLICAS_EXIST)
    if old_settings != new_config.shards.model_dump(exclude=_WHICH_REPLICAS_EXIST):
        return False
    if new.bundle and not _nodes_read_the_same(old_config, new_config, new):
        return False
    return surely_have_same_bytes(old.model.weights, new.model.weights) and _for_shards(old) == _for_shards(new)


def _nodes_read_the_same(old: Config, new: Config, plan: Plan) -> bool:
    """A node has a supervisor and a plan of its own. Only a commit on the hub tells that its weights are the same."""
    sections = ("model", "supervisor", "log", "cluster")
    return bool(plan.model.commit) and all(getattr(old, name) == getattr(new, name) for name in sections)


def _for_shards(plan: Plan) -> Plan:
    copy = Plan()
    copy.CopyFrom(plan)
    for field in _IGNORED_IN_PLAN:
        copy.ClearField(field)  # type: ignore[arg-type]
    for field in _IGNORED_IN_MODEL:
        copy.model.ClearField(field)  # type: ignore[arg-type]
    return copy


def _without(replica: ReplicaPlan, fields: Collection[str]) -> dict[str, object]:
    return {field.name: value for field, value in replica.ListFields() if field.name not in fields}
