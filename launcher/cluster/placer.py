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

_MAX_RAY_MESSAGE = 1000


def main(supervisor: SupervisorLink) -> None:
    setup = supervisor.wait_for_order().setup
    plan = supervisor.wait_for_order().plan
    config = Config.model_validate_json(setup.config_json)
    progress = supervisor.progress

    progress.enter(Phase.CONNECTING)
    try:
        connect(str(config.cluster.ray_address))
    except StartError as error:
        raise Fault(Cause.UNPLACED, str(error)) from None

    node_setup = _node_setup(setup, config, plan)
    progress.enter(Phase.PLACING)
    try:
        actor = _place(dict(plan.bundle), config.supervisor.startup_stall_timeout, progress)
        _relay(actor, node_setup, config, supervisor)
    except RayError as error:
        message = " ".join(str(error).split())
        raise Fault(Cause.NODE_LOST, f"its node is gone. Ray says: {message[:_MAX_RAY_MESSAGE]}") from None


def _node_setup(setup: Setup, config: Config, plan: Plan) -> Setup:
    router_public_key = zmq.curve_public(z85.encode(setup.link_secret))
    return Setup(
        config_json=_node_config(config, plan).model_dump_json(),
        remote_access=RemoteAccess(router_key=router_public_key, timeout=config.cluster.node_timeout),
        replica=setup.replica,
    )


def _node_config(config: Config, plan: Plan) -> Config:
    """Pins the model's commit and the context length to the head's, and leaves out the head's secrets and files."""
    model = {"revision": plan.model.commit or None, "max_context": plan.max_context, "chat_template": None}
    model |= {"load": "start", "idle_timeout": None}  # the head decides when it is loaded
    shards = {
        "device": plan.device,
        "replicas": 1,
        "tensor_parallel": len(plan.replicas[0].devices),
        "threads": plan.threads or "auto",
    }
    return Config.model_validate(
        {
            "model": config.model.model_copy(update=model),
            "shards": config.shards.model_copy(update=shards),
            "supervisor": config.supervisor,
            "log": LogConfig(format="json", level=config.log.level),
        }
    )


def _place(bundle: dict[str, float], timeout: float, progress: Progress) -> Any:
    """Returns the actor, on a node that has these resources free."""
    group = ray.util.placement_group([bundle])
    if not _wait_for(group.ready(), time.monotonic() + timeout, progress):
        raise Fault(Cause.UNPLACED, f"no node had {bundle} free for {timeout:g} s")
    actor_class: Any = ray.remote(NodeActor)
    return actor_class.options(
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
    ).remote()


def _wait_for(result: Any, deadline: float, progress: Progress) -> bool:
    """Returns whether Ray had the result by the deadline."""
    while True:
        ready, _ = ray.wait([result], timeout=IDLE_TICK)
        progress.advance()  # this wait has a deadline of its own, so it is no stall
        if ready:
            return True
        if time.monotonic() > deadline:
            return False


def _relay(actor: Any, node_setup: Setup, config: Config, supervisor: SupervisorLink) -> None:
    """Carries orders to the node and reports back, until the node is lost."""
    orders = [Order(setup=node_setup)]
    timeout = config.supervisor.startup_stall_timeout  # until the node's supervisor has first spoken
    heard_at = time.monotonic()
    node_runs = True
    while node_runs:
        answer = actor.exchange.remote([order.SerializeToString() for order in orders])
        deadline = heard_at + timeout
        # The actor's answer alone is not enough, since the supervisor behind it may hang.
        if not _wait_for(answer, deadline, supervisor.progress) or time.monotonic() > deadline:
            raise Fault(Cause.NODE_LOST, f"the node has not answered for {timeout:g} s")
        reports, node_runs = ray.get(answer)
        for report in map(Report.FromString, reports):
            supervisor.report(report)
            if report.HasField("node"):
                timeout = config.cluster.node_timeout
                heard_at = time.monotonic()
                supervisor.progress.enter(Phase.SERVING)
        orders = supervisor.orders() or [Order()]  # any order renews the node's lease
    raise Fault(Cause.NODE_LOST, "the node's supervisor has ended")
