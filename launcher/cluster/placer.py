"""The head's child for one replica: a Ray driver that places it, and relays between the two supervisors.

Ray frees what a driver owns when it ends, so killing this process is all the cleaning up that there is.
"""

import time
from typing import Any

import ray
import zmq
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from zmq.utils import z85

from launcher.cluster.actor import NodeActor
from launcher.cluster.connect import connect
from launcher.config import Config
from launcher.config.schema import LogConfig
from launcher.errors import StartError
from shard_proto.causes import Cause
from shard_proto.child import Fault, SupervisorLink
from shard_proto.progress import IDLE_TICK, Phase, Progress
from shard_proto.v1.control_pb2 import Order, Plan, RemoteAccess, Report, Setup


def main(supervisor: SupervisorLink) -> None:
    setup, plan = supervisor.wait_for_order().setup, supervisor.wait_for_order().plan
    config, progress = Config.model_validate_json(setup.config_json), supervisor.progress
    progress.enter(Phase.CONNECTING)
    try:
        connect(str(config.cluster.ray_address))
    except StartError as error:
        raise Fault(Cause.UNPLACED, str(error)) from None
    remote_access = RemoteAccess(
        router_key=zmq.curve_public(z85.encode(setup.link_secret)), timeout=config.cluster.node_timeout
    )
    first = Setup(
        config_json=_for_a_node(config, plan).model_dump_json(), remote_access=remote_access, replica=setup.replica
    )
    progress.enter(Phase.PLACING)
    try:
        _relay(_place(dict(plan.bundle), config.supervisor.startup_stall_timeout, progress), first, config, supervisor)
    except RayError as error:
        raise Fault(Cause.NODE_LOST, f"its node is gone. Ray says: {' '.join(str(error).split())[:1000]}") from None


def _for_a_node(config: Config, plan: Plan) -> Config:
    """The same model and promises as the head's, and none of its secrets or files."""
    model = {"revision": plan.model.commit or None, "max_context": plan.max_context, "chat_template": None}
    shards: dict[str, Any] = {"device": plan.device, "replicas": 1, "tensor_parallel": len(plan.replicas[0].devices)}
    return Config(
        model=config.model.model_copy(update=model),
        shards=config.shards.model_copy(update=shards | {"threads": plan.threads or "auto"}),
        supervisor=config.supervisor,
        log=LogConfig(format="json", level=config.log.level),
    )


def _place(bundle: dict[str, float], patience: float, progress: Progress) -> Any:
    group = ray.util.placement_group([bundle])
    if not _arrives(group.ready(), time.monotonic() + patience, progress):
        raise Fault(Cause.UNPLACED, f"no node had {bundle} free for {patience:g} s")
    actor_class: Any = ray.remote(NodeActor)
    return actor_class.options(
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
    ).remote()


def _arrives(result: Any, deadline: float, progress: Progress) -> bool:
    while not ray.wait([result], timeout=IDLE_TICK)[0]:
        progress.advance()  # the wait has a deadline of its own
        if time.monotonic() > deadline:
            return False
    progress.advance()
    return True


def _relay(actor: Any, first: Setup, config: Config, supervisor: SupervisorLink) -> None:
    progress, orders, running = supervisor.progress, [Order(setup=first)], True
    patience, heard_at = config.supervisor.startup_stall_timeout, time.monotonic()
    while running:
        answer = actor.exchange.remote([order.SerializeToString() for order in orders])
        if not _arrives(answer, heard_at + patience, progress) or time.monotonic() > heard_at + patience:
            raise Fault(Cause.NODE_LOST, f"the node has not answered for {patience:g} s")
        reports, running = ray.get(answer)
        for report in map(Report.FromString, reports):
            supervisor.report(report)
            if report.HasField("node"):
                patience, heard_at = config.cluster.node_timeout, time.monotonic()
                progress.enter(Phase.SERVING)
        orders = supervisor.orders() or [Order()]  # any order renews the node's lease
    raise Fault(Cause.NODE_LOST, "the node's supervisor has ended")
