"""The routes that drain, resume and restart a replica, and that reload the config. The supervisor does the work."""

import asyncio
import hashlib
import hmac
from http import HTTPStatus
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import Scope

from launcher.records import as_dict
from launcher.router.api.protocol import HttpProtocol, key_of
from launcher.router.requests.errors import ErrorKind, RequestError
from launcher.router.service import InferenceService
from shard_proto.v1.control_pb2 import CommandRequest, Report, View
from shard_proto.v1.inference_pb2 import AdminCommand

_COMMANDS_PATH = "/admin/commands/"
_ID_BYTES = 8
_SUPERVISOR_ANSWERS_WITHIN = 5.0  # seconds; it takes one turn of its loop
_MAX_QUOTED = 40


def _routes(service: InferenceService) -> APIRouter:
    router = APIRouter()

    async def about_replica(request: Request, action: Literal["drain", "resume", "restart"]) -> Response:
        view = service.view
        if not view.replica_ids and not view.has_served:
            return _conflict("the server is still starting, and has no replicas yet")
        replica = _replica_called(request.path_params["id"], view)
        return await _give(service, request, CommandRequest(action=action, replica=replica))

    @router.post("/admin/replicas/{id}/drain")
    async def drain(request: Request) -> Response:
        return await about_replica(request, "drain")

    @router.post("/admin/replicas/{id}/resume")
    async def resume(request: Request) -> Response:
        return await about_replica(request, "resume")

    @router.post("/admin/replicas/{id}/restart")
    async def restart(request: Request) -> Response:
        return await about_replica(request, "restart")

    @router.post("/admin/reload")
    async def reload(request: Request) -> Response:
        return await _give(service, request, CommandRequest(action="reload"))

    @router.get(_COMMANDS_PATH + "{id}")
    async def command(request: Request) -> Response:
        command_id = request.path_params["id"]
        if found := _find(service.view, command_id):
            return JSONResponse(as_dict(found))
        problem = f"there is no command {command_id[:_MAX_QUOTED]!r}; only the latest of this run are kept"
        raise RequestError(ErrorKind.NOT_FOUND, problem)

    return router


def _replica_called(text: str, view: View) -> int:
    ids = {str(number): number for number in view.replica_ids}
    if text not in ids:
        known = f"the replicas are {', '.join(ids)}" if ids else "this server has none"
        raise RequestError(ErrorKind.NOT_FOUND, f"there is no replica {text[:_MAX_QUOTED]!r}; {known}")
    return ids[text]


async def _give(service: InferenceService, request: Request, asked: CommandRequest) -> Response:
    """A router that replays the request gives it the same id, by which the supervisor knows not to run it again."""
    asked.id = hashlib.blake2b(request.state.identify(), digest_size=_ID_BYTES).hexdigest()
    asked.client = request.client.host if request.client else ""
    asked.key_name = key_of(request.scope).name or ""
    asked.key_digest = hashlib.sha256(_credentials(request.headers)).digest()
    service.report(Report(command=asked))
    try:
        async with asyncio.timeout(_SUPERVISOR_ANSWERS_WITHIN):
            while not (command := _find(service.view, asked.id)):
                await service.gate.next_view()
    except TimeoutError:
        problem = f"the supervisor does not answer; if it goes on, it will run this as command {asked.id}"
        raise RequestError(ErrorKind.UNAVAILABLE, problem) from None
    if command.state == "refused":
        return _conflict(command.detail)
    return JSONResponse(as_dict(command), HTTPStatus.ACCEPTED)


def _asks_about_its_own_command(service: InferenceService, scope: Scope) -> bool:
    """A reload may revoke the key with which a command was given. That key still learns the command's outcome."""
    path = scope["path"].removeprefix(scope["root_path"])
    if scope["method"] != "GET" or not path.startswith(_COMMANDS_PATH):
        return False
    credentials = _credentials(Headers(scope=scope))
    if service.keys.is_open and not credentials:  # it was refused for where it comes from
        return False
    asker = service.view.askers.get(path.removeprefix(_COMMANDS_PATH), b"")
    return hmac.compare_digest(asker, hashlib.sha256(credentials).digest())


def _credentials(headers: Headers) -> bytes:
    return "\n".join(headers.getlist("authorization") + headers.getlist("x-api-key")).encode()


def _find(view: View, command_id: str) -> AdminCommand | None:
    return next((command for command in view.status.commands if command.id == command_id), None)


def _conflict(message: str) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": "refused"}
    return JSONResponse({"error": error}, HTTPStatus.CONFLICT)


PROTOCOL = HttpProtocol(_routes, needs_admin=True, is_excepted=_asks_about_its_own_command)
