"""A supervised process, with its channel, progress page and stack file."""

import json
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import structlog

from launcher.logs.console import who
from launcher.supervisor.processes.memory_file import MemoryFile, memory_descriptor
from launcher.supervisor.processes.process import Command, Spawn
from launcher.supervisor.processes.reactor import Reactor
from shard_proto import VERSION
from shard_proto.boot import DUMP_SIGNAL, Descriptor
from shard_proto.causes import Cause
from shard_proto.channel import Channel
from shard_proto.child import EXIT_TEMPORARY
from shard_proto.progress import PAGE_BYTES, Phase, Progress
from shard_proto.v1.control_pb2 import Assignment, Failure, Log, Order, Report
from shard_proto.v1.inference_pb2 import ShardStatus

_MAX_STACK_FILE = 1 << 20
_MAX_STACK = 16_000
_STACK_HEAD = 2000  # what is kept of the start of a stack that is too long
_MAX_LOG_EVENT = 16_000
_LINES_PER_READ = 250


def ignore_report(_: Report) -> None:
    """The value of `on_report` while nobody wants a child's reports."""


class Child:
    stack_timeout = 1.0  # how long it may take to answer `ask_for_stacks`
    inherits_descriptors = True

    def __init__(
        self,
        reactor: Reactor,
        spawn: Spawn,
        role: str,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        own_socket: int | None = None,
    ) -> None:
        self.role = role
        self.environment = environment
        self.assignment: Assignment | None = None  # only a shard has one
        self.more_tags: dict[str, Any] = {}
        self.on_report: Callable[[Report], None] = ignore_report  # gets those that are not about supervision itself
        self.ready = False  # once set, it stays set
        self.failure: Failure | None = None  # the first that it reported, or that the supervisor found
        self._reactor = reactor
        self._clock = reactor.clock

        # What the progress page held at the last `observe`, and since when.
        self.phase = Phase.STARTING
        self.phase_began = self._clock.now
        self.progressed_at = self._clock.now
        self._work = 0

        with ExitStack() as close_always, ExitStack() as close_on_error:
            near, far = socket.socketpair()
            close_on_error.enter_context(near)
            close_always.enter_context(far)
            page = memory_descriptor("progress")
            close_always.callback(os.close, page)
            os.ftruncate(page, PAGE_BYTES)
            self.progress = Progress.map(page)
            self._stack_file = memory_descriptor("stacks")
            close_on_error.callback(os.close, self._stack_file)

            descriptors: dict[int, int] = {}
            if self.inherits_descriptors:
                descriptors[Descriptor.CONTROL] = far.fileno()
                descriptors[Descriptor.PROGRESS] = page
                descriptors[Descriptor.STACKS] = self._stack_file
            if own_socket is not None:
                descriptors[Descriptor.SOCKET] = own_socket
            self.process = spawn(reactor, Command(arguments, environment, descriptors), self._handle_output)
            self._resources = close_on_error.pop_all()
        near.setblocking(False)
        self.channel = Channel(near, Report)
        reactor.watch(near.fileno(), self.read_reports)

    @property
    def status(self) -> ShardStatus:
        status = ShardStatus(pid=self.process.pid or 0, phase=self.phase.label, progress=self.progress.fraction)
        if assignment := self.assignment:
            status.rank = assignment.rank
            status.attention = assignment.backend
            status.cpu_isa = assignment.cpu_isa
            status.device = assignment.plan.replicas[assignment.replica].devices[assignment.rank]
        return status

    @property
    def activity(self) -> str:
        text = f"{self.name}: {self.phase.label}"
        fraction = self.progress.fraction
        return text if fraction is None else f"{text} {fraction:.0%}"

    @property
    def tags(self) -> dict[str, Any]:
        """The fields that name it in the log and in an incident."""
        return {
            "process": self.role,
            "replica": self.assignment.replica if self.assignment else None,
            "rank": self.assignment.rank if self.assignment else None,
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

    def share(self, file: MemoryFile) -> str:
        """Returns a path to the file that stays valid for as long as this child lives."""
        duplicate = file.duplicate()
        self._resources.callback(duplicate.release, self._reactor)
        return duplicate.path

    def observe(self) -> None:
        """Notes any progress since the last look."""
        progress = self.progress
        self.channel.flush()
        progress.watched_at_ms = int(time.monotonic() * 1000)
        if progress.work != self._work:
            self._work = progress.work
            self.progressed_at = self._clock.now
        if progress.phase != self.phase:
            self.phase = progress.phase
            self.phase_began = self._clock.now

    def ask_for_stacks(self) -> None:
        self.process.send_signal(DUMP_SIGNAL)
        self.process.send_signal(signal.SIGCONT)  # a stopped process answers only after this

    def stacks(self) -> str:
        """What the child's fault handler has written."""
        written = os.pread(self._stack_file, _MAX_STACK_FILE, 0).decode(errors="replace")
        text = written.partition("\nExtension modules:")[0]
        if len(text) <= _MAX_STACK:
            return text.strip()
        tail = text[_STACK_HEAD - _MAX_STACK :]  # the main thread comes last, and matters most
        return f"{text[:_STACK_HEAD]}\n[…]\n{tail}"

    def close(self) -> None:
        self._reactor.unwatch(self.channel.socket.fileno())
        self._resources.close()
        self.progress = Progress.from_buffer_copy(self.progress)  # frees the mapping without waiting for a collection

    def read_reports(self) -> None:
        for report in self.channel.receive():
            match report.WhichOneof("kind"):
                case "hello":
                    self._check_version(report.hello)
                case "log":
                    self._write_log(report.log)
                case "ready":
                    self.ready = True
                case "failure":
                    self.failure = self.failure or report.failure
                case _:
                    self.on_report(report)
        if self.channel.closed:
            self._reactor.unwatch(self.channel.socket.fileno())

    def _check_version(self, version: str) -> None:
        if version != VERSION:
            summary = f"version {version} is installed, but this launcher is {VERSION}"
            self.failure = Failure(cause=Cause.VERSION_MISMATCH, summary=summary, exit_code=EXIT_TEMPORARY)

    def _write_log(self, record: Log) -> None:
        standard_level = record.level // 10 * 10  # structlog knows no others
        level = min(max(standard_level, logging.DEBUG), logging.CRITICAL)
        fields = json.loads(record.fields_json)
        self.log.bind(**fields).log(level, record.event[:_MAX_LOG_EVENT])

    def _handle_output(self, lines: list[str]) -> None:
        if self.process.killed_at is not None:  # a doomed rank's complaints about its peers are only noise
            return
        if len(lines) > _LINES_PER_READ:  # logging a line costs far more than printing it
            lines = [*lines[:_LINES_PER_READ], f"[{len(lines) - _LINES_PER_READ} more lines]"]
        for line in lines:
            self.log.info(line, source="output")
