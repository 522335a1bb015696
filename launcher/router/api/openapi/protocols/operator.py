"""The routes for operators: probes, status, incidents and commands."""

from typing import Annotated, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from launcher.history.format import Run
from launcher.router.api import probes
from launcher.router.api.openapi.operation import JSON, Count, Operation, Parameter, Reply, Section, about
from launcher.router.api.openapi.protocols import tgi
from launcher.router.api.openapi.protocols.openai import ERROR_FORM
from launcher.router.api.openapi.records import record_of
from launcher.router.api.operator import access, commands, incidents
from launcher.router.requests.errors import ErrorKind
from shard_proto.v1.inference_pb2 import AdminCommand, Incident, Status


class Liveness(TypedDict):
    alive: bool
    detail: NotRequired[Annotated[str, about("Why it is not alive.")]]


class Health(TypedDict):
    state: Annotated[str, about("As in `/status`.")]
    detail: Annotated[str, about("The phase or cause behind any state but `ready`.")]


class StoredIncident(record_of(Incident)):  # type: ignore[misc]
    run: Annotated[Run | None, about("The launcher that it happened to. It is null until the incident is stored.")]


class Access(TypedDict):
    key: Annotated[str | None, about("The name of the key that came with the request.")]
    admin: Annotated[bool, about("Whether this client may give commands.")]
    reason: Annotated[str, about("If it may not, why.")]


_LIVENESS = {
    200: Reply("The supervisor and the router work.", {JSON: Liveness}),
    503: Reply("The supervisor has stopped running.", {JSON: Liveness}),
}
_HEALTH = {
    200: Reply("A model or a routed worker can serve.", {JSON: Health}),
    503: Reply("None can, or the server is shutting down.", {JSON: Health}),
}
_TO_THE_PAGE = Reply("With `Accept: text/html`, which needs no key.", {}, {"Location": "The status page."})
_ROOT = {**_HEALTH, 307: _TO_THE_PAGE}
_PROBES = [
    Operation("GET /livez", "getLiveness", "Check liveness", _LIVENESS),
    Operation("HEAD /livez", "headLiveness", "Check liveness", _LIVENESS),
    Operation("GET /health", "getHealth", "Check readiness", _HEALTH),
    Operation("HEAD /health", "headHealth", "Check readiness", _HEALTH),
    Operation("GET /ping", "getPing", "Check readiness, for SageMaker", _HEALTH),
    Operation("HEAD /ping", "headPing", "Check readiness, for SageMaker", _HEALTH),
    Operation("POST /ping", "postPing", "Check readiness, for SageMaker", _HEALTH),
    Operation(
        "GET /",
        "getRoot",
        "Check readiness as on TGI, or lead a browser to the status page",
        _ROOT,
        error_forms=[tgi.ERROR_FORM],
    ),
    Operation("HEAD /", "headRoot", "Check readiness as on TGI", _ROOT, error_forms=[tgi.ERROR_FORM]),
    Operation(
        "GET /status",
        "getStatus",
        "Get the state of the server, its models, replicas and devices",
        {200: Reply("The status, with the latest incidents of this run.", {JSON: record_of(Status)})},
    ),
    Operation(
        "GET /metrics",
        "getMetrics",
        "Get the metrics",
        {200: Reply("The metrics, in Prometheus's text format.", {"text/plain": str})},
    ),
]
_HISTORY = Operation(
    "GET /incidents",
    "listIncidents",
    "List the incidents of this and earlier runs",
    {200: Reply("The incidents, oldest first.", {JSON: list[StoredIncident]})},
    parameters=[Parameter("limit", Annotated[Count, Field(lt=10**18)], "Gives only so many of the newest.")],
    refusals=[ErrorKind.INVALID],
)
_ACCESS = Operation(
    "GET /access",
    "getAccess",
    "Ask what this client may do",
    {200: Reply("Its key's name, and its rights.", {JSON: Access})},
)

_COMMAND = {JSON: record_of(AdminCommand)}
_TAKEN_OR_REFUSED = {
    202: Reply("The command is taken. Ask for it by its id until its state is not `running`.", _COMMAND),
    409: Reply("The command is refused. The message says why.", {JSON: ERROR_FORM.type}),
}


def _on_a_replica(action: str, summary: str) -> Operation:
    return Operation(
        f"POST /admin/replicas/{{id}}/{action}",
        f"{action}Replica",
        summary,
        _TAKEN_OR_REFUSED,
        parameters=[Parameter("id", Count, "The replica's id in `/status`.")],
        refusals=[ErrorKind.NOT_FOUND, ErrorKind.UNAVAILABLE],
    )


_COMMANDS = [
    _on_a_replica("drain", "Take a replica out of service, without failing a request"),
    _on_a_replica("resume", "Put a drained replica back in service"),
    _on_a_replica("restart", "Restart a replica, without failing a request"),
    Operation("POST /admin/reload", "reload", "Reload the config", _TAKEN_OR_REFUSED, refusals=[ErrorKind.UNAVAILABLE]),
    Operation(
        "GET /admin/commands/{id}",
        "getCommand",
        "Ask how a command is going",
        {200: Reply("The command. Its state is `running`, `done`, `failed` or `refused`.", _COMMAND)},
        parameters=[Parameter("id", str, "The id that the command was given.")],
        refusals=[ErrorKind.NOT_FOUND],
    ),
]

SECTIONS = [
    Section("monitoring", probes.PROTOCOL, ERROR_FORM, _PROBES),
    Section("monitoring", incidents.PROTOCOL, ERROR_FORM, [_HISTORY]),
    Section("monitoring", access.PROTOCOL, ERROR_FORM, [_ACCESS]),
    Section("admin", commands.PROTOCOL, ERROR_FORM, _COMMANDS),
]
