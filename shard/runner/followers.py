"""Carries each step's batch from rank 0, the leader, to the other ranks, its followers.

It goes over ZeroMQ and not through a collective: a rank that waits in one cannot show that it is alive, and on a GPU
it would spin.
"""

import logging
import os
import time
from typing import NoReturn

import zmq
from torch import Tensor

from shard.batch import Batch, ImageRows
from shard.runner.runner import Runner
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.local_sockets import socket_name
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.engine_pb2 import BatchMessage, Crop

log = logging.getLogger(__name__)

_CROP_FIELDS = [field.name for field in Crop.DESCRIPTOR.fields if field.name != "pixels"]
_IDLE_POLL_MS = int(IDLE_TICK * 1000)
_BUSY_POLL_MS = 2
_FIRST_CAPTURE_AFTER = 1.0  # seconds, in which the streams that waited for this replica get going again
_RECONNECT_MS = 5  # the leader may connect before a follower listens, and its first step should not wait long for that


class Leader:
    def __init__(self, runner: Runner, rendezvous: str, progress: Progress) -> None:
        self._runner = runner
        self._progress = progress
        self._may_capture_at = time.monotonic() + _FIRST_CAPTURE_AFTER
        self._followers = []
        for rank in range(1, runner.group.size):
            socket = _new_socket(zmq.PUSH)
            socket.set(zmq.RECONNECT_IVL, _RECONNECT_MS)
            socket.connect(_endpoint(rendezvous, rank))
            self._followers.append(socket)

    def run(self, batch: Batch, last_sampled: Tensor | None = None) -> Tensor | None:
        """Like `Runner.run`, on all ranks."""
        self.capture_if_due()
        if self._followers:
            self._send(_to_message(batch, self._progress.step))
        return self._runner.run(batch, last_sampled)

    def capture_if_due(self) -> None:
        """Has all ranks capture one of the graphs that a restart left for later. Requests keep half of the time."""
        graphs = self._runner.graphs
        if not graphs or not graphs.missing_sizes or time.monotonic() < self._may_capture_at:
            return
        began = time.monotonic()
        self._send(BatchMessage(step=self._progress.step, capture_graph=True))
        graphs.capture_next()
        ended = time.monotonic()
        self._may_capture_at = ended + (ended - began)
        if not graphs.missing_sizes:
            log.info("CUDA graphs captured")

    def _send(self, message: BatchMessage) -> None:
        data = message.SerializeToString()
        for socket in self._followers:
            socket.send(data)


class Follower:
    def __init__(self, runner: Runner, rank: int, rendezvous: str, progress: Progress) -> None:
        self._runner = runner
        self._progress = progress
        self._socket = _new_socket(zmq.PULL)
        self._socket.set(zmq.IPC_FILTER_UID, os.geteuid())
        self._socket.bind(_endpoint(rendezvous, rank))

    def serve(self) -> NoReturn:
        """It launches a step as soon as it hears of it, while its device may still be working on the last."""
        progress = self._progress
        reporter = self._runner.reporter
        launched = reporter.mark()
        while True:
            progress.busy = not reporter.has_finished(launched)
            if not progress.busy:
                progress.advance()
            if self._socket.poll(_BUSY_POLL_MS if progress.busy else _IDLE_POLL_MS):
                progress.busy = True
                self._obey(BatchMessage.FromString(self._socket.recv()))
                launched = reporter.mark()

    def _obey(self, message: BatchMessage) -> None:
        if message.step != self._progress.step:
            raise Fault(Cause.DESYNCHRONIZED, f"it has run {self._progress.step} steps, but rank 0 {message.step}")
        if not message.capture_graph:
            self._runner.run(_from_message(message))
        elif self._runner.graphs:
            self._runner.graphs.capture_next()


def _endpoint(rendezvous: str, rank: int) -> str:
    return f"ipc://@{socket_name(rendezvous, f'rank{rank}')}"


def _new_socket(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)  # no limit is needed: rank 0 cannot run far ahead, since each step needs the others
    return socket


def _to_message(batch: Batch, step: int) -> BatchMessage:
    message = BatchMessage(
        step=step,
        tokens=batch.tokens,
        seats=batch.seats,
        starts=batch.starts,
        lengths=batch.lengths,
        new_pages=batch.new_pages,
        logit_rows=batch.logit_rows,
        rotary_positions=batch.rotary_positions,
        released_seats=batch.released_seats,
        new_window_pages=batch.new_window_pages,
        state_slots=batch.state_slots,
        state_copies=batch.state_copies,
        adapter_slots=batch.adapter_slots,
        changed_slot=batch.changed_slot,
        new_adapter=batch.new_adapter,
    )
    for row, offset, length, crop in batch.images:
        without_pixels = Crop(**{name: getattr(crop, name) for name in _CROP_FIELDS})
        message.images.add(row=row, offset=offset, length=length, crop=without_pixels)
    return message


def _from_message(message: BatchMessage) -> Batch:
    images = [ImageRows(image.row, image.offset, image.length, image.crop) for image in message.images]
    return Batch(
        tokens=message.tokens[:],
        seats=message.seats[:],
        starts=message.starts[:],
        lengths=message.lengths[:],
        new_pages=message.new_pages[:],
        logit_rows=message.logit_rows[:],
        images=images,
        rotary_positions=message.rotary_positions[:],
        released_seats=message.released_seats[:],
        new_window_pages=message.new_window_pages[:],
        state_slots=message.state_slots[:],
        state_copies=message.state_copies[:],
        adapter_slots=message.adapter_slots[:],
        changed_slot=message.changed_slot,
        new_adapter=message.new_adapter if message.HasField("new_adapter") else None,
    )
