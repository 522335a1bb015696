"""The stages of stopping, each with a deadline."""

from dataclasses import dataclass

from launcher.errors import StartError

_TIME_TO_TELL_CLIENTS = 3.0  # for the router to say why their requests end


@dataclass(frozen=True)
class Shutdown:
    """The deadlines come in this order: `refuse_at`, `abort_at`, `kill_at`."""

    refuse_at: float  # no new requests are taken, and workers get SIGTERM
    abort_at: float  # live requests fail
    reason: str  # what those requests are told
    error: StartError | None = None  # set if nobody asked for the stop

    @classmethod
    def drain(cls, now: float, delay: float, timeout: float) -> "Shutdown":
        reason = f"the server is stopping, and supervisor.drain_timeout ({timeout:g} s) has passed"
        return cls(refuse_at=now + delay, abort_at=now + delay + timeout, reason=reason)

    @classmethod
    def at_once(cls, now: float, error: StartError | None = None) -> "Shutdown":
        reason = f"the server failed: {error}" if error else "the server was stopped"
        return cls(refuse_at=now, abort_at=now, reason=reason, error=error)

    @property
    def kill_at(self) -> float:
        """When every process that is left is killed."""
        return self.abort_at + _TIME_TO_TELL_CLIENTS
