"""Gives each replica a number that is unique in the server, for as long as its model has that replica."""

from collections.abc import Mapping
from itertools import count

from shard_proto.v1.control_pb2 import Plan


class ReplicaIds:
    def __init__(self) -> None:
        self._by_model: dict[str, list[int]] = {}

    def of(self, name: str, plan: Plan) -> list[int]:
        """By index. New ones are the lowest that are free."""
        ids = self._by_model.setdefault(name, [])
        taken = {number for each in self._by_model.values() for number in each}
        free = (number for number in count() if number not in taken)
        while len(ids) < len(plan.replicas):
            ids.append(next(free))
        return ids[: len(plan.replicas)]

    def all_of(self, name: str) -> list[int]:
        """During a reload, under both configs."""
        return self._by_model.get(name, [])

    def pass_on(self, old_name: str, new_name: str) -> None:
        self._by_model[new_name] = self._by_model.setdefault(old_name, [])

    def keep_only(self, plans: Mapping[str, Plan]) -> None:
        self._by_model = {name: self.of(name, plan) for name, plan in plans.items()}
