"""Why a request is refused or fails. `api.statuses` gives each kind its status."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class ErrorKind(Enum):
    INVALID = auto()
    UNAUTHORIZED = auto()
    FORBIDDEN = auto()
    NOT_FOUND = auto()
    TOO_LARGE = auto()
    OVERLOADED = auto()
    FAILED = auto()
    UNAVAILABLE = auto()

    @property
    def label(self) -> str:
        """How metrics, logs and OpenAI's error code spell it. Renaming a kind would change all three."""
        return self.name.lower()


class Limit(StrEnum):
    """The bounds that keep one client from harming others, as the log and the metrics name them."""

    CONNECTIONS = "server.max_connections"
    CLIENT_TIMEOUT = "server.client_timeout"
    HEADERS = "headers"
    PIPELINING = "pipelining"
    REQUEST_BYTES = "server.max_request_bytes"
    REQUEST_MEMORY = "server.max_request_memory"
    PREPARATION = "preparation"
    QUEUE = "server.max_queue"
    IMAGE_QUEUE = "server.max_image_queue_bytes"
    KEY_REQUESTS = "key.max_requests"


class Overflow(NamedTuple):
    """Clients shorten a conversation by themselves if they can recognise this error."""

    tokens: int
    limit: int


class RequestError(Exception):
    """Its message is shown to the client. `field` is the part of the request that is at fault, if one is."""

    def __init__(self, kind: ErrorKind, message: str, field: str | None = None, limit: Limit | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.field = field
        self.limit = limit
        self.overflow: Overflow | None = None
        self.protocol = ""  # on a path that two protocols share, the one in which the client spoke
        self.is_counted = False

    def message_naming(self, their_fields: Mapping[str, str]) -> str:
        """For a protocol that has other names for some fields."""
        if self.field and self.field in their_fields:
            return their_fields[self.field] + str(self).removeprefix(self.field)
        return str(self)

    def __reduce__(self) -> tuple[object, ...]:
        return RequestError, (self.kind, str(self)), vars(self)


def too_long(field: str, problem: str, overflow: Overflow) -> RequestError:
    error = invalid(field, problem)
    error.overflow = overflow
    return error


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(ErrorKind.INVALID, f"{field}: {problem}", field)


def overloaded(limit: Limit, value: int) -> RequestError:
    return RequestError(ErrorKind.OVERLOADED, f"the server is full: {limit} is {value}; retry shortly", limit=limit)
