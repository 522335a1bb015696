"""Anthropic's error bodies."""

from launcher.router.api.protocol import HttpError
from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import ErrorKind, RequestError

_TYPES = {
    ErrorKind.INVALID: "invalid_request_error",
    ErrorKind.UNAUTHORIZED: "authentication_error",
    ErrorKind.FORBIDDEN: "permission_error",
    ErrorKind.NOT_FOUND: "not_found_error",
    ErrorKind.TOO_LARGE: "request_too_large",
    ErrorKind.OVERLOADED: "rate_limit_error",
    ErrorKind.FAILED: "api_error",
    ErrorKind.UNAVAILABLE: "overloaded_error",
}
_THEIR_FIELD_FOR = {"stop": "stop_sequences"}


def format_error(error: RequestError) -> HttpError:
    message = error.message_naming(_THEIR_FIELD_FOR)
    if error.overflow:  # agents look for these words, and then shorten the conversation
        message = f"prompt is too long: {error.overflow.tokens} tokens > {error.overflow.limit} maximum ({message})"
    body = {"type": "error", "error": {"type": _TYPES[error.kind], "message": message}}
    return HttpError(STATUSES[error.kind].http, body)
