"""Whether the server can serve, as far as the supervisor's view and the router's own links tell."""

import time

from launcher.config import Config
from launcher.router.memory_figures import with_memory_figures
from launcher.router.replicas.dispatcher import Dispatcher
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Destination, View
from shard_proto.v1.inference_pb2 import Status

_MIN_SILENCE_SECONDS = 2  # however short the stall timeout, the supervisor may be silent for this long


class Health:
    """Of one moment."""

    def __init__(self, config: Config, view: View, dispatcher: Dispatcher, progress: Progress) -> None:
        self._config = config
        self._view = view
        self._dispatcher = dispatcher
        self.supervisor_silence = time.monotonic() - progress.watched_at_ms / 1000  # since it looked at this process

    @property
    def has_supervisor(self) -> bool:
        return self.supervisor_silence <= max(_MIN_SILENCE_SECONDS, self._config.supervisor.stall_timeout)

    @property
    def status(self) -> Status:
        """The supervisor's, unless this router knows that no replica can be reached."""
        status = self._view.status
        if status.state not in ("ready", "degraded") or self._can_answer or not self._config.models:
            return status
        corrected = Status()
        corrected.CopyFrom(status)
        corrected.state = "recovering" if self._view.has_served else "starting"
        corrected.detail = "the router has no link to a replica"
        return corrected

    @property
    def measured_status(self) -> Status:
        return with_memory_figures(self.status, has_local_shards=self._config.has_local_shards)

    @property
    def is_good(self) -> bool:
        """One model or routed worker that can serve is enough, or the others' clients would be turned away too."""
        state = self._view.status.state
        if not self._view.intake.destinations:
            return state == "ready" and self.has_supervisor
        return self._can_answer and self._view.has_served and state not in ("starting", "draining", "failed")

    @property
    def _can_answer(self) -> bool:
        return any(self._can_answer_for(destination) for destination in self._view.intake.destinations)

    def _can_answer_for(self, destination: Destination) -> bool:
        if self._dispatcher.can_generate(destination.generation):
            return True
        if destination.error or not self.has_supervisor:
            return False
        return destination.loads_on_demand or (bool(destination.url) and destination.is_open)
