"""Why a request is refused or fails, and how each protocol says so."""

from enum import Enum
from typing import NamedTuple

from grpc import StatusCode


class Codes(NamedTuple):
    http: int
    grpc: StatusCode
    openai_type: str
    tgi_http: int
    tgi_type: str


class Kind(Enum):
    INVALID = Codes(400, StatusCode.INVALID_ARGUMENT, "invalid_request_error", 422, "validation")
    UNAUTHORIZED = Codes(401, StatusCode.UNAUTHENTICATED, "authentication_error", 401, "unauthorized")
    NOT_FOUND = Codes(404, StatusCode.NOT_FOUND, "invalid_request_error", 404, "not_found")
    TOO_LARGE = Codes(413, StatusCode.RESOURCE_EXHAUSTED, "invalid_request_error", 413, "validation")
    OVERLOADED = Codes(429, StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error", 429, "overloaded")
    FAILED = Codes(500, StatusCode.INTERNAL, "server_error", 424, "generation")
    UNAVAILABLE = Codes(503, StatusCode.UNAVAILABLE, "server_error", 503, "overloaded")


class RequestError(Exception):
    def __init__(self, kind: Kind, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.kind, self.field = kind, field


def invalid(field: str, problem: str) -> RequestError:
    return RequestError(Kind.INVALID, f"{field}: {problem}", field)


def full(setting: str, limit: int) -> RequestError:
    return RequestError(Kind.OVERLOADED, f"the server is full: {setting} is {limit}; retry shortly")
