"""The page's commands, by mouse and by keyboard."""

from playwright.sync_api import expect

from tests.browser.reading import act, button, expect_verdict, outcome, replica, verdict, visit, wait_for_updates


def states(server):
    return [each["state"] for each in server.status()["replicas"]]


def test_drain_and_resume_a_replica(page, pair):
    visit(page, f"{pair.url}/ui")
    act(page, "Drain replica 1")
    expect(outcome(page)).to_contain_text("Drained replica 1")
    expect(replica(page, 1)).to_contain_text("Drained")
    expect_verdict(page, "In maintenance")
    assert states(pair) == ["ready", "drained"]

    act(page, "Drain replica 0")
    expect(outcome(page)).to_contain_text("Cannot drain replica 0")

    act(page, "Resume replica 1")
    expect(outcome(page)).to_contain_text("Resumed replica 1")
    expect_verdict(page, "Healthy")
    assert states(pair) == ["ready", "ready"]


def test_restart_a_replica_with_the_keyboard_alone(page, pair):
    visit(page, f"{pair.url}/ui")
    pid = pair.shard()["pid"]
    commands = pair.status()["commands"]
    restart = button(page, "Restart replica 0")
    for _ in range(20):
        page.keyboard.press("Tab")
        if restart.evaluate("button => button === document.activeElement"):
            break
    wait_for_updates(page)
    expect(restart).to_be_focused()
    expect(restart).to_have_css("outline-style", "solid")

    page.keyboard.press("Enter")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(restart).to_be_focused()
    assert pair.status()["commands"] == commands

    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(outcome(page)).to_contain_text("Restarted replica 0")
    assert pair.shard()["pid"] != pid
    expect(restart).to_be_focused()


def test_a_restart_on_request_is_maintenance_also_where_no_other_replica_serves(page, pair):
    visit(page, f"{pair.url}/ui")
    pair.trigger("hold")
    act(page, "Restart replica 1")
    expect(replica(page, 1)).to_contain_text("Starting")
    expect_verdict(page, "In maintenance")
    expect(verdict(page)).to_contain_text("Replica 1 is restarting on request")
    (pair.folder / "hold").unlink()
    expect_verdict(page, "Healthy")

    act(page, "Drain replica 1")
    expect(replica(page, 1)).to_contain_text("Drained")
    pair.trigger("hold")
    act(page, "Restart replica 0")
    expect(verdict(page)).to_contain_text("No replica serves now")
    expect_verdict(page, "In maintenance")
    act(page, "Resume replica 1")
    expect(verdict(page)).to_contain_text("Replica 1 is resuming on request")


def test_an_outcome_is_unknown_only_while_the_page_cannot_know_it(page, pair):
    visit(page, f"{pair.url}/ui")
    page.route("**/admin/reload", lambda route: route.fulfill(status=504))
    act(page, "Reload config")
    expect(outcome(page)).to_contain_text("Reloading the config: the outcome is unknown")

    pair.trigger("hold")
    act(page, "Restart replica 1")
    expect(replica(page, 1)).to_contain_text("Starting")
    expect(outcome(page)).to_contain_text("Starting its shards")
    page.route("**/status/live?*", lambda route: route.abort())
    expect(outcome(page)).to_contain_text("The server was lost meanwhile")

    of_another_run = pair.get("/status/live").json()
    of_another_run["status"]["commands"] = []
    page.route("**/status/live?*", lambda route: route.fulfill(json=of_another_run))
    expect(outcome(page)).to_contain_text("no longer knows of it")

    (pair.folder / "hold").unlink()
    page.unroute_all(behavior="ignoreErrors")
    expect(outcome(page)).to_contain_text("Restarted replica 1")


def test_with_only_a_drained_replica_left_it_says_what_to_press(page, launch):
    server = launch({"shards.replicas": 2, "supervisor.max_restarts": 0}, forked=True)
    visit(page, f"{server.url}/ui")
    act(page, "Drain replica 1")
    expect(replica(page, 1)).to_contain_text("Drained")
    server.kill_shard()
    expect_verdict(page, "Down")
    expect(verdict(page)).to_contain_text("Replica 1 is drained; resume it")
    act(page, "Resume replica 1")
    expect(verdict(page)).to_contain_text("Once that is mended, restart replica 0")
    act(page, "Restart replica 0")
    expect_verdict(page, "Healthy")


def test_a_reload_reports_its_failure_and_its_success(page, launch, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("")
    server = launch(arguments=[config], forked=True)
    visit(page, f"{server.url}/ui")

    config.write_text("[server]\nmax_qeue = 1\n")
    act(page, "Reload config")
    expect(outcome(page)).to_contain_text("Reloading the config failed")
    expect(outcome(page)).to_contain_text("max_qeue")
    expect(verdict(page)).to_contain_text("The last reload failed")

    config.write_text("[server]\nmax_queue = 1\n")
    act(page, "Reload config")
    expect(outcome(page)).to_contain_text("Reloaded the config")
    expect(verdict(page)).not_to_contain_text("The last reload failed")
