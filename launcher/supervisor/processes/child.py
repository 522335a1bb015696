"""A supervised process, with its channel, progress page and stack file."""

import ctypes
import json
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import structlog

from launcher.logs.console import who
from launcher.supervisor.processes.process import Process
from launcher.supervisor.processes.reactor import Reactor
from shard_proto import VERSION
from shard_proto.boot import DUMP_SIGNAL, Descriptor
from shard_proto.channel import Channel
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import PAGE_BYTES, Phase, Progress
from shard_proto.v1.control_pb2 import Assignment, Failure, Order, Report
from shard_proto.v1.inference_pb2 import ShardStatus

_MAX_STACK = 16_000
_LINES_PER_READ = 250


def _memory_file(name: str) -> int:
    # Through libc, because portable builds of Python lack os.memfd_create. The flag is MFD_CLOEXEC.
    if (descriptor := int(ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Child:
    stack_patience = 1.0

    def __init__(
        self, reactor: Reactor, role: str, entry: str, environment: Mapping[str, str], listener: int | None = None
    ) -> None:
        self.role, self.environment = role, environment
        self.assignment: Assignment | None = None
        self.more_tags: dict[str, Any] = {}
        self.ready = False
        self.failure: Failure | None = None
        self.on_report: Callable[[Report], None] = lambda _: None
        self.phase = Phase.STARTING
        self.moved_at = self.phase_began = reactor.now
        self._reactor, self._work = reactor, 0
        with ExitStack() as theirs, ExitStack() as ours:
            near, far = socket.socketpair()
            ours.enter_context(near)
            theirs.enter_context(far)
            page = _memory_file("progress")
            theirs.callback(os.close, page)
            os.ftruncate(page, PAGE_BYTES)
            self.progress = Progress.map(page)
            self._stacks = _memory_file("stacks")
            ours.callback(os.close, self._stacks)
            inherited = {Descriptor.CONTROL: far.fileno(), Descriptor.PROGRESS: page, Descriptor.STACKS: self._stacks}
            if listener is not None:
                inherited[Descriptor.LISTENER] = listener
            self.process = self._spawn(entry, dict(inherited.items()))
            self._resources = ours.pop_all()
        near.setblocking(False)
        self.channel = Channel(near, Report)
        reactor.watch(near.fileno(), self.read_reports)

    def _spawn(self, entry: str, descriptors: Mapping[int, int]) -> Process:
        # With -P, files in the working directory shadow no import.
        command = [sys.executable, "-P", "-m", "shard_proto.boot", entry]
        return Process(self._reactor, command, self.environment, descriptors, self._take_lines)

    @property
    def status(self) -> ShardStatus:
        shard = ShardStatus(pid=self.process.pid or 0, phase=self.phase.label, progress=self.progress.fraction)
        if place := self.assignment:
            shard.rank, shard.attention, shard.cpu_isa = place.rank, place.backend, place.cpu_isa
            shard.device = place.plan.replicas[place.replica].devices[place.rank]
        return shard

    @property
    def activity(self) -> str:
        fraction = self.progress.fraction
        return f"{self.name}: {self.phase.label}" + ("" if fraction is None else f" {fraction:.0%}")

    @property
    def tags(self) -> dict[str, Any]:
        place = self.assignment
        return {
            "process": self.role,
            "replica": place.replica if place else None,
            "rank": place.rank if place else None,
            "pid": self.process.pid,
            **self.more_tags,
        }

    @property
    def name(self) -> str:
        return who(self.tags)

    @property
    def log(self) -> Any:
        return structlog.get_logger().bind(**self.tags)

    @property
    def in_collective(self) -> bool:
        return self.progress.collectives_entered > self.progress.collectives_left

    def send(self, order: Order) -> None:
        self.channel.send(order)

    def observe(self) -> None:
        """Notes any progress since the last look."""
        now, progress = self._reactor.now, self.progress
        self.channel.flush()
        progress.watched_at_ms = int(time.monotonic() * 1000)
        if progress.work != self._work:
            self._work, self.moved_at = progress.work, now
        if progress.phase != self.phase:
            self.phase, self.phase_began = progress.phase, now

    def ask_for_stacks(self) -> None:
        self.process.send_signal(DUMP_SIGNAL)
        self.process.send_signal(signal.SIGCONT)  # a stopped process answers only after this

    def stacks(self) -> str:
        """What the child's fault handler has written."""
        text = os.pread(self._stacks, 1 << 20, 0).decode(errors="replace").partition("\nExtension modules:")[0]
        # The main thread comes last and matters most.
        return text.strip() if len(text) <= _MAX_STACK else f"{text[:2000]}\n[…]\n{text[2000 - _MAX_STACK :]}"

    def close(self) -> None:
        self._reactor.unwatch(self.channel.socket.fileno())
        self._resources.close()
        self.progress = Progress.from_buffer_copy(self.progress)  # frees the mapping now, not at some later collection

    def read_reports(self) -> None:
        for report in self.channel.receive():
            match report.WhichOneof("kind"):
                case "hello" if report.hello != VERSION:
                    summary = f"version {report.hello} is installed, but this launcher is {VERSION}"
                    self.failure = Failure(cause="version_mismatch", summary=summary, exit_code=EXIT_TEMPORARY)
                case "hello":
                    pass
                case "log":
                    level = min(max(report.log.level // 10 * 10, logging.DEBUG), logging.CRITICAL)
                    self.log.bind(**json.loads(report.log.fields_json)).log(level, report.log.event[:_MAX_STACK])
                case "ready":
                    self.ready = True
                case "failure":
                    self.failure = self.failure or report.failure
                case _:
                    self.on_report(report)
        if self.channel.closed:
            self._reactor.unwatch(self.channel.socket.fileno())

    def _take_lines(self, lines: list[str]) -> None:
        if self.process.killed_at is not None:  # a doomed rank's complaints about its peers are only noise
            return
        if len(lines) > _LINES_PER_READ:  # logging a line costs far more than printing it
            lines = [*lines[:_LINES_PER_READ], f"[{len(lines) - _LINES_PER_READ} more lines]"]
        for line in lines:
            self.log.info(line, source="output")
