"""The one map from a kind of error to its status."""

from typing import NamedTuple

from grpc import StatusCode

from launcher.router.requests.errors import ErrorKind


class ErrorStatus(NamedTuple):
    http: int
    grpc: StatusCode
    headers: dict[str, str]  # of the HTTP response


_RETRY = {"retry-after": "1"}
_NO_RETRY = {"x-should-retry": "false"}  # without it, OpenAI's clients would resend a request that crashes shards

STATUSES = {
    ErrorKind.INVALID: ErrorStatus(400, StatusCode.INVALID_ARGUMENT, _NO_RETRY),
    ErrorKind.UNAUTHORIZED: ErrorStatus(401, StatusCode.UNAUTHENTICATED, _NO_RETRY | {"www-authenticate": "Bearer"}),
    ErrorKind.FORBIDDEN: ErrorStatus(403, StatusCode.PERMISSION_DENIED, _NO_RETRY),
    ErrorKind.NOT_FOUND: ErrorStatus(404, StatusCode.NOT_FOUND, _NO_RETRY),
    ErrorKind.TOO_LARGE: ErrorStatus(413, StatusCode.RESOURCE_EXHAUSTED, _NO_RETRY | {"connection": "close"}),
    ErrorKind.OVERLOADED: ErrorStatus(429, StatusCode.RESOURCE_EXHAUSTED, _RETRY),
    ErrorKind.FAILED: ErrorStatus(500, StatusCode.INTERNAL, _NO_RETRY),
    ErrorKind.UNAVAILABLE: ErrorStatus(503, StatusCode.UNAVAILABLE, _RETRY),
}
