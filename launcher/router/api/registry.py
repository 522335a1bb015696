"""The protocols that the HTTP server speaks. A new one is listed here, and in pyproject.toml's import contracts."""

from launcher.router.api import probes
from launcher.router.api.anthropic import routes as anthropic
from launcher.router.api.openai import errors as openai_errors
from launcher.router.api.openai import routes as openai
from launcher.router.api.openapi import routes as openapi
from launcher.router.api.operator import access, commands, incidents
from launcher.router.api.page import routes as page
from launcher.router.api.responses import routes as responses
from launcher.router.api.retrieval import routes as retrieval
from launcher.router.api.tgi import routes as tgi
from launcher.router.api.vllm import routes as vllm

# Of two that share a path, the first has its errors.
HTTP_PROTOCOLS = (
    openai.PROTOCOL,
    responses.PROTOCOL,
    anthropic.PROTOCOL,
    retrieval.PROTOCOL,
    tgi.PROTOCOL,
    vllm.PROTOCOL,
    probes.PROTOCOL,
    access.PROTOCOL,
    commands.PROTOCOL,
    incidents.PROTOCOL,
    page.PROTOCOL,
    openapi.PROTOCOL,
)

DEFAULT_ERROR_FORMAT = openai_errors.format_error
"""For a path that no protocol has, and for a protocol with no format of its own."""
