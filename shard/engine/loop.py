"""Rank 0's loop: commands from the router in, one message of tokens per step out."""

from collections.abc import Callable, Mapping
from typing import NoReturn, Protocol

import zmq

from shard.engine.sequence import SequenceState
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.engine_pb2 import Command, RollCall, StepOutput

_IDLE_POLL_MS = int(IDLE_TICK * 1000)


class Stepper(Protocol):
    """What the loop needs of an engine. `Engine` explains these."""

    is_stuck: bool

    @property
    def sequences(self) -> Mapping[int, SequenceState]: ...
    @property
    def is_busy(self) -> bool: ...
    def add(self, sequence: SequenceState) -> None: ...
    def remove(self, request: int) -> None: ...
    def clear(self) -> None: ...
    def step(self) -> StepOutput: ...


class EngineLoop:
    def __init__(self, engine: Stepper, socket: "zmq.Socket[bytes]", progress: Progress) -> None:
        self._engine = engine
        self._socket = socket
        self._progress = progress
        # The identity of the connection that all the engine's requests came from. A later one compares as greater.
        self._router = b""
        self._roll_call: RollCall | None = None  # the answer that the next output carries

    def serve(self, verify_weights: Callable[[], None], when_idle: Callable[[], None]) -> NoReturn:
        progress = self._progress
        while True:
            progress.busy = self._engine.is_busy
            if not self._wait_for_work():
                verify_weights()
                if not self._engine.is_busy:
                    when_idle()
                    progress.advance()
                continue
            self._receive_commands()
            progress.busy = self._engine.is_busy
            output = self._engine.step()
            if not self._engine.is_stuck:  # a request that nothing works on is a stall
                progress.advance()
            verify_weights()  # before any token from changed weights gets out
            self._send(output)

    def _wait_for_work(self) -> bool:
        """Returns whether there is a step to run or a command to read. It never waits longer than an idle tick."""
        if self._engine.is_busy and not self._engine.is_stuck:
            return True
        return bool(self._socket.poll(_IDLE_POLL_MS))

    def _receive_commands(self) -> None:
        while int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            router, message = self._socket.recv_multipart()
            self._handle_command(router, message)

    def _handle_command(self, router: bytes, message: bytes) -> None:
        if router < self._router:  # from a dead router, queued behind its successor's commands
            return
        if router > self._router:
            self._router = router
            self._engine.clear()
        command = Command.FromString(message)
        if command.roll_call:
            self._roll_call = RollCall(requests=self._engine.sequences)
        elif command.HasField("submit"):
            self._progress.busy = True
            self._engine.add(SequenceState(command.submit))
            self._progress.advance()
        else:
            self._engine.remove(command.cancel)

    def _send(self, output: StepOutput) -> None:
        if self._roll_call is not None:
            output.roll_call.CopyFrom(self._roll_call)
            self._roll_call = None
        try:
            self._socket.send_multipart([self._router, output.SerializeToString()])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._engine.clear()  # the router has died, or has given these requests to another replica
