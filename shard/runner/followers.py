"""Carries each step's plan from rank 0 to the other ranks.

Not through a collective: a rank waiting in one cannot show that it is alive, and on a GPU it would spin.
"""

from typing import NoReturn

import zmq
from torch import Tensor

from shard.batch import Batch, ImageRows, Span
from shard.runner.runner import Runner
from shard_proto.causes import Cause
from shard_proto.child import Fault
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.engine_pb2 import Crop, StepPlan


def _socket(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.set_hwm(0)  # rank 0 cannot run far ahead: each step needs the others
    return socket


class Leader:
    def __init__(self, runner: Runner, ranks: int, rendezvous: str, progress: Progress) -> None:
        self._runner, self._progress = runner, progress
        self._followers = [_socket(zmq.PUSH) for _ in range(1, ranks)]
        for rank, socket in enumerate(self._followers, 1):
            socket.set(zmq.RECONNECT_IVL, 5)
            socket.connect(f"ipc://{rendezvous}.rank{rank}")

    def run(self, batch: Batch) -> Tensor | None:
        if self._followers:
            spans = [StepPlan.Span(start=span.start, length=span.length, pages=span.pages) for span in batch.spans]
            plan = StepPlan(step=self._progress.step, tokens=batch.tokens, spans=spans, wanted=batch.logit_rows)
            for row, offset, length, crop in batch.images:
                outline = Crop(length=crop.length, tiles=crop.tiles, key=crop.key, shrink=crop.shrink)
                plan.images.add(row=row, offset=offset, length=length, crop=outline)
            message = plan.SerializeToString()
            for socket in self._followers:
                socket.send(message)
        return self._runner.run(batch)


class Follower:
    def __init__(self, runner: Runner, rank: int, rendezvous: str, progress: Progress) -> None:
        self._runner, self._progress, self._socket = runner, progress, _socket(zmq.PULL)
        self._socket.bind(f"ipc://{rendezvous}.rank{rank}")

    def serve(self) -> NoReturn:
        progress = self._progress
        while True:
            progress.busy = False
            progress.advance()
            if not self._socket.poll(int(IDLE_TICK * 1000)):
                continue
            progress.busy = True
            plan = StepPlan.FromString(self._socket.recv())
            if plan.step != progress.step:
                raise Fault(Cause.DESYNCHRONIZED, f"it has run {progress.step} steps, but rank 0 {plan.step}")
            spans = [Span(span.start, span.length, list(span.pages)) for span in plan.spans]
            images = [ImageRows(each.row, each.offset, each.length, each.crop) for each in plan.images]
            self._runner.run(Batch(list(plan.tokens), spans, list(plan.wanted), images))
            self._runner.pacer.wait()
