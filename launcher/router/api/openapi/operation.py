"""What the description of a protocol is written with.

The type of a body or of an answer is anything that pydantic can make a JSON schema of. Answers are `TypedDict`s, since
those tell a field that may be missing from one that may be null. Their docstrings are shown to clients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from launcher.router.api.protocol import ErrorFormat, HttpProtocol, Json
from launcher.router.requests.errors import ErrorKind, RequestError

JSON = "application/json"
EVENT_STREAM = "text/event-stream"  # its type is that of one event: the `data`, and the name in `event` if it has one

Count = Annotated[int, Field(ge=0)]
Logprob = Annotated[float, Field(le=0)]

# The refusals of a route that asks about a model, of one that reads a body for it, and of one that runs it.
ASKS_ABOUT_A_MODEL = (ErrorKind.FORBIDDEN, ErrorKind.NOT_FOUND, ErrorKind.UNAVAILABLE)
USES_A_MODEL = (*ASKS_ABOUT_A_MODEL, ErrorKind.INVALID, ErrorKind.TOO_LARGE, ErrorKind.OVERLOADED, ErrorKind.FAILED)


def about(description: str) -> Any:
    """For `Annotated`."""
    return Field(description=description)


class Reply(NamedTuple):
    description: str
    types: Mapping[str, Any]  # by media type
    headers: Mapping[str, str] = {}  # the description of each


class Parameter(NamedTuple):
    """It is part of the path if that has its name in braces, and otherwise of the query."""

    name: str
    type: Any
    description: str


class ErrorForm(NamedTuple):
    type: Any
    format: ErrorFormat


@dataclass(frozen=True)
class Operation:
    route: str  # the method and the path
    id: str  # a generated client names its function so
    summary: str
    replies: Mapping[int, Reply]  # by status, apart from the refusals
    description: str = ""
    parameters: Sequence[Parameter] = ()
    body: Any = None
    example: Json = field(default_factory=dict)  # of the body
    refusals: Sequence[ErrorKind] = ()  # beside those that come of the key and of the connection
    is_keyless: bool = False  # although it is not among its protocol's `paths_without_key`
    error_forms: Sequence[ErrorForm] = ()  # where they are not just the one of its section

    @property
    def method(self) -> str:
        return self.route.split()[0]

    @property
    def path(self) -> str:
        return self.route.split()[1]


class Section(NamedTuple):
    """The operations of one `HttpProtocol`."""

    tag: str
    protocol: HttpProtocol
    error_form: ErrorForm
    operations: Sequence[Operation]


def error_bodies(format_error: ErrorFormat) -> list[Json]:
    """One of each kind, from which a description takes the values that its fields can have."""
    return [format_error(RequestError(kind, "")).body for kind in ErrorKind]


def one_of(values: Sequence[str]) -> Any:
    """For `Annotated`, where a `Literal` would repeat values that the code has already."""
    return Field(json_schema_extra={"enum": list(dict.fromkeys(values))})
