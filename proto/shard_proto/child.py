"""A child's side of supervision: orders in, reports and logs out."""

import json
import logging
import select
import socket
import threading
import traceback
from collections import deque

from shard_proto import VERSION
from shard_proto.causes import Cause
from shard_proto.channel import Channel
from shard_proto.progress import IDLE_TICK, Progress
from shard_proto.v1.control_pb2 import Failure, Log, Order, Report

# The launcher's exit codes, from sysexits.h.
EXIT_TEMPORARY = 75  # starting it again may help
EXIT_CONFIG = 78  # it will fail the same way until something is changed

_MAX_BACKLOG = 1 << 20  # past this many unsent bytes, log records are dropped
_OWN_PACKAGES = ("launcher", "shard", "shard_kernels")
_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class Fault(Exception):
    """A failure whose cause the child knows. With an exit code, a restart cannot help."""

    def __init__(self, cause: Cause, summary: str, exit_code: int = 0) -> None:
        super().__init__(summary)
        self.cause = cause
        self.exit_code = exit_code


class SupervisorLink:
    """Any thread may report. Only one may take orders."""

    def __init__(self, descriptor: int, progress: Progress) -> None:
        self.progress = progress
        self.channel = Channel(socket.socket(fileno=descriptor), Order)
        self._lock = threading.RLock()
        self._orders: deque[Order] = deque()  # received, but not yet handed out
        self.report(Report(hello=VERSION))
        logging.root.addHandler(_LogForwarder(self))
        logging.captureWarnings(True)
        for package in _OWN_PACKAGES:
            logging.getLogger(package).setLevel(logging.INFO)

    def report(self, report: Report) -> None:
        with self._lock:
            if report.HasField("log") and self.channel.backlog >= _MAX_BACKLOG:
                return
            self.channel.send(report)

    def flush(self) -> None:
        """For a child whose event loop has made the socket non-blocking."""
        with self._lock:
            self.channel.flush()

    def report_failure(self, error: BaseException) -> None:
        failure = Failure(traceback=_encodable("".join(traceback.format_exception(error))))
        if isinstance(error, Fault):
            failure.cause = error.cause
            failure.summary = _encodable(error)
            failure.exit_code = error.exit_code
        else:
            failure.cause = Cause.EXCEPTION
            failure.summary = _encodable(f"{type(error).__name__}: {error}")
        self.channel.socket.setblocking(True)  # the process exits next, so all of this must leave first
        self.report(Report(failure=failure))

    def orders(self) -> list[Order]:
        """Those that have arrived. Never waits."""
        orders = [*self._orders, *self.channel.receive()]
        self._orders.clear()
        if self.channel.closed:
            raise SystemExit(0)
        return orders

    def wait_for_order(self) -> Order:
        while True:
            self._orders.extend(self.orders())
            if self._orders:
                return self._orders.popleft()
            self.progress.advance()
            select.select([self.channel.socket], [], [], IDLE_TICK)


class _LogForwarder(logging.Handler):
    """Hands log records, with their `extra` fields, to the supervisor, which tags and writes them."""

    def __init__(self, supervisor: SupervisorLink) -> None:
        super().__init__()
        self._supervisor = supervisor

    def emit(self, record: logging.LogRecord) -> None:
        fields = {key: value for key, value in vars(record).items() if key not in _RECORD_ATTRIBUTES}
        event = _encodable(self.format(record))
        log = Log(level=record.levelno, event=event, fields_json=json.dumps(fields, default=str))
        self._supervisor.report(Report(log=log))


def _encodable(text: object) -> str:
    """Escapes lone surrogates, which protobuf refuses."""
    return str(text).encode(errors="backslashreplace").decode()
