"""Tells a kill for memory from any other SIGKILL, by the kernel's own counter."""

from collections import deque

from launcher import wording
from launcher.host.cgroup import Cgroups

_LOOK_EVERY = 1.0
_CLAIM_WITHIN = 10.0  # a large process takes a while to die after the kernel has counted it
_MOST_UNCLAIMED = 64


class OomWatch:
    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._kills = cgroups.oom_kills()
        self._looked_at = 0.0
        # When each kill was seen that no incident has accounted for. One kill explains at most one death.
        self._unclaimed: deque[float] = deque(maxlen=_MOST_UNCLAIMED)

    def observe(self, now: float) -> None:
        if now - self._looked_at >= _LOOK_EVERY:
            self._read_counter(now)

    def claim(self, now: float) -> list[str]:
        """The evidence, if the kernel has just killed a process that no incident has accounted for."""
        self._read_counter(now)
        if not self._unclaimed:
            return []
        seen_at = self._unclaimed.pop()
        if now - seen_at > _CLAIM_WITHIN:
            return []
        return [f"the kernel's oom_kill counter rose to {self._kills}", self._describe_limit()]

    def _read_counter(self, now: float) -> None:
        kills = self._cgroups.oom_kills()
        new_kills = min(_MOST_UNCLAIMED, kills - self._kills)
        self._unclaimed.extend(now for _ in range(new_kills))
        self._kills = kills
        self._looked_at = now

    def _describe_limit(self) -> str:
        limit = self._cgroups.memory_limit()
        text = f"the cgroup's limit is {wording.size(limit)}" if limit else "no cgroup limit is set"
        if peak := self._cgroups.memory_peak():
            text += f", and its peak was {wording.size(peak)}"
        return text
