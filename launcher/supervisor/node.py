"""The supervisor of one replica on a cluster's node. In place of a router it has an uplink to the head."""

import signal
import socket
from dataclasses import replace

from launcher import logs
from launcher.config import Config
from launcher.supervisor import status
from launcher.supervisor.announce import Narrator
from launcher.supervisor.generations.rollout import Generations
from launcher.supervisor.main import supervision
from launcher.supervisor.supervisor import BUSY_TICK
from launcher.supervisor.units.base import Context
from shard_proto import VERSION
from shard_proto.boot import Descriptor
from shard_proto.channel import Channel
from shard_proto.child import EXIT_CONFIG
from shard_proto.progress import IDLE_TICK
from shard_proto.v1.control_pb2 import Failure, NodeView, Order, Report
from shard_proto.v1.inference_pb2 import ReplicaStatus

_REPEAT_AFTER = 0.5


class _Node:
    def __init__(self, context: Context, generations: Generations, uplink: Channel[Order], narrator: Narrator) -> None:
        self._context, self._generations, self._uplink, self._narrator = context, generations, uplink, narrator
        self._heard_at = self._sent_at = context.now
        self._sent, self._incidents_sent = NodeView(), 0
        context.family.reactor.watch(uplink.socket.fileno(), self._listen)

    def run(self, lease: float) -> Failure:
        """Until the replica cannot go on here, or the head has been silent for so long."""
        context, generations, reactor = self._context, self._generations, self._context.family.reactor
        generations.start_early()
        while not self._uplink.closed and context.now - self._heard_at < lease:
            generations.poll(stopping=False)
            context.has_served |= generations.serves
            self._narrator.follow([child for unit in generations.current.units for child in unit.children], context.now)
            self._report()
            if error := generations.error:  # another node may do better, unless the cause is in the config
                return Failure(
                    cause="node_failed", summary=str(error), exit_code=EXIT_CONFIG * (error.exit_code == EXIT_CONFIG)
                )
            reactor.turn(IDLE_TICK if all(unit.settled for unit in generations.units) else BUSY_TICK)
            context.family.observe()
            context.oom.observe(context.now)
            if signal.SIGTERM in reactor.signals:
                return Failure(cause="node_lost", summary="its supervisor was told to stop")
        return Failure(cause="node_lost", summary="it heard nothing from the head for cluster.node_timeout")

    def _listen(self) -> None:
        for order in self._uplink.receive():
            self._heard_at = self._context.now
            for replica in self._generations.current.replicas if order.HasField("from_router") else ():
                replica.hear_router(order.from_router)

    def _report(self) -> None:
        context, current = self._context, self._generations.current
        view = NodeView(
            replica=current.replicas[0].status if current.replicas else ReplicaStatus(node=socket.gethostname()),
            route=current.replicas[0].route if current.replicas else None,
            detail=status.overall(context, self._generations)[1],
            remedies=status.remedies(current),
            gpus=current.context.gpus.samples.values(),
        )
        if new := context.ledger.counts.total() - self._incidents_sent:
            view.incidents.extend(list(context.ledger.latest)[-new:])
            self._incidents_sent += new
        if view != self._sent or context.now - self._sent_at >= _REPEAT_AFTER:
            self._sent, self._sent_at = view, context.now
            self._uplink.send(Report(node=view))


def main() -> None:
    uplink = Channel(socket.socket(fileno=Descriptor.CONTROL), Order)
    uplink.socket.set_inheritable(False)
    uplink.send(Report(hello=VERSION))
    while not (orders := uplink.receive(wait=True)):
        if uplink.closed:
            return
    setup = orders[0].setup
    config = Config.model_validate_json(setup.config_json)
    sink = logs.configure(config.log)
    try:
        with supervision(config, sink) as (shared, run):
            tags = {"replica": setup.replica, "node": socket.gethostname()}
            context = replace(shared, remote_access=setup.remote_access, shard_tags=tags)
            failure = _Node(context, Generations(context, run), uplink, Narrator(sink)).run(setup.remote_access.timeout)
    finally:
        sink.close()
    uplink.send(Report(failure=failure))


if __name__ == "__main__":
    main()
