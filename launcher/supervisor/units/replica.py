"""A tensor-parallel group of shards, wherever it runs, and what the replicas of one generation share."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from launcher.config import Config
from launcher.config.schema import SupervisorConfig
from launcher.supervisor.recovery import restart_policy
from launcher.supervisor.recovery.allocator import Placement
from launcher.supervisor.recovery.remedies import Remedies
from launcher.supervisor.units.base import Unit
from launcher.supervisor.units.host import Host
from launcher.supervisor.units.repack_files import RepackFiles
from shard_proto.v1.control_pb2 import Plan, Report, Route
from shard_proto.v1.inference_pb2 import Incident, Remedy, ReplicaStatus

Duty = Literal["serving", "draining", "drained"]
"""What operators' commands have left a replica to do: take requests, only finish those that it has, or nothing."""


@dataclass
class GenerationState:
    """What belongs to one model under one config. A reload begins a new one."""

    config: Config
    plan: Plan  # never changes; the allocator knows which devices have been replaced
    remedies: Remedies
    repack_files: RepackFiles
    replica_ids: Sequence[int]  # by index
    log_fields: Mapping[str, str]  # they tell it from other models, if there are any
    has_served: bool = False  # whether any of its replicas has ever been ready
    has_served_before: bool = False  # whether those of an earlier load of the same plan have


class Replica(Unit):
    def __init__(self, host: Host, generation: GenerationState, index: int, placement: Placement) -> None:
        super().__init__(host)
        self.generation = generation
        self.index = index  # in its plan
        self.id = generation.replica_ids[index]  # in the whole server
        self.placement = placement
        # Set once its weight files have other bytes. It does not start again unless they change back.
        self.weights_changed = False
        self.duty: Duty = "serving"  # under any other, it does not start
        self.is_emptied = False  # while it drains: whether the router has said that its last request is over
        self._is_resuming = False  # then its next start is not counted as a restart

    @property
    @abstractmethod
    def route(self) -> Route:
        """How the router reaches it. The route names no replica, since this one may be in two generations."""

    @property
    @abstractmethod
    def remedies(self) -> Sequence[Remedy]:
        """Those that it runs under."""

    @property
    def tags(self) -> dict[str, object]:
        """The fields that name it in the log."""
        return {"replica": self.id, **self.generation.log_fields}

    @property
    def _is_held_back(self) -> bool:
        return self.suspended or self.weights_changed or self.duty != "serving"

    @property
    def is_drained(self) -> bool:
        return self.duty == "drained"

    @property
    def settled(self) -> bool:
        return super().settled or self.is_drained

    @property
    def _has_worked(self) -> bool:
        return self.generation.has_served or self.generation.has_served_before

    @property
    def limits(self) -> SupervisorConfig:
        return self.generation.config.supervisor

    @property
    def status(self) -> ReplicaStatus:
        state: str
        if self.duty != "serving":
            state = self.duty
        elif self.ready:
            state = "ready"
        elif self.error:
            state = "failed"
        elif self.last_incident:
            state = "recovering"
        else:
            state = "starting"
        return ReplicaStatus(id=self.id, state=state, restarts=self.restarts, model=self.generation.config.model.name)

    @property
    def occupies_devices(self) -> bool:
        """Whether it has processes on its devices, or may start some."""
        return bool(self.children) or self.dying or not self._is_held_back

    @property
    def waits_for_room(self) -> bool:
        """Whether it cannot start until a machine comes free, so that nothing should wait for it."""
        return False

    @property
    def details(self) -> list[str]:
        """The cause and the phases behind its not being ready."""
        details = []
        if self.last_incident:
            details.append(self.last_incident.summary)
        if self.suspended:
            details.append(f"replica {self.id} has made way for a reload")
        details += [child.activity for child in self.children]
        return details

    def begin_draining(self) -> None:
        if self.duty == "serving":
            self.duty = "draining"
            self.is_emptied = False

    def cancel_draining(self) -> None:
        if self.duty == "draining":
            self.duty = "serving"

    def take_out_of_service(self) -> None:
        """Ends its processes. Any requests that it still has move to other replicas."""
        self._stop_and_forget_failures()
        self.duty = "drained"

    def start_afresh(self) -> None:
        """With a whole restart budget, also if it has given up."""
        self._is_resuming = self.is_drained and self.starts > 0
        self._stop_and_forget_failures()
        self.duty = "serving"

    def _stop_and_forget_failures(self) -> None:
        self.error = None
        self.last_incident = None
        self.suspend()
        self.resume()

    def _start(self) -> None:
        if self._is_resuming:
            self._is_resuming = False
            self.starts -= 1
        super()._start()

    def follow_remedies(self) -> None:
        """Is called when a remedy may have ended. One on a cluster's node leaves that to the node."""

    def move_to(self, generation: GenerationState, placement: Placement) -> None:
        """Goes on, without a restart, under a config that changes nothing for it."""
        self.generation = generation
        self.placement = placement

    def _record(self, incident: Incident) -> None:
        incident.model = self.generation.config.model.name
        super()._record(incident)

    def handle_router_report(self, report: Report) -> None:
        """Takes a report once for each time that it names this replica."""
        if report.HasField("request_finished"):
            self.tell_policy(restart_policy.FinishedRequest())
        elif report.HasField("blame"):
            self.tell_policy(restart_policy.RequestAtFault())
        elif report.HasField("emptied"):
            self.is_emptied = True
