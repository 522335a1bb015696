"""What the page says of a server, as things go wrong and right again."""

import re
import signal

import pytest
from playwright.sync_api import expect

from shard_proto.causes import Cause
from tests.browser.reading import button, expect_verdict, incidents, replica, verdict, visit, wait_for_updates
from tests.support.hub import CHUNK, MODEL, WEIGHTS, MockHub, files_in
from tests.support.server import free_port
from tests.support.streams import assert_answers

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
FAILS_ON_REQUEST = f"""
@around("shard.engine.engine:Engine.step")
def fail(step, engine):
    print({MARKUP!r}, flush=True)
    raise RuntimeError({MARKUP!r} + "\\u202e")
"""
# The last words of a server reach only a poll that is waiting. With this fault, a test knows when one is.
SHOWS_POLLS = """
@around("launcher.router.api.page.live:live_status")
def show(live_status, service, cursor):
    if cursor and triggered("show a poll"):
        sys.modules[live_status.__module__]._LONGEST_WAIT_SECONDS = 9
        (folder / "polling").touch()
    return live_status(service, cursor)
"""


def wait_for_a_poll(server):
    server.trigger("show a poll")
    server.wait((server.folder / "polling").exists)


def test_a_killed_shard_appears_and_heals(page, pair):
    visit(page, pair.url)  # the root leads a browser to the page
    expect(verdict(page)).to_contain_text("Serving tiny on 2 replicas")
    pair.trigger("hold")
    pid = pair.kill_shard(signal.SIGSEGV, replica=1)

    expect_verdict(page, "Degraded")
    expect(page).to_have_title(re.compile("^Degraded"))
    expect(verdict(page)).to_contain_text("Replica 1 rank 0 was killed by SIGSEGV")
    expect(verdict(page)).to_contain_text("Native code crashed")
    expect(verdict(page).get_by_role("progressbar", name="Replica 1")).to_be_visible()
    expect(replica(page, 1)).to_contain_text("Recovering")

    verdict(page).get_by_role("link", name="See the incident").click()
    incident = incidents(page).filter(has_text=f"pid {pid}")
    expect(incident.get_by_role("group", name="Stacks")).to_contain_text("Segmentation fault")
    (pair.folder / "hold").unlink()
    expect_verdict(page, "Healthy")
    expect(replica(page, 1)).to_contain_text(f"pid {pair.shard(replica=1)['pid']}")

    # A newer incident comes above it, and takes neither its place nor the focus.
    pair.kill_shard(replica=0)
    expect(incidents(page).first).to_contain_text("Replica 0 rank 0 was killed by SIGKILL")
    expect(incident.get_by_role("group", name="Stacks")).to_be_visible()
    expect(incident.locator("summary")).to_be_focused()


def test_the_plots_show_what_happened_before_the_page_was_opened(page, pair):
    assert_answers(pair)
    visit(page, f"{pair.url}/ui")
    expect(page.get_by_role("figure", name="Tokens a second")).to_contain_text(re.compile(r"peak \d"))
    expect(page.get_by_role("figure", name="Time to first token")).to_contain_text(re.compile(r"peak [\d.]+ m?s"))
    expect(page.get_by_role("meter", name="Memory of CPU")).to_be_visible()


def test_a_download_shows_its_progress(page, launch, tiny, tmp_path, request):
    hub = MockHub(files_in(tiny))
    request.addfinalizer(hub.close)
    hub.hold_at = 5 * CHUNK
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
    server = launch(model=MODEL, env=env, wait=False, forked=True)
    visit(page, f"{server.url}/ui", "Starting")
    expect(verdict(page)).to_contain_text(f"Downloading {5 * CHUNK / len(hub.files[WEIGHTS]):.0%}")
    hub.let_go.set()
    expect_verdict(page, "Healthy")


