"""OpenAI's error bodies."""

from launcher.router.api.protocol import HttpError
from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import ErrorKind, RequestError

_TYPES = {
    ErrorKind.INVALID: "invalid_request_error",
    ErrorKind.UNAUTHORIZED: "authentication_error",
    ErrorKind.NOT_FOUND: "invalid_request_error",
    ErrorKind.TOO_LARGE: "invalid_request_error",
    ErrorKind.OVERLOADED: "rate_limit_error",
    ErrorKind.FAILED: "server_error",
    ErrorKind.UNAVAILABLE: "server_error",
}


def format_error(error: RequestError) -> HttpError:
    details = {"message": str(error), "type": _TYPES[error.kind], "param": error.field, "code": error.kind.label}
    return HttpError(STATUSES[error.kind].http, {"error": details})
