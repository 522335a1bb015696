"""The requests that have been found to crash shards. The supervisor keeps them, so that every router refuses them."""

from launcher.supervisor.processes.clock import Clock
from shard_proto.v1.control_pb2 import Blame

_REMEMBERED_FOR = 3600.0  # not for good, since a fault that comes and goes can frame a request
_MOST_REMEMBERED = 1000


class Blames:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._blames: list[tuple[float, Blame]] = []  # each with its time, oldest first

    @property
    def current(self) -> list[Blame]:
        return [blame for time, blame in self._blames if self._clock.now - time < _REMEMBERED_FOR]

    def add(self, blame: Blame) -> None:
        self._blames.append((self._clock.now, blame))
        del self._blames[:-_MOST_REMEMBERED]