def test_the_cause_stays_when_the_launcher_has_exited_and_stays_text(page, launch, tmp_path):
    settings = {
        "server.http_port": free_port(),
        "supervisor.max_restarts": 0,
        "supervisor.state_dir": tmp_path,
        "model.served_name": MARKUP,
    }
    server = launch(settings, fault=FAILS_ON_REQUEST + SHOWS_POLLS, forked=True)
    visit(page, f"{server.url}/ui")
    wait_for_a_poll(server)
    assert server.post("/v1/completions", prompt="a").status_code == 503
    server.wait_exit()

    expect(page.get_by_role("alert").filter(has_text="Lost the server")).to_be_visible()
    expect_verdict(page, "Failed")
    expect(verdict(page)).to_contain_text(f"RuntimeError: {MARKUP}\\u202e")
    expect(verdict(page)).to_contain_text(Cause.EXCEPTION.advice.replace("`", ""))
    expect(button(page, "Reload config")).to_be_disabled()
    incidents(page).click()
    expect(incidents(page).get_by_role("group", name="The last")).to_contain_text(MARKUP)
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator("main img, main b")).to_have_count(0)

    launch(settings, forked=True)
    expect_verdict(page, "Healthy")
    expect(page.get_by_text("Lost the server")).to_be_hidden()
    page.reload()
    expect(page.get_by_role("region", name="Incidents")).to_contain_text(re.compile("Earlier runs.*RuntimeError"))


@pytest.mark.parametrize(("number", "title"), [(signal.SIGKILL, "No connection"), (signal.SIGTERM, "Stopped")])
def test_it_says_when_the_server_has_gone(page, launch, number, title):
    server = launch(fault=SHOWS_POLLS, forked=True)
    visit(page, f"{server.url}/ui")
    wait_for_a_poll(server)
    server.process.send_signal(number)
    expect_verdict(page, title)
    expect(page.get_by_text("Lost the server")).to_be_visible()


def test_a_hidden_tab_asks_nothing(page, pair):
    visit(page, f"{pair.url}/ui")
    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    witness = page.context.new_page()
    visit(witness, f"{pair.url}/ui")
    wait_for_updates(witness, 3)
    assert len(asked) <= 1  # one may have been on its way
    with page.expect_response("**/status/live?*"):
        page.evaluate(set_hidden, False)


def test_it_fits_a_phone_and_follows_the_dark_mode(page, pair):
    page.set_viewport_size({"width": 320, "height": 640})
    pair.kill_shard(signal.SIGSEGV)
    visit(page, f"{pair.url}/ui")
    incidents(page).first.click()
    expect(page.get_by_role("group", name="Stacks")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50


def test_a_model_that_loads_on_demand_is_not_counted_as_down(page, pair):
    answer = pair.get("/status/live").json()
    status = answer["status"]
    status["models"].append({**status["models"][0], "name": "other", "state": "starting"})
    status["replicas"].append({**status["replicas"][0], "id": 2, "model": "other", "state": "starting"})
    page.route("**/status/live?*", lambda route: route.fulfill(json=answer))
    visit(page, f"{pair.url}/ui")
    expect(verdict(page)).to_contain_text("Serving tiny on 2 replicas. Loading other.")
    page.unroute_all(behavior="ignoreErrors")


def test_a_gpu_host_shows_its_cards_and_remedies(page, pair):
    """The machine has no GPU, so this changes the server's answers on their way."""
    card = {"id": "GPU-0123abcd-ef", "name": "H100", "state": "in_use", "detail": "", "memory_total": 80e9}
    card |= {"memory_used": 60e9, "utilization": 0.5, "temperature": 61}
    lost = {**card, "id": "GPU-4567abcd-ef", "state": "retired", "detail": "Xid 79", "memory_used": None}
    remedy = {"setting": "shards.cuda_graphs", "value": "false", "reason": "gpu_fault", "model": "tiny"}
    answer = pair.get("/status/live").json()
    answer["status"] |= {"devices": [card, lost], "remedies": [remedy]}
    page.route("**/status/live?*", lambda route: route.fulfill(json=answer))

    visit(page, f"{pair.url}/ui")
    expect(page.get_by_role("meter", name="Memory of GPU-0123abcd")).to_have_attribute("aria-valuenow", "75")
    expect(page.get_by_role("region", name="Devices")).to_contain_text("H100 · 50% busy · 61 °C")
    expect(verdict(page)).to_contain_text("GPU-4567abcd is retired: Xid 79")
    expect(verdict(page)).to_contain_text("shards.cuda_graphs = false, after gpu_fault")
    page.unroute_all(behavior="ignoreErrors")
