"""The supervisor of one replica on a cluster's node. In place of a router it has an uplink to the head."""

import signal
import socket

from launcher import logs
from launcher.config import Config
from launcher.errors import StartError
from launcher.supervisor import status
from launcher.supervisor.generations.workload import Workload
from launcher.supervisor.main import open_host
from launcher.supervisor.startup_log import StartupLog
from launcher.supervisor.units.host import ClusterNode, Host
from launcher.supervisor.units.router_use import RouterUse
from shard_proto import VERSION
from shard_proto.boot import Descriptor
from shard_proto.causes import Cause
from shard_proto.channel import Channel
from shard_proto.child import EXIT_CONFIG
from shard_proto.v1.control_pb2 import Failure, NodeView, Order, Report, RouterGenerations, Setup

_REPORT_EVERY = 0.5  # even if nothing has changed, so that the head knows that the node is alive


class NodeSupervisor:
    def __init__(self, host: Host, uplink: Channel[Order], startup_log: StartupLog) -> None:
        self._host = host
        self._uplink = uplink
        self._startup_log = startup_log
        self._workload = Workload(host)
        self._heard_at = host.now
        self._sent_at = host.now
        self._sent_view = NodeView()
        self._incidents_sent = 0
        host.reactor.watch(uplink.socket.fileno(), self._read_orders)

    def run(self, lease: float) -> Failure:
        """Runs until the replica cannot go on here, or the head has been silent for `lease` seconds."""
        host = self._host
        workload = self._workload
        workload.start_shards_early()
        while not self._uplink.closed and host.now - self._heard_at < lease:
            workload.poll(RouterUse(RouterGenerations()), stopping=False)
            self._log_startup()
            self._report()
            if error := workload.error:
                return _as_failure(error)
            host.wait(idle=all(unit.settled for unit in workload.units))
            if signal.SIGTERM in host.reactor.signals:
                return Failure(cause=Cause.NODE_LOST, summary="its supervisor was told to stop")
        return Failure(cause=Cause.NODE_LOST, summary="it heard nothing from the head for cluster.node_timeout")

    def _read_orders(self) -> None:
        for order in self._uplink.receive():
            self._heard_at = self._host.now
            if order.HasField("from_router"):
                for replica in self._workload.current_replicas:
                    replica.handle_router_report(order.from_router)
                self._workload.blame_request(order.from_router.blame.crashes)

    def _log_startup(self) -> None:
        units = [*self._workload.current.units, *self._workload.current_replicas]
        self._startup_log.show([child for unit in units for child in unit.children], self._host.now)

    def _report(self) -> None:
        view = self._view()
        history = self._host.incidents
        unsent = history.counts.total() - self._incidents_sent
        if unsent:
            view.incidents.extend(list(history.latest)[-unsent:])
            self._incidents_sent += unsent
        now = self._host.now
        if view != self._sent_view or now - self._sent_at >= _REPORT_EVERY:
            self._sent_view = view
            self._sent_at = now
            self._uplink.send(Report(node=view))

    def _view(self) -> NodeView:
        workload = self._workload
        view = NodeView(
            detail="; ".join(status.what_is_not_ready(workload)),
            remedies=status.remedies_in_force(workload),
            gpus=workload.current.gpu_health.samples.values(),
        )
        if workload.current_replicas:
            (replica,) = workload.current_replicas
            view.replica.CopyFrom(replica.status)
            view.route.CopyFrom(replica.route)
        else:
            view.replica.node = socket.gethostname()
        return view


def _as_failure(error: StartError) -> Failure:
    failure = Failure(cause=Cause.NODE_FAILED, summary=str(error))
    if error.exit_code == EXIT_CONFIG:  # for any other cause, another node may do better
        failure.exit_code = EXIT_CONFIG
    return failure


def _wait_for_setup(uplink: Channel[Order]) -> Setup | None:
    while not uplink.closed:
        if orders := uplink.receive(wait=True):
            return orders[0].setup
    return None


def main() -> None:
    uplink = Channel(socket.socket(fileno=Descriptor.CONTROL), Order)
    uplink.socket.set_inheritable(False)
    uplink.send(Report(hello=VERSION))
    setup = _wait_for_setup(uplink)
    if setup is None:
        return
    config = Config.model_validate_json(setup.config_json)
    node = ClusterNode(setup.replica, socket.gethostname(), setup.remote_access)
    sink = logs.configure(config.log)
    try:
        with open_host(config, sink, node) as host:
            failure = NodeSupervisor(host, uplink, StartupLog(sink)).run(lease=setup.remote_access.timeout)
    finally:
        sink.close()
    uplink.send(Report(failure=failure))


if __name__ == "__main__":
    main()
