"""The protocols that the HTTP server speaks. A new one is listed here, and in pyproject.toml's import contracts."""

from launcher.router.api import probes
from launcher.router.api.openai import errors as openai_errors
from launcher.router.api.openai import routes as openai
from launcher.router.api.tgi import routes as tgi

HTTP_PROTOCOLS = (
    probes.PROTOCOL,
    openai.PROTOCOL,
    tgi.PROTOCOL,
)

DEFAULT_ERROR_FORMAT = openai_errors.format_error
"""For a path that no protocol has, and for a protocol with no format of its own."""
