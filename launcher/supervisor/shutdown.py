"""The stages of stopping, each with a deadline."""

from dataclasses import dataclass

from launcher.errors import StartError

_LAST_WORDS = 3.0  # for the router to tell its clients why their requests end


@dataclass(frozen=True)
class Shutdown:
    refuse_at: float  # no new requests
    abort_at: float  # live requests fail
    reason: str
    error: StartError | None = None

    @classmethod
    def drain(cls, now: float, delay: float, timeout: float) -> "Shutdown":
        reason = f"the server is stopping, and supervisor.drain_timeout ({timeout:g} s) has passed"
        return cls(now + delay, now + delay + timeout, reason)

    @classmethod
    def at_once(cls, now: float, error: StartError | None = None) -> "Shutdown":
        return cls(now, now, f"the server failed: {error}" if error else "the server was stopped", error)

    @property
    def kill_at(self) -> float:
        return self.abort_at + _LAST_WORDS
