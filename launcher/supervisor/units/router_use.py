"""What the router last said that it has loaded and is using."""

from typing import NamedTuple

from shard_proto.v1.control_pb2 import RouterGenerations


class RouterUse(NamedTuple):
    reported: RouterGenerations
    follows_intake: bool = False  # the latest one; until then, it may still let a request in anywhere

    @property
    def has_reported(self) -> bool:
        """Until a new router has, nothing is known of the requests that it takes over."""
        return self.reported.serial > 0

    def has_loaded(self, generation: int) -> bool:
        return generation in self.reported.loaded

    def why_unloadable(self, generation: int) -> str | None:
        return self.reported.unloadable.get(generation)

    def is_done_with(self, generation: int) -> bool:
        """Whether it has no request for this generation, and can get none."""
        return self.follows_intake and generation not in self.reported.in_use

    def is_busy(self, destination: str) -> bool:
        return destination in self.reported.busy

    def has_answered(self, worker: str, pid: int | None) -> bool:
        return bool(pid) and self.reported.answering_pids.get(worker) == pid

    def is_awaited(self, destination: str) -> bool:
        return destination in self.reported.awaited
