"""The connection to one start of one replica."""

import asyncio
import time
from collections.abc import Callable

import zmq

from shard_proto.v1.engine_pb2 import Command, StepOutput

# Greater than any earlier router's, whose last messages a shard may yet have to read.
_IDENTITY = b"%020d" % time.monotonic_ns()


class Link:
    def __init__(self, endpoint: str, on_output: Callable[[StepOutput], None]) -> None:
        self._on_output, self._loop = on_output, asyncio.get_running_loop()
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        # At a high-water mark ZeroMQ would block or drop. server.max_queue is the bound.
        self._socket.set_hwm(0)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set(zmq.ROUTING_ID, _IDENTITY)
        self._socket.connect(endpoint)
        self._descriptor = int(self._socket.get(zmq.FD))
        self._loop.add_reader(self._descriptor, self._drain)

    def send(self, command: Command) -> None:
        self._socket.send(command.SerializeToString(), zmq.DONTWAIT)
        self._loop.call_soon(self._drain)  # the descriptor signals edges, and a send can swallow one

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self._socket.close()

    def _drain(self) -> None:
        while not self._socket.closed:
            try:
                message = self._socket.recv(zmq.DONTWAIT)
            except zmq.Again:
                return
            self._on_output(StepOutput.FromString(message))
