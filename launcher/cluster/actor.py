"""The Ray actor on a node. It runs that node's supervisor under a keeper, and carries its messages."""

import json
import logging
import os
import select
import socket
import sys

import ray

from launcher.logs.lines import Line, parse_line
from launcher.supervisor.processes.process import spawn_kept
from shard_proto.boot import Descriptor
from shard_proto.channel import Channel
from shard_proto.progress import IDLE_TICK
from shard_proto.v1.control_pb2 import Log, Order, Report

_SAID_BY_THE_HEAD = ("incident", "replica ready")


class NodeActor:
    def __init__(self) -> None:
        near, far = socket.socketpair()
        with far:
            command = [sys.executable, "-P", "-m", "launcher.supervisor.node"]
            _, self._lifeline, self._output = spawn_kept(command, os.environ, {Descriptor.CONTROL: far.fileno()})
        near.setblocking(False)
        self._channel, self._unfinished = Channel(near, Report), b""

    def exchange(self, orders: list[bytes]) -> tuple[list[bytes], bool]:
        """Waits a moment for reports. Also returns whether the supervisor still runs."""
        for order in map(Order.FromString, orders):
            if order.HasField("setup"):
                order.setup.remote_access.host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            self._channel.send(order)
        reports: list[Report] = []
        if self._output in select.select([self._output, self._channel.socket.fileno()], [], [], IDLE_TICK)[0]:
            *lines, self._unfinished = (self._unfinished + os.read(self._output, 1 << 16)).split(b"\n")
            reports += [Report(log=log) for log in map(_as_log, lines) if log.event not in _SAID_BY_THE_HEAD]
        reports += self._channel.receive()
        return [report.SerializeToString() for report in reports], not self._channel.closed


def _as_log(line: bytes) -> Log:
    level, event, fields = parse_line(line) or Line(logging.ERROR, line.decode(errors="replace"), {})
    kept = {name: value for name, value in fields.items() if name not in ("timestamp", "replica")}
    return Log(level=level, event=event, fields_json=json.dumps(kept))
