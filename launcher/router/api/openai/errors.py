"""OpenAI's error bodies."""

from launcher.router.api.protocol import HttpError
from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import ErrorKind, RequestError

_OVERFLOW_CODE = "context_length_exceeded"
_TYPES = {
    ErrorKind.INVALID: "invalid_request_error",
    ErrorKind.UNAUTHORIZED: "authentication_error",
    ErrorKind.FORBIDDEN: "permission_error",
    ErrorKind.NOT_FOUND: "invalid_request_error",
    ErrorKind.TOO_LARGE: "invalid_request_error",
    ErrorKind.OVERLOADED: "rate_limit_error",
    ErrorKind.FAILED: "server_error",
    ErrorKind.UNAVAILABLE: "server_error",
}


def format_error(error: RequestError) -> HttpError:
    details = {"message": str(error), "type": _TYPES[error.kind], "param": error.field, "code": error.kind.label}
    if error.overflow:
        # litellm knows this error by these words. LangChain knows it by its code, but looks only in the message.
        limit = f"This model's maximum context length is {error.overflow.limit} tokens"
        details["message"] = f"{error}. {limit} ({_OVERFLOW_CODE})."
        details["code"] = _OVERFLOW_CODE
    return HttpError(STATUSES[error.kind].http, {"error": details})
