"""Carries each step's batch from rank 0, the leader, to the other ranks, its followers.

It goes over ZeroMQ and not through a collective: a rank that waits in one cannot show that it is alive, and on a GPU
it would spin.
"""

import os
from typing import NoReturn

import zmq
from torch import Tensor

from shard.batch import Batch, ImageRows, Span
from shard.runner.runner import Runner
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.local_sockets import socket_name
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.engine_pb2 import BatchMessage, Crop

_IDLE_POLL_MS = int(IDLE_TICK * 1000)
_RECONNECT_MS = 5  # the leader may connect before a follower listens, and its first step should not wait long for that


class Leader:
    def __init__(self, runner: Runner, ranks: int, rendezvous: str, progress: Progress) -> None:
        self._runner = runner
        self._progress = progress
        self._followers = []
        for rank in range(1, ranks):
            socket = _new_socket(zmq.PUSH)
            socket.set(zmq.RECONNECT_IVL, _RECONNECT_MS)
            socket.connect(_endpoint(rendezvous, rank))
            self._followers.append(socket)

    def run(self, batch: Batch) -> Tensor | None:
        """Like `Runner.run`, on all ranks."""
        if self._followers:
            message = _to_message(batch, self._progress.step).SerializeToString()
            for socket in self._followers:
                socket.send(message)
        return self._runner.run(batch)


class Follower:
    def __init__(self, runner: Runner, rank: int, rendezvous: str, progress: Progress) -> None:
        self._runner = runner
        self._progress = progress
        self._socket = _new_socket(zmq.PULL)
        self._socket.set(zmq.IPC_FILTER_UID, os.geteuid())
        self._socket.bind(_endpoint(rendezvous, rank))

    def serve(self) -> NoReturn:
        progress = self._progress
        while True:
            progress.busy = False
            progress.advance()
            if not self._socket.poll(_IDLE_POLL_MS):
                continue
            progress.busy = True
            message = BatchMessage.FromString(self._socket.recv())
            if message.step != progress.step:
                raise Fault(Cause.DESYNCHRONIZED, f"it has run {progress.step} steps, but rank 0 {message.step}")
            self._runner.run(_from_message(message))
            self._runner.reporter.wait()


def _endpoint(rendezvous: str, rank: int) -> str:
    return f"ipc://@{socket_name(rendezvous, f'rank{rank}')}"


def _new_socket(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)  # no limit is needed: rank 0 cannot run far ahead, since each step needs the others
    return socket


def _to_message(batch: Batch, step: int) -> BatchMessage:
    message = BatchMessage(step=step, tokens=batch.tokens, logit_rows=batch.logit_rows)
    for span in batch.spans:
        message.spans.add(start=span.start, length=span.length, pages=span.pages)
    for row, offset, length, crop in batch.images:
        without_pixels = Crop(length=crop.length, tiles=crop.tiles, key=crop.key, is_overview=crop.is_overview)
        message.images.add(row=row, offset=offset, length=length, crop=without_pixels)
    return message


def _from_message(message: BatchMessage) -> Batch:
    spans = [Span(span.start, span.length, list(span.pages)) for span in message.spans]
    images = [ImageRows(image.row, image.offset, image.length, image.crop) for image in message.images]
    return Batch(list(message.tokens), spans, list(message.logit_rows), images)
