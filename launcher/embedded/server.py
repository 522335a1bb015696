"""Runs `launcher run` under a keeper, so that it ends with this process however that ends."""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from launcher.config.sources import full_name, load_config
from launcher.errors import StartError
from launcher.history.location import NOWHERE
from launcher.logs.lines import parse_line
from launcher.supervisor.processes.process import spawn_under_keeper
from launcher.wording import printable
from shard_proto.child import EXIT_TEMPORARY

log = logging.getLogger("launcher")

_FIXED_SETTINGS = {"server.http_port": 0, "supervisor.drain_timeout": 0, "log.format": "json"}
_DEFAULT_SETTINGS = {
    "server.max_request_bytes": 1 << 30,
    "server.max_image_bytes": 1 << 28,
    "supervisor.state_dir": NOWHERE,  # A script's incidents do not belong in the history of the user's servers.
}
_REFUSED_SETTINGS = {
    *_FIXED_SETTINGS,
    "model.id",
    "log.level",
    "supervisor.drain_delay",
    "server.host",
    "server.grpc_port",
    "server.api_key",
    "server.api_key_file",
    "server.tls_cert",
    "server.tls_key",
}
# Like those that start with LAUNCHER_, these are meant for another server or for the calling program.
_WITHHELD_VARIABLES = ("MODEL_ID", "NUM_SHARD", "NOTIFY_SOCKET")
_STOP_SECONDS = 10.0
_LAST_LINES_KEPT = 30

# A keeper kills its server once every copy of its socket is closed, so a fork of this process must not keep one.
_keeper_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_keeper_sockets() -> None:
    for keeper_socket in _keeper_sockets:
        keeper_socket.close()


os.register_at_fork(after_in_child=_close_keeper_sockets)


class PrivateServer:
    """A server on a free loopback port, with a key of its own. A thread passes its log on to `logging`."""

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        command = _command(model, settings)
        self.api_key = secrets.token_urlsafe()
        self.address = ""  # It is empty until the server is ready.
        self._owner_pid = os.getpid()
        self._ready_or_ended = threading.Event()
        # The log's thread writes the last lines and the exit code, and others read them only once `_ended` is set.
        self._ended = threading.Event()
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES_KEPT)
        self._exit_code = EXIT_TEMPORARY
        self._keeper_pid, self._keeper_socket, output = spawn_under_keeper(command, _environment(self.api_key), {})
        _keeper_sockets.add(self._keeper_socket)
        threading.Thread(target=self._follow_log, args=[output], daemon=True, name="launcher log").start()

    def wait_until_ready(self) -> None:
        """It needs no deadline of its own: the supervisor ends a start that stalls."""
        self._ready_or_ended.wait()
        self.raise_if_ended()

    def raise_if_ended(self, within: float = 0) -> None:
        """Waits so many seconds, and raises the server's last error as soon as it has ended."""
        if self._ended.wait(within):
            problems = self._last_lines or ["the server has stopped"]
            raise StartError(*problems, exit_code=self._exit_code)

    def stop(self) -> None:
        if os.getpid() != self._owner_pid:  # A fork that exits must leave its parent's server alone.
            return
        with suppress(OSError):
            self._keeper_socket.send(bytes([signal.SIGTERM]), socket.MSG_NOSIGNAL)
            if self.address:
                self._ended.wait(_STOP_SECONDS)
            self._keeper_socket.shutdown(socket.SHUT_WR)  # The keeper then kills whatever is left.
        self._ended.wait(_STOP_SECONDS)
        self._keeper_socket.close()

    def _follow_log(self, output: int) -> None:
        try:
            with open(output, encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    self._handle_line(line)
            with suppress(ChildProcessError):  # The program may reap its children itself.
                os.waitpid(self._keeper_pid, 0)
        finally:
            self._ended.set()
            self._ready_or_ended.set()

    def _handle_line(self, line: str) -> None:
        parsed = parse_line(line)
        if not parsed:
            self._last_lines.append(line.rstrip())
            return
        level, event, fields = parsed
        if event == "ready":
            self.address = fields["grpc"]
            self._ready_or_ended.set()
        elif event == "incident":
            event = f"{fields['summary']}; {fields['action']}"
            details = ["\n".join(fields["evidence"]), fields["stack"]]
            self._last_lines.clear()
            self._last_lines.extend(detail for detail in details if detail)
        if level == logging.CRITICAL:  # It says why the server gives up, and so it leads the exception.
            self._exit_code = fields.get("exit_code", EXIT_TEMPORARY)
            self._last_lines.appendleft(event)
        else:
            log.log(level, "%s", printable(event), extra={"fields": fields})


def _command(model: str, settings: Mapping[str, Any]) -> list[str]:
    """Raises StartError for a mistake in the settings, so that no process starts for it."""
    given = {full_name(key): str(value) for key, value in settings.items() if value is not None}
    refused = sorted(given.keys() & _REFUSED_SETTINGS)
    if refused:
        raise StartError(f"a pipeline's server is private, and sets {', '.join(refused)} itself")
    values = {**_DEFAULT_SETTINGS, **given, **_FIXED_SETTINGS, "model.id": model}
    load_config(None, [(name, value, "") for name, value in values.items()], environment={})
    flags = [f"--set={name}={value}" for name, value in values.items()]
    return [sys.executable, "-P", "-m", "launcher", "run", *flags]


def _environment(api_key: str) -> dict[str, str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name and not name.startswith("LAUNCHER_") and name not in _WITHHELD_VARIABLES
    }
    environment["LAUNCHER_SERVER__API_KEY"] = api_key
    return environment
