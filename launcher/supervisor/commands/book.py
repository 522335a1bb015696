"""The commands that are under way, and the latest that have ended."""

from dataclasses import dataclass

import structlog

from launcher.supervisor.commands import policy
from launcher.supervisor.commands.fleet import Fleet
from launcher.supervisor.commands.policy import Facts, Stage, Step
from launcher.supervisor.generations.reload import Reload
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.units.host import Host
from shard_proto.v1.control_pb2 import CommandRequest, View
from shard_proto.v1.inference_pb2 import AdminCommand

_MOST_RUNNING = 50
_ENDED_KEPT = 50  # no fewer than can end at once, so that whoever waits for one finds its outcome
_OUTCOMES = ("done", "failed", "refused")
_RELOAD_STAGES = {
    "checking": "checking the config and the models",
    "starting": "starting what is new",
    "draining": "the new config is in force",
}


@dataclass(eq=False)
class _Command:
    request: CommandRequest
    stage_began: float
    stage: Stage = "queued"
    detail: str = ""
    reload: Reload | None = None  # the one that it has asked for, from its beginning to its outcome

    @property
    def action(self) -> str:
        return self.request.action

    @property
    def replica(self) -> int | None:
        return self.request.replica if self.request.HasField("replica") else None

    @property
    def has_ended(self) -> bool:
        return self.stage in _OUTCOMES

    @property
    def status(self) -> AdminCommand:
        state = self.stage if self.has_ended else "running"
        return AdminCommand(
            id=self.request.id, action=self.action, replica=self.replica, state=state, detail=self.detail
        )

    def log(self, event: str, **fields: str) -> None:
        log = structlog.get_logger().bind(command=self.request.id, action=self.action, client=self.request.client)
        if self.replica is not None:
            log = log.bind(replica=self.replica)
        if self.request.key_name:
            log = log.bind(key=self.request.key_name)
        write = log.warning if self.stage in ("failed", "refused") else log.info
        write(event, **fields)


class CommandBook:
    def __init__(self, host: Host, workload: Workload) -> None:
        self._host = host
        self._fleet = Fleet(workload)
        self._commands: dict[str, _Command] = {}  # by id, oldest first
        self._ended: list[str] = []  # their ids, in the order in which they ended

    @property
    def running(self) -> list[_Command]:
        return [command for command in self._commands.values() if not command.has_ended]

    @property
    def wants_a_reload(self) -> bool:
        return any(command.action == "reload" and command.reload is None for command in self.running)

    def add(self, request: CommandRequest) -> None:
        if request.id in self._commands:  # the next router has replayed the request
            return
        command = _Command(request, self._host.now)
        self._commands[request.id] = command
        command.log("command received")
        if len(self.running) > _MOST_RUNNING:
            self._move(command, Step("refused", f"{_MOST_RUNNING} commands are under way; wait for one to end"))

    def note_new_reload(self, reload: Reload) -> None:
        """It reads the config after they were given, and so answers for all the reload commands that wait."""
        for command in self.running:
            if command.action == "reload" and command.reload is None:
                command.reload = reload

    def poll(self, latest_reload: Reload | None, *, stopping: bool) -> None:
        for command in self.running:
            if command.action == "reload":
                self._move(command, _step_of_reload(command.reload, latest_reload, stopping=stopping))
            else:
                self._advance(command, latest_reload, stopping=stopping)

    def describe_in(self, view: View) -> None:
        for command in self._commands.values():
            view.status.commands.append(command.status)
            view.askers[command.request.id] = command.request.key_digest

    def _advance(self, command: _Command, latest_reload: Reload | None, *, stopping: bool) -> None:
        """Takes it as far as it can go now."""
        stage = None
        while command.stage != stage and not command.has_ended:
            stage = command.stage
            facts = self._facts_for(command)._replace(
                reload_is_changing_replicas=bool(latest_reload and latest_reload.is_changing_replicas),
                server_is_stopping=stopping,
            )
            step = policy.decide(command.action, stage, facts)
            if stage == "queued" and step.stage not in ("queued", "refused"):
                self._end_those_against(command)
            if step.effect:
                self._fleet.apply(step.effect, command.request.replica)
            self._move(command, step)

    def _facts_for(self, command: _Command) -> Facts:
        number = command.request.replica
        at_work = [other for other in self.running if other is not command and other.stage != "queued"]
        others = self._fleet.others_of_its_model(number)
        limits = self._host.config.supervisor
        return self._fleet.facts_about(number)._replace(
            under_way=frozenset(other.action for other in at_work if other.replica == number),
            other_is_restarting=any(other.action == "restart" and other.replica in others for other in at_work),
            seconds_in_stage=self._host.now - command.stage_began,
            drain_timeout=limits.drain_timeout,
            recovery_timeout=limits.recovery_timeout,
        )

    def _end_those_against(self, latest: _Command) -> None:
        """A drain and a command that wants the replica to serve cannot both have their way. The later one does."""
        running = self.running
        for earlier in running[: running.index(latest)]:
            if earlier.replica == latest.replica and (earlier.action == "drain") != (latest.action == "drain"):
                self._move(earlier, Step("failed", f"a later {latest.action} of this replica has taken its place"))

    def _move(self, command: _Command, step: Step) -> None:
        if step.stage != command.stage:
            command.stage_began = self._host.now
        command.stage = step.stage
        command.detail = step.detail
        if not command.has_ended:
            return
        command.reload = None  # it holds on to the old config
        command.log(f"command {step.stage}", **({"reason": step.detail} if step.detail else {}))
        self._ended.append(command.request.id)
        if len(self._ended) > _ENDED_KEPT:
            del self._commands[self._ended.pop(0)]


def _step_of_reload(own: Reload | None, latest: Reload | None, *, stopping: bool) -> Step:
    if own is None and stopping:
        return Step("refused", "the server is stopping")
    if own is None:
        return Step("queued", "waiting for the reload that is under way" if latest else "waiting for the start to end")
    if own.state == "done" or own.state == "failed":
        return Step(own.state, own.detail if own.state == "failed" else "")
    stage = _RELOAD_STAGES[own.state]
    return Step("starting", f"{stage}; {own.detail}" if own.detail else stage)
