"""Rank 0's loop: commands from the router in, one message of tokens per step out."""

from collections.abc import Callable
from typing import NoReturn

import zmq

from shard.engine.engine import Engine
from shard.engine.sequence import Sequence
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.engine_pb2 import Command

_COMPILING_MS = 2


class EngineLoop:
    def __init__(self, engine: Engine, socket: "zmq.Socket[bytes]", progress: Progress) -> None:
        self._engine, self._socket, self._progress = engine, socket, progress
        self._router = b""

    def serve(self, verify_weights: Callable[[], None]) -> NoReturn:
        engine, scheduler, progress = self._engine, self._engine.scheduler, self._progress
        while True:
            progress.busy = bool(scheduler or engine.compiling)
            has_work = scheduler or any(compiled.done() for _, compiled in engine.compiling.values())
            if not has_work and not self._socket.poll(_COMPILING_MS if engine.compiling else int(IDLE_TICK * 1000)):
                verify_weights()
                progress.advance()
                continue
            progress.busy = True
            while int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
                self._handle_command(*self._socket.recv_multipart())
            output = engine.step()
            progress.advance()
            verify_weights()  # before any token from changed weights gets out
            try:
                self._socket.send_multipart([self._router, output.SerializeToString()])
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                engine.clear()  # the router has died, or has given these requests to another replica

    def _handle_command(self, router: bytes, message: bytes) -> None:
        engine, command = self._engine, Command.FromString(message)
        if router < self._router:  # from a dead one, queued behind its successor
            return
        if router > self._router:
            self._router = router
            engine.clear()
        if command.HasField("submit"):
            engine.add(Sequence(command.submit))
        else:
            engine.remove(command.cancel)
        self._progress.advance()
