"""The case against requests that may be crashing shards."""

from collections import OrderedDict
from dataclasses import dataclass, field

# The first step of an attempt is its prefill. Only the second shows that decoding works too.
_STEPS_TO_CLEAR = 2
_CRASHES_TO_SUSPECT = 2
_CRASHES_ALONE_TO_CONVICT = 2
_REMEMBERED = 10_000


@dataclass
class _Case:
    crashed: list[int] = field(default_factory=list)  # the replica of each crash since it last made headway
    crashes_alone: int = 0
    steps: int = 0


class Suspicions:
    """By a request's fingerprint, so that the case goes on when a client times out and sends it again."""

    def __init__(self) -> None:
        self._cases: OrderedDict[int, _Case] = OrderedDict()

    def must_run_alone(self, fingerprint: int) -> bool:
        return fingerprint in self._cases and len(self._cases[fingerprint].crashed) >= _CRASHES_TO_SUSPECT

    def note_crash(self, fingerprint: int, replica: int, *, alone: bool) -> list[int]:
        """If this crash convicts the request, returns the replica of each crash that it caused."""
        case = self._cases.setdefault(fingerprint, _Case())
        case.crashed.append(replica)
        case.crashes_alone, case.steps = case.crashes_alone + alone, 0
        if len(self._cases) > _REMEMBERED:
            self._cases.popitem(last=False)
        return self._cases.pop(fingerprint).crashed if case.crashes_alone >= _CRASHES_ALONE_TO_CONVICT else []

    def note_step(self, fingerprint: int, *, finished: bool) -> bool:
        """For a step that gave the request a token. Returns whether nothing stands against it any more."""
        if case := self._cases.get(fingerprint):
            case.steps += 1
            if case.steps < _STEPS_TO_CLEAR and not finished:
                return False
            del self._cases[fingerprint]
        return True
