"""TGI's error bodies."""

from launcher.router.api.openai import errors as openai_errors
from launcher.router.api.protocol import HttpError
from launcher.router.api.statuses import STATUSES
from launcher.router.api.tgi.bodies import SPOKEN_AS_VLLM
from launcher.router.requests.errors import ErrorKind, RequestError

_TYPES = {
    ErrorKind.INVALID: "validation",
    ErrorKind.UNAUTHORIZED: "unauthorized",
    ErrorKind.FORBIDDEN: "forbidden",
    ErrorKind.NOT_FOUND: "not_found",
    ErrorKind.TOO_LARGE: "validation",
    ErrorKind.OVERLOADED: "overloaded",
    ErrorKind.FAILED: "generation",
    ErrorKind.UNAVAILABLE: "overloaded",
}
_TGI_STATUS_FOR = {400: 422, 500: 424}  # where TGI departs from the usual status
_TGI_FIELD_FOR = {"prompt": "inputs", "max_tokens": "max_new_tokens"}


def format_error(error: RequestError) -> HttpError:
    if error.protocol == SPOKEN_AS_VLLM:
        return openai_errors.format_error(error)
    message = error.message_naming(_TGI_FIELD_FOR)
    usual_status = STATUSES[error.kind].http
    status = _TGI_STATUS_FOR.get(usual_status, usual_status)
    return HttpError(status, {"error": message, "error_type": _TYPES[error.kind]})
