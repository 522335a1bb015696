"""The routes behind the status page. tests/browser has the page itself."""

import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import launcher
from tests.support.streams import assert_answers

STATIC = Path(launcher.__file__).parent / "router/api/page/static"
FILES = [path.relative_to(STATIC).as_posix() for path in STATIC.rglob("*.*") if path.name != "index.html"]


def live(server, cursor=""):
    return server.get("/status/live", params={"cursor": cursor}).json()


def test_only_a_browser_is_led_to_the_page(plain):
    led = plain.get("/", headers={"accept": "text/html,application/xhtml+xml,*/*;q=0.8"})
    assert (led.status_code, led.headers["location"]) == (307, "/ui")
    assert plain.get("/").json()["state"] == "ready"


def test_every_file_is_served_confined_and_asked_for_again(plain):
    for path in ["/ui", "/ui/", *(f"/ui/{name}" for name in FILES)]:
        answer = plain.get(path)
        assert answer.status_code == 200, path
        assert "frame-ancestors 'none'" in answer.headers["content-security-policy"]
        assert answer.headers["cache-control"] == "no-cache"
        assert plain.get(path, headers={"if-none-match": answer.headers["etag"]}).status_code == 304
    assert plain.get("/ui/app.js").headers["content-type"] == "text/javascript; charset=utf-8"
    assert set(re.findall(r'(?:href|src)="(?:ui/)?([^#"]+)"', plain.get("/ui").text)) <= set(FILES)


@pytest.mark.parametrize(
    "name", ["missing.js", "%2e%2e/routes.py", "%2e%2e/static/app.js", "app.js%00", "chat", "a" * 999]
)
def test_nothing_else_is_served(plain, name):
    assert plain.get(f"/ui/{name}").status_code == 404


def test_a_wrong_cursor_is_refused(plain):
    assert plain.get("/status/live?cursor=a_b_c").status_code == 400


def test_the_live_status_gives_each_incident_and_sample_once(launch):
    server = launch(forked=True)
    answers = [server.wait(lambda: (answer := live(server))["samples"][1:] and answer)]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(live, server, answers[0]["cursor"])
        server.kill_shard(signal.SIGSEGV)
        answers.append(waiting.result())
    server.wait_restarts(1)
    assert_answers(server)

    def first_tokens():
        loads = [load for answer in answers for sample in answer["samples"] for load in sample["loads"].values()]
        return sum(load["first_tokens"] for load in loads)

    server.wait(lambda: answers.append(live(server, answers[-1]["cursor"])) or first_tokens())
    answers.append(live(server, answers[-1]["cursor"]))
    assert first_tokens() == 1
    assert [incident["cause"] for answer in answers for incident in answer["status"]["incidents"]] == ["segfault"]
    assert live(server)["status"]["incidents"] == server.incidents()


@pytest.mark.long
def test_the_page_outlasts_an_upgrade(launch, tmp_path):
    shutil.copytree(Path(launcher.__file__).parent, tmp_path / "launcher")
    server = launch(env={"PYTHONPATH": str(tmp_path)})
    installed = tmp_path / "launcher/router/api/page/static"
    (installed / "app.js").write_text("the next version")
    (installed / "new.js").write_text("the next version")
    shutil.rmtree(installed / "styles")

    for name in FILES:
        assert server.get(f"/ui/{name}").content == (STATIC / name).read_bytes()
    assert server.get("/ui/new.js").status_code == 404
