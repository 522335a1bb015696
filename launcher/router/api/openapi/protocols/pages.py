"""The status page, and the description itself."""

from typing import Annotated, Any

from typing_extensions import TypedDict

from launcher.router.api.openapi import routes as description
from launcher.router.api.openapi.operation import JSON, Count, Operation, Parameter, Reply, Section, about
from launcher.router.api.openapi.protocols.openai import ERROR_FORM
from launcher.router.api.openapi.records import record_of
from launcher.router.api.page import routes as page
from launcher.router.requests.errors import ErrorKind
from shard_proto.v1.inference_pb2 import Status


class LoadSample(TypedDict):
    age: Annotated[float, about("In seconds.")]
    loads: Annotated[dict[str, dict[str, float]], about("By model, the figures that the page plots.")]


class LiveStatus(TypedDict):
    cursor: str
    time: Annotated[float, about("The server's clock, in seconds since 1970.")]
    status: record_of(Status)  # type: ignore[valid-type]
    incident_count: Annotated[Count, about("Of this run.")]
    supervisor_is_silent: bool
    samples: list[LoadSample]


_UNCHANGED = Reply("It is still the one that `If-None-Match` names.", {})
_PAGE = {200: Reply("The page.", {"text/html": str}), 304: _UNCHANGED}
_FILE = {200: Reply("The file.", dict.fromkeys(["text/javascript", "text/css", "image/svg+xml"], str)), 304: _UNCHANGED}


def _for_a_file(method: str) -> Operation:
    return Operation(
        f"{method} /ui/{{name}}",
        f"{method.lower()}PageFile",
        "Get a file of the status page",
        _FILE,
        parameters=[Parameter("name", str, "Its path, which may hold slashes.")],
        refusals=[ErrorKind.NOT_FOUND],
        is_keyless=True,
    )


_PAGE_OPERATIONS = [
    Operation("GET /ui", "getPage", "Get the status page", _PAGE, is_keyless=True),
    Operation("HEAD /ui", "headPage", "Get the status page", _PAGE, is_keyless=True),
    _for_a_file("GET"),
    _for_a_file("HEAD"),
    Operation(
        "GET /status/live",
        "getLiveStatus",
        "Wait briefly for a change of state, as the status page does",
        {200: Reply("The status, with only the incidents and samples that came after the cursor.", {JSON: LiveStatus})},
        description="This is the page's own, and may change in any release. Other clients should use `/status`.",
        parameters=[Parameter("cursor", str, "That of the last answer.")],
        refusals=[ErrorKind.INVALID],
    ),
]
_DESCRIPTION = Operation(
    "GET /openapi.json",
    "getOpenApi",
    "Get this description",
    {200: Reply("An OpenAPI 3.1 document.", {JSON: dict[str, Any]})},
    refusals=[ErrorKind.UNAVAILABLE],
)

SECTIONS = [
    Section("pages", page.PROTOCOL, ERROR_FORM, _PAGE_OPERATIONS),
    Section("pages", description.PROTOCOL, ERROR_FORM, [_DESCRIPTION]),
]
