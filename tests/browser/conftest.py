"""Debian's Chromium, driven by Playwright, on real servers."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.agents import scripted
from tests.support.server import Server
from tests.support.streams import GATE

_PATIENCE_MS = 45_000
_STAY_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# A fault: a shard does not finish loading while the file is there.
HELD_LOAD = """
@around("shard.load_model:load_model")
def hold(load, *arguments):
    while (folder / "hold").exists():
        arguments[-1].advance()
        time.sleep(0.01)
    return load(*arguments)
"""

expect.set_options(timeout=_PATIENCE_MS)


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        assert os.environ.get("CI") != "true", "CI must have chromium on PATH"
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_STAY_OFFLINE)


@pytest.fixture
def page(browser):
    """No test may meet an uncaught error, a breach of the page's policy, or a request that leaves this machine."""
    faults = []
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(_PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        context.on("console", lambda message: _is_a_breach(message.text) and faults.append(message.text))
        yield context.new_page()
    assert faults == []


def _is_a_breach(text):
    return "Content Security Policy" in text and "frame-ancestors" not in text  # one test frames the page on purpose


@pytest.fixture(scope="session")
def speaking(tmp_path_factory):
    return scripted.checkpoint(tmp_path_factory.mktemp("speaking"), "hermes")


@pytest.fixture(scope="session")
def _pair(browser, speaking, tmp_path_factory):
    settings = {"model.served_name": "tiny", "shards.replicas": 2, "supervisor.max_restarts": 1000}
    fault = scripted.FAULT + GATE + HELD_LOAD
    with Server(speaking, tmp_path_factory.mktemp("pair"), settings, fault=fault, forked=True) as server:
        yield server.wait_ready()


@pytest.fixture
def pair(_pair):
    """One server with two replicas of a model that follows a script. A test leaves it healthy."""
    yield _pair
    for name in ("closed", "hold", "scripts"):
        (_pair.folder / name).unlink(missing_ok=True)
    _pair.wait_healthy()
