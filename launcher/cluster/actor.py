"""The Ray actor on a node. It runs that node's supervisor under a keeper, and carries its messages."""

import json
import logging
import os
import select
import socket
import sys

import ray

from launcher.logs.lines import Line, parse_line
from launcher.supervisor.processes.process import spawn_under_keeper
from shard_proto.boot import Descriptor
from shard_proto.channel import Channel
from shard_proto.progress import IDLE_TICK
from shard_proto.v1.control_pb2 import Log, Order, Report

_LOGGED_BY_THE_HEAD = ("incident", "replica ready")  # it learns of these from the node's view
_SET_BY_THE_HEAD = ("timestamp", "replica")
_READ_BYTES = 1 << 16


class NodeActor:
    def __init__(self) -> None:
        near, far = socket.socketpair()
        with far:
            command = [sys.executable, "-P", "-m", "launcher.supervisor.node"]
            # The keeper kills the supervisor and all below it once this link closes, that is, when the actor ends.
            _, self._keeper_link, self._output = spawn_under_keeper(
                command, os.environ, {Descriptor.CONTROL: far.fileno()}
            )
        near.setblocking(False)
        self._channel = Channel(near, Report)
        self._partial_line = b""

    def exchange(self, orders: list[bytes]) -> tuple[list[bytes], bool]:
        """Waits a moment for reports. Also returns whether the supervisor still runs."""
        for order in map(Order.FromString, orders):
            if order.HasField("setup"):
                order.setup.remote_access.host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            self._channel.send(order)
        readable, _, _ = select.select([self._output, self._channel.socket.fileno()], [], [], IDLE_TICK)
        reports = self._read_log() if self._output in readable else []
        reports += self._channel.receive()
        return [report.SerializeToString() for report in reports], not self._channel.closed

    def _read_log(self) -> list[Report]:
        text = self._partial_line + os.read(self._output, _READ_BYTES)
        *lines, self._partial_line = text.split(b"\n")
        return [Report(log=log) for log in map(_as_log, lines) if log.event not in _LOGGED_BY_THE_HEAD]


def _as_log(line: bytes) -> Log:
    level, event, fields = parse_line(line) or Line(logging.ERROR, line.decode(errors="replace"), {})
    kept = {name: value for name, value in fields.items() if name not in _SET_BY_THE_HEAD}
    return Log(level=level, event=event, fields_json=json.dumps(kept))
