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
from launcher.logs.lines import parse_line
from launcher.supervisor.processes.process import spawn_kept
from launcher.wording import printable
from shard_proto.child import EXIT_TEMPORARY

log = logging.getLogger("launcher")
_FIXED = {"server.http_port": 0, "supervisor.drain_timeout": 0, "log.format": "json"}
_DEFAULTS = {"server.max_request_bytes": 1 << 30, "server.max_image_bytes": 1 << 28}
_TAKEN = {*_FIXED, "model.id", "log.level", "supervisor.drain_delay"} | {
    f"server.{key}" for key in ("host", "grpc_port", "api_key", "api_key_file", "tls_cert", "tls_key")
}
_GRACE = 10.0
_links: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _let_go() -> None:
    """A forked copy of a link would keep the server alive after its owner."""
    for link in _links:
        link.close()


os.register_at_fork(after_in_child=_let_go)


class PrivateServer:
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        given = {full_name(key): str(value) for key, value in settings.items() if value is not None}
        if taken := sorted(given.keys() & _TAKEN):
            raise StartError(f"a pipeline's server is private, and sets {', '.join(taken)} itself")
        values = {**_DEFAULTS, **given, **_FIXED, "model.id": model}
        load_config(None, [(name, value, "") for name, value in values.items()], {})
        self.api_key, self.address = secrets.token_urlsafe(), ""
        environment = {
            name: value
            for name, value in os.environ.items()
            if name and not name.startswith("LAUNCHER_") and name not in ("MODEL_ID", "NUM_SHARD", "NOTIFY_SOCKET")
        }
        command = [sys.executable, "-P", "-m", "launcher", "run", *(f"--set={n}={v}" for n, v in values.items())]
        self._keeper, self._link, output = spawn_kept(
            command, environment | {"LAUNCHER_SERVER__API_KEY": self.api_key}, {}
        )
        _links.add(self._link)
        self._owner, self._settled, self._ended = os.getpid(), threading.Event(), threading.Event()
        self._last_words: deque[str] = deque(maxlen=30)
        self._exit_code = EXIT_TEMPORARY
        threading.Thread(target=self._follow, args=[output], daemon=True, name="launcher log").start()

    def wait_until_ready(self) -> None:
        """It needs no deadline of its own: the supervisor ends a start that stalls."""
        self._settled.wait()
        self.raise_if_ended()

    def raise_if_ended(self, patience: float = 0) -> None:
        if self._ended.wait(patience):
            raise StartError(*self._last_words or ["the server has stopped"], exit_code=self._exit_code)

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        with suppress(OSError):
            self._link.send(bytes([signal.SIGTERM]), socket.MSG_NOSIGNAL)
            self._ended.wait(_GRACE if self.address else 0)
            self._link.shutdown(socket.SHUT_WR)
        self._ended.wait(_GRACE)
        self._link.close()

    def _follow(self, output: int) -> None:
        try:
            with open(output, encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    self._hear(line)
            with suppress(ChildProcessError):  # the program may reap its children itself
                os.waitpid(self._keeper, 0)
        finally:
            self._ended.set()
            self._settled.set()

    def _hear(self, line: str) -> None:
        if not (parsed := parse_line(line)):
            self._last_words.append(line.rstrip())
            return
        level, event, fields = parsed
        if event == "ready":
            self.address = fields["grpc"]
            self._settled.set()
        elif event == "incident":
            event = f"{fields['summary']}; {fields['action']}"
            self._last_words.clear()
            self._last_words.extend(filter(None, ["\n".join(fields["evidence"]), fields["stack"]]))
        if level == logging.CRITICAL:
            self._exit_code = fields.get("exit_code", EXIT_TEMPORARY)
            self._last_words.appendleft(event)
        else:
            log.log(level, "%s", printable(event), extra={"fields": fields})
