"""The case against one request that may be crashing shards."""

from dataclasses import dataclass, field

# The first token of an attempt comes from the prefill. Only the second shows that decoding works too.
_TOKENS_TO_CLEAR = 2
_CRASHES_TO_SUSPECT = 2
_CRASHES_ALONE_TO_CONVICT = 2


@dataclass
class Suspicion:
    crashed: list[int] = field(default_factory=list)  # the replica of each crash since it last made headway
    crashes_alone: int = 0
    _tokens: int = 0

    @property
    def must_run_alone(self) -> bool:
        return len(self.crashed) >= _CRASHES_TO_SUSPECT

    @property
    def convicted(self) -> bool:
        return self.crashes_alone >= _CRASHES_ALONE_TO_CONVICT

    def note_crash(self, replica: int) -> None:
        self.crashes_alone += self.must_run_alone
        self.crashed.append(replica)
        self._tokens = 0

    def note_token(self) -> bool:
        """Whether this token clears the request."""
        self._tokens += 1
        return self._tokens >= _TOKENS_TO_CLEAR
