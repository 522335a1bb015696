"""When to load weights that have changed underneath the server, and when to stop trying.

The files may still be being written, so a reload that fails is tried again.
"""

from launcher.errors import StartError
from launcher.supervisor.generations.reload import Reload
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.units.host import Host
from shard_proto.child import EXIT_TEMPORARY

_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
_PAUSE_PER_SECOND_WAITED = 0.25


class ChangedWeights:
    def __init__(self, host: Host, workload: Workload) -> None:
        self._host = host
        self._workload = workload
        self._noticed_at: float | None = None
        self._next_try_at = 0.0

    @property
    def need_a_reload(self) -> bool:
        return self._noticed_at is not None and self._host.now >= self._next_try_at

    def poll(self, *, reloading: bool) -> None:
        now = self._host.now
        if not self._workload.weights_changed:
            self._noticed_at = None
        elif self._noticed_at is None:
            self._noticed_at = now
            self._next_try_at = now
        elif reloading:
            pause = _SHORTEST_PAUSE + (now - self._noticed_at) * _PAUSE_PER_SECOND_WAITED
            self._next_try_at = now + min(pause, _LONGEST_PAUSE)

    def error(self, latest_reload: Reload | None, *, stopping: bool) -> StartError | None:
        """Why nothing will serve again, if so."""
        if self._noticed_at is None or self._workload.current.config.serves_several:
            return None
        if not any(generation.has_lost_its_weights for generation in self._workload.current_generations):
            return None
        if stopping:
            return StartError("the weights changed during the drain", exit_code=EXIT_TEMPORARY)
        return self._why_overdue(latest_reload)

    def give_up_on_overdue(self, latest_reload: Reload | None) -> None:
        """One of several models fails alone. It would otherwise keep its room, and fail every reload."""
        if self._workload.current.config.serves_several and (error := self._why_overdue(latest_reload)):
            for generation in self._workload.current_generations:
                if generation.has_lost_its_weights and not generation.error:
                    generation.give_up(error)

    def _why_overdue(self, latest_reload: Reload | None) -> StartError | None:
        if self._noticed_at is None or latest_reload is None or latest_reload.state != "failed":
            return None
        if self._host.now - self._noticed_at <= self._host.config.supervisor.recovery_timeout:
            return None
        problem = "the weights changed, and could not be loaded within supervisor.recovery_timeout"
        return StartError(f"{problem}: {latest_reload.detail}", exit_code=EXIT_TEMPORARY)
