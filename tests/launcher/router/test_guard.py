"""Who may give commands, and which routes need no key."""

import httpx
import pytest

from launcher.config import Config
from launcher.router.answers.record import Record
from launcher.router.api.http.app import HttpApp

KEYS = [{"name": "ops", "key": "sk-ops", "admin": True}, {"name": "team", "key": "sk-team"}]
ADMIN = {"authorization": "Bearer sk-ops"}
ELSEWHERE = "192.0.2.7"
COMMAND = "/admin/no-such-command"  # a client that gets past the guard is told 404


def connect(router, peer="127.0.0.1", keys=(), **server):
    """Nothing leaves the process: `peer` is only what the app is told."""
    router.service.configure(Config.model_validate({"model": {"id": "a/b"}, "server": server, "key": keys}))
    routes = HttpApp(router.service)

    async def app(scope, receive, send):
        scope["state"] = {"record": Record(), "exceeded_connection_limit": 0}
        await routes(scope, receive, send)

    transport = httpx.ASGITransport(app, client=(peer, 50000))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000", trust_env=False)


async def assert_verdict(client, headers, reason):
    command = await client.post(COMMAND, headers=headers)
    access = (await client.get("/access", headers=headers)).json()
    if reason:
        assert (command.status_code, access["admin"]) == (403, False)
        assert reason in access["reason"]
        assert command.json()["error"]["message"] == access["reason"]
    else:
        assert (command.status_code, access["admin"], access["reason"]) == (404, True, "")


async def test_without_keys_commands_come_only_from_a_loopback_peer(router):
    for peer in ("127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"):
        await assert_verdict(connect(router, peer), {}, None)
    for peer in (ELSEWHERE, f"::ffff:{ELSEWHERE}", "fe80::1"):
        await assert_verdict(connect(router, peer), {}, "only from its own machine")
        await assert_verdict(connect(router, peer), {"x-forwarded-for": "127.0.0.1"}, "only from its own machine")


async def test_without_keys_no_proxy_and_no_other_site_can_give_one(router):
    client = connect(router)
    proxies = ["Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP", "Via", "CF-Connecting-IP"]
    for name in [*proxies, "True-Client-IP", "X-Envoy-External-Address"]:
        await assert_verdict(client, {name: ""}, f"has the header {name.lower()}")
    for headers, reason in [
        ({"host": "localhost:8000", "origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}, None),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, None),
        ({"authorization": "Bearer none", "sec-fetch-site": "none"}, None),
        ({"host": "rebound.example:8000", "sec-fetch-site": "same-origin"}, "only at localhost"),
        ({"host": "127.0.0.1.rebound.example"}, "only at localhost"),
        ({"sec-fetch-site": "cross-site"}, "other sites"),
        ({"sec-fetch-site": "same-site"}, "other sites"),
        ({"origin": "http://127.0.0.1:3000"}, "other sites"),
        ({"origin": "https://other.example"}, "other sites"),
        ({"origin": "null"}, "other sites"),
    ]:
        await assert_verdict(client, headers, reason)


async def test_with_keys_only_an_admin_can_but_also_through_a_proxy(router):
    local = connect(router, keys=KEYS, api_key="sk-root")
    assert (await local.post(COMMAND)).status_code == 401
    assert (await local.get("/access")).status_code == 401
    await assert_verdict(local, {"x-api-key": "sk-team"}, "key team may not give commands")
    assert (await local.get("/status", headers={"x-api-key": "sk-team"})).status_code == 200
    root = await local.get("/access", headers={"x-api-key": "sk-root"})
    assert root.json() == {"key": "server.api_key", "admin": True, "reason": ""}

    proxy = connect(router, ELSEWHERE, KEYS)
    for headers, reason in [
        ({"x-forwarded-for": ELSEWHERE}, None),
        ({"origin": "https://llm.example", "sec-fetch-site": "same-origin"}, None),
        ({"origin": "http://llm.example:8080", "host": "llm.example"}, None),
        ({"origin": "http://llm.example", "x-forwarded-host": "llm.example, inner"}, None),
        ({"origin": "http://llm.example:81", "forwarded": 'for=192.0.2.1;host="llm.example:81"'}, None),
        ({"origin": "http://other.example", "x-forwarded-host": "llm.example"}, "other sites"),
        ({"origin": "https://other.example", "sec-fetch-site": "cross-site"}, "other sites"),
    ]:
        await assert_verdict(proxy, ADMIN | headers, reason)


@pytest.mark.parametrize("prefix", ["", "/llm"])
async def test_cors_never_opens_the_commands(router, prefix):
    client = connect(router, keys=KEYS, cors_origins="*", root_path=prefix)
    origin = {"origin": "https://other.example"}
    preflight = origin | {"access-control-request-method": "POST"}
    assert "access-control-allow-origin" in (await client.options(f"{prefix}/v1/models", headers=preflight)).headers
    for path in ("/admin/reload", f"{prefix}/admin/reload"):
        refused = [await client.options(path, headers=preflight), await client.post(path, headers=origin | ADMIN)]
        assert [response.status_code for response in refused] == [401, 403]
        assert not any("access-control-allow-origin" in response.headers for response in refused)


async def test_a_browser_reaches_the_page_without_a_key_and_nothing_else(router):
    client = connect(router, keys=KEYS)
    as_a_browser = {"accept": "text/html,*/*"}
    for path in ("/", "/ui", "/ui/", "/ui/absent.js"):
        assert (await client.get(path, headers=as_a_browser)).status_code != 401
    for path in ("/status", "/incidents", "/uix", "/v1/models"):
        assert (await client.get(path, headers=as_a_browser)).status_code == 401
    assert (await client.get("/")).status_code == 401
    assert (await client.post("/", headers=as_a_browser)).status_code == 401
