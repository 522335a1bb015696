"""One generation: a config, the plan that preflight made of it, and the replicas that carry it out."""

import shutil
from dataclasses import replace
from pathlib import Path

import structlog

from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor.announce import announce_plan
from launcher.supervisor.recovery.gpu_health import GpuHealth
from launcher.supervisor.recovery.remedies import Remedies
from launcher.supervisor.units.base import Context, Unit
from launcher.supervisor.units.remote_replica import RemoteReplica
from launcher.supervisor.units.replica import LocalReplica, Replica
from launcher.supervisor.units.services import Monitor, Preflight
from launcher.supervisor.units.spares import Spares
from launcher.supervisor.units.workers import Wanted
from shard_proto.v1.control_pb2 import Plan, PreflightResult, ReplicaPlan, Setup


class Deployment:
    def __init__(
        self,
        shared: Context,
        config: Config,
        number: int,
        run: Path,
        spares: Spares,
        running: PreflightResult | None = None,
    ) -> None:
        """With `running`, this is a reload, and its replicas stay on hold until they are released."""
        self.config, self.number, self.remedies = config, number, Remedies(config)
        self.context = replace(shared, config=config, gpus=GpuHealth(), has_served=False)
        self._folder, self._spares, self._on_hold = run / str(number), spares, running is not None
        setup = Setup(
            config_json=config.model_dump_json(), run_directory=str(self._folder), generation=number, running=running
        )
        self.preflight = Preflight(self.context, setup)
        self.checked: PreflightResult | None = None  # once it has passed
        self.replicas: list[Replica] = []
        self.workers: list[Wanted] = []
        self._helpers: list[Unit] = []

    @property
    def plan(self) -> Plan | None:
        return self.checked.plan if self.checked and self.checked.HasField("plan") else None

    @property
    def units(self) -> list[Unit]:
        return [self.preflight, *self._helpers, *self.replicas]

    @property
    def error(self) -> StartError | None:
        """Why it will never serve again, if so."""
        if self.replicas and all(replica.error for replica in self.replicas):
            return max(self.replicas, key=lambda replica: replica.state.since).error
        return self.preflight.error

    def settled_for(self, seconds: float) -> bool:
        now = self.context.now
        return bool(self.checked) and all(each.settled and now - each.state.since >= seconds for each in self.replicas)

    def poll(self, *, stopping: bool) -> None:
        self.preflight.poll(may_start=not stopping)
        if self.preflight.result and not (self.checked or self.preflight.error or stopping):
            self._adopt(self.preflight.result)
        for helper in self._helpers:
            helper.poll()
        for replica in self.replicas:  # also during a drain, whose streams must finish
            was_ready = replica.ready
            replica.poll()
            if replica.ready and not was_ready:
                structlog.get_logger().info("replica ready", replica=replica.index, restarts=replica.restarts)

    def close(self) -> None:
        for unit in self.units:
            unit.hold()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _adopt(self, checked: PreflightResult) -> None:
        if checked.problems:
            self.preflight.error = StartError(*checked.problems, exit_code=checked.exit_code)
            return
        self.checked, plan = checked, checked.plan
        if self.plan:
            announce_plan(plan)
        pinned = {name: tuple(group.devices) for name, group in checked.worker_gpus.items()}
        self.workers = [Wanted(worker, pinned.get(worker.name)) for worker in self.config.worker]
        watched = [ReplicaPlan(devices=devices) for devices in pinned.values() if devices]
        watched += plan.replicas if plan.device == "cuda" and not plan.bundle else []
        self._helpers = [Monitor(self.context, Plan(replicas=watched))] if watched else []
        self.replicas = [
            RemoteReplica(self.context, index, plan)
            if plan.bundle
            else LocalReplica(self.context, index, plan, self._spares, self.remedies, self._folder)
            for index in range(len(plan.replicas))
        ]
        for replica in self.replicas if self._on_hold else []:
            replica.hold()
