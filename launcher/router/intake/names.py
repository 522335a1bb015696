"""Finds the name of a request's model in its body, before anything else of it is understood."""

from collections.abc import Callable

from launcher.router.requests.errors import RequestError
from launcher.router.requests.validation import parse_body

FindName = Callable[[bytes], str | None]
"""A protocol's way to do that. It may run in a helper, so it must be fit to be pickled."""

_LONGEST_NAME = 1024


def name_in_json(body: bytes) -> str | None:
    """A body that is not as it should be names none. The protocol then says what is wrong with it."""
    try:
        fields = parse_body(body)
    except RequestError:
        return None
    if not isinstance(fields, dict):
        return None
    parameters = fields.get("parameters")
    tgi_adapter = parameters.get("adapter_id") if isinstance(parameters, dict) else None
    name = tgi_adapter or fields.get("model")
    return name[:_LONGEST_NAME] if isinstance(name, str) and name else None
