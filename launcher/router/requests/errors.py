"""Why a request is refused or fails. `api.statuses` gives each kind its status."""

from enum import Enum, auto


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


class RequestError(Exception):
    """Its message is shown to the client. `field` is the part of the request that is at fault, if one is."""

    def __init__(self, kind: ErrorKind, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.field = field


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(ErrorKind.INVALID, f"{field}: {problem}", field)


def overloaded(setting: str, limit: int) -> RequestError:
    return RequestError(ErrorKind.OVERLOADED, f"the server is full: {setting} is {limit}; retry shortly")
