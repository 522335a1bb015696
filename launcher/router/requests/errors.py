"""Why a request is refused or fails. `api.statuses` gives each kind its status."""

from enum import Enum, StrEnum, auto


class ErrorKind(Enum):
    INVALID = auto()
    UNAUTHORIZED = auto()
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


class RequestError(Exception):
    """Its message is shown to the client. `field` is the part of the request that is at fault, if one is."""

    def __init__(self, kind: ErrorKind, message: str, field: str | None = None, limit: Limit | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.field = field
        self.limit = limit

    def __reduce__(self) -> tuple[object, ...]:
        return RequestError, (self.kind, str(self), self.field, self.limit)


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(ErrorKind.INVALID, f"{field}: {problem}", field)


def overloaded(limit: Limit, value: int) -> RequestError:
    return RequestError(ErrorKind.OVERLOADED, f"the server is full: {limit} is {value}; retry shortly", limit=limit)
