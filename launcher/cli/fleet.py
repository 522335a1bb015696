"""`launcher drain`, `resume`, `restart` and `reload`: each gives the server a command, and follows it to its end."""

import math
import os
import signal
import time
from http import HTTPStatus
from typing import Annotated, Any, NoReturn

import typer

from launcher.cli.options import DEFAULT_URL, ApiKey, CaCert, Url, fail
from launcher.cli.server_http import Refused, ServerHttp, Unreachable
from launcher.wording import printable

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
# Counted in tries: a server that is gone refuses each at once, and one that replaces its router lets each wait.
_TRIES_WITHOUT_AN_ANSWER = 10
_EXIT_FAILED = 1
_EXIT_INTERRUPTED = 128 + signal.SIGINT
_NOT_PERMITTED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_GOES_ON = "the server goes on with it, and `launcher status` shows how it ends"

ReplicaId = Annotated[
    int, typer.Argument(metavar="ID", min=0, help="The replica, as `launcher status` lists it.", show_default=False)
]
Timeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", min=0, help="Stop waiting after this long, and exit with 75. The server goes on."),
]


def drain(
    replica: ReplicaId,
    url: Url = DEFAULT_URL,
    timeout: Timeout = None,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Take one replica out of service, to free its cards.

    Its requests finish or move to other replicas. It stays drained until it is resumed.

    Example: launcher drain 1
    """
    server = ServerHttp.at(url, api_key, ca_cert)
    _run(server, f"/admin/replicas/{replica}/drain", timeout, f"replica {replica} is drained")


def resume(
    replica: ReplicaId,
    url: Url = DEFAULT_URL,
    timeout: Timeout = None,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Put a drained or failed replica back into service.

    Example: launcher resume 1
    """
    server = ServerHttp.at(url, api_key, ca_cert)
    _run(server, f"/admin/replicas/{replica}/resume", timeout, f"replica {replica} is in service")


def restart(
    replica: ReplicaId,
    url: Url = DEFAULT_URL,
    timeout: Timeout = None,
    api_key: ApiKey = None,
    ca_cert: CaCert = None,
) -> None:
    """Restart one replica without failing a request.

    New requests go to other replicas meanwhile, or wait if there is no other.

    Example: launcher restart 0
    """
    server = ServerHttp.at(url, api_key, ca_cert)
    _run(server, f"/admin/replicas/{replica}/restart", timeout, f"replica {replica} is in service")


def reload(url: Url = DEFAULT_URL, timeout: Timeout = None, api_key: ApiKey = None, ca_cert: CaCert = None) -> None:
    """Have the server apply its config again, and wait for the outcome.

    It exits with 0 only if the reload is done. An unchanged config replaces every replica.

    Example: launcher reload --timeout 600
    """
    _run(ServerHttp.at(url, api_key, ca_cert), "/admin/reload", timeout, "reload done")


def _run(server: ServerHttp, path: str, timeout: float | None, success: str) -> None:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    command = _give(server, path)
    try:
        command = _follow(server, command, deadline)
    except KeyboardInterrupt:
        fail(f"stopped waiting for the {command['action']}; {_GOES_ON}", _EXIT_INTERRUPTED)
    if command["state"] == "running":
        fail(f"the {command['action']} has not ended within --timeout ({timeout:g} s); {_GOES_ON}", os.EX_TEMPFAIL)
    if command["state"] != "done":
        fail(f"{command['action']} {command['state']}: {command['detail']}", _EXIT_FAILED)
    print(printable(f"{success}; {command['detail']}" if command["detail"] else success))


def _give(server: ServerHttp, path: str) -> dict[str, Any]:
    """It is sent only once, since a request that got no answer may still have been taken."""
    try:
        command = server.post(path)
    except Unreachable as error:
        fail(error, os.EX_TEMPFAIL)
    except Refused as error:
        if error.status in _NOT_PERMITTED:
            fail(error, os.EX_NOPERM)
        fail(error, _EXIT_FAILED if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT) else os.EX_TEMPFAIL)
    if not isinstance(command, dict) or not command.keys() >= {"id", "action", "state", "detail"}:
        fail(f"the answer from {server.url} is not shardkeeper's; is --url its HTTP address?", os.EX_TEMPFAIL)
    return command


def _follow(server: ServerHttp, command: dict[str, Any], deadline: float) -> dict[str, Any]:
    """Prints each stage. Returns the command once it has ended, or as it stands at the deadline."""
    shown = ""
    unanswered = 0
    while command["state"] == "running":
        if command["detail"] != shown:
            shown = command["detail"]
            print(printable(shown), flush=True)
        if time.monotonic() >= deadline:
            break
        time.sleep(_RETRY_SECONDS if unanswered else _POLL_SECONDS)
        try:
            command = server.get(f"/admin/commands/{command['id']}")
            unanswered = 0
        except (Unreachable, Refused) as error:
            unanswered += 1
            is_final = isinstance(error, Refused) and error.status in (*_NOT_PERMITTED, HTTPStatus.NOT_FOUND)
            if is_final or unanswered >= _TRIES_WITHOUT_AN_ANSWER:
                _lose_sight(command, error)
    return command


def _lose_sight(command: dict[str, Any], error: Exception) -> NoReturn:
    fail(f"the server took the {command['action']}, but its outcome is unknown: {error}", os.EX_TEMPFAIL)
