"""Each path is refused in the form of the protocol that it belongs to."""

import httpx
import pytest

from launcher.router.answers.record import Record
from launcher.router.api.http.app import HttpApp
from launcher.router.api.registry import HTTP_PROTOCOLS
from launcher.router.api.statuses import STATUSES
from launcher.router.requests.errors import ErrorKind, RequestError

OPENAI_KEYS = {"error"}
TGI_KEYS = {"error", "error_type"}


@pytest.mark.parametrize("kind", ErrorKind)
def test_every_protocol_can_spell_every_kind_of_error(kind):
    assert kind in STATUSES
    formats = [protocol.format_error for protocol in HTTP_PROTOCOLS if protocol.format_error]
    for format_error in formats:
        status, body = format_error(RequestError(kind, "the reason"))
        assert 400 <= status < 600
        assert "the reason" in str(body)


@pytest.mark.parametrize(
    ("method", "path", "status", "keys"),
    [
        ("GET", "/v1/models", 503, OPENAI_KEYS),
        ("GET", "/v1/models/a/b", 503, OPENAI_KEYS),
        ("POST", "/v1/completions", 400, OPENAI_KEYS),
        ("GET", "/v1/completions", 405, OPENAI_KEYS),
        ("GET", "/info", 503, TGI_KEYS),
        ("POST", "/generate", 422, TGI_KEYS),
        ("PUT", "/", 405, TGI_KEYS),
        ("POST", "/status", 405, OPENAI_KEYS),
        ("GET", "/generated", 404, OPENAI_KEYS),
    ],
)
async def test_a_refusal_has_the_form_of_its_path(router, method, path, status, keys):
    async def app(scope, receive, send):
        scope["state"] = {"send": send, "record": Record(), "exceeded_connection_limit": 0}
        await HttpApp(router.service)(scope, receive, send)

    if method == "POST":
        await router.serve()
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://router", trust_env=False) as client:
        response = await client.request(method, path)
    assert (response.status_code, response.json().keys()) == (status, keys)
