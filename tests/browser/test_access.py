"""Keys, proxies, and the pages of other sites."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from tests.browser.reading import act, button, conversation, expect_verdict, outcome, say, visit, wait_for_updates
from tests.support.server import Server

ADMIN_KEY = "key-of-the-operators"
READER_KEY = "key-of-the-search-team"
KEYS = f"""
[[key]]
name = "operators"
key = "{ADMIN_KEY}"
admin = true

[[key]]
name = "search-team"
key = "{READER_KEY}"
"""


@pytest.fixture(scope="module")
def guarded(browser, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "config.toml").write_text(KEYS)
    settings = {"server.root_path": "/llm", "model.max_context": 64}
    with Server(tiny, folder, settings, arguments=[folder / "config.toml"], forked=True) as server:
        yield server.wait_ready()


@contextmanager
def site(respond):
    """A server on loopback. `respond` gives the status, headers and body for a request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError, httpx.TransportError):  # the test is over
                status, headers, body = respond(self)
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def stripping_proxy(server):
    def forward(request):
        if not request.path.startswith("/llm"):
            return 404, {}, b""
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        headers["X-Forwarded-For"] = "127.0.0.1"
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        url = server.url + request.path.removeprefix("/llm")
        answer = server.http.request(request.command, url, headers=headers, content=body)
        answer.headers.pop("transfer-encoding", None)
        return answer.status_code, answer.headers, answer.content

    return site(forward)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")


def test_it_asks_for_a_key_and_keeps_it_for_the_tab(page, guarded):
    refused = guarded.metric("launcher_requests_total", outcome="unauthorized")
    page.goto(guarded.url)
    expect(page.get_by_label("API key")).to_be_focused()
    give_key(page, "wrong")
    expect(page.get_by_text("does not accept that key")).to_be_visible()
    give_key(page, "“quoted”")
    expect(page.get_by_text("only ASCII")).to_be_visible()

    # While it waits for a key it asks nothing, for as long as another tab takes to ask three times.
    witness = page.context.new_page()
    witness.goto(guarded.url)
    give_key(witness, ADMIN_KEY)
    wait_for_updates(witness, 3)
    assert guarded.metric("launcher_requests_total", outcome="unauthorized") == refused + 3

    give_key(page, f" {READER_KEY} ")
    expect_verdict(page, "Healthy")
    page.reload()
    expect(page.get_by_text("key search-team may not give commands")).to_be_visible()
    expect(button(page, "Drain replica 0")).to_be_disabled()
    assert page.evaluate("localStorage.length + document.cookie.length") == 0

    button(page, "Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize("path", ["/llm/ui", "/llm/ui/", "/ui/"])
def test_it_works_where_no_proxy_strips_the_prefix(page, guarded, path):
    page.goto(guarded.url + path)
    give_key(page, READER_KEY)
    expect_verdict(page, "Healthy")


@pytest.mark.parametrize("path", ["/llm", "/llm/ui/"])
def test_it_works_behind_a_proxy_that_strips_the_prefix(page, guarded, path):
    with stripping_proxy(guarded) as proxy:
        page.goto(proxy + path)
        give_key(page, ADMIN_KEY)
        act(page, "Reload config")
        expect(outcome(page)).to_contain_text("Reloaded the config")
        say(page, "Hi")
        expect(conversation(page)).to_contain_text("token")


def test_another_site_can_neither_give_a_command_nor_frame_the_page(page, pair):
    commands = pair.status()["commands"]
    drain = f"{pair.url}/admin/replicas/0/drain"
    html = f'<iframe src="{pair.url}/ui"></iframe><form method="post" action="{drain}"><button>Win</button></form>'
    with site(lambda _: (200, {"Content-Type": "text/html"}, html.encode())) as other:
        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            page.goto(other)
        page.evaluate("url => fetch(url, { method: 'POST', mode: 'no-cors' }).catch(() => {})", drain)
        with page.expect_response(drain) as answer:
            button(page, "Win").click()
    assert answer.value.status == 403
    assert pair.status()["commands"] == commands

    visit(page, f"{pair.url}/ui")
    expect(button(page, "Drain replica 0")).to_be_enabled()
