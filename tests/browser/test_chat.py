"""Trying models of every kind."""

import json
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.browser.reading import button, conversation, incidents, message_box, say, verdict, visit
from tests.support import checkpoints
from tests.support.agents.scripted import Script
from tests.support.forkserver import WITH_TRANSFORMERS
from tests.support.pooling import tiny as pooling
from tests.support.routed.servers import signal_worker, worker_table
from tests.support.server import Server
from tests.support.streams import release
from tests.support.vision import file_of, picture
from tests.system.several.config_file import ConfigFile

MARKUP = "<img src=x onerror=alert(1)> **Paris** é"


@pytest.fixture(scope="module")
def several(browser, tiny, seeing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    base = checkpoints.copy(tiny, folder / "base")
    checkpoints.edit_json(base / "tokenizer_config.json", chat_template=None)
    models = {
        "base": {"id": base},
        "seeing": {"id": seeing("smolvlm").folder, "max_context": 600},
        "embed": {"id": pooling.embedder(tmp_path_factory.mktemp("embed")), "load": "demand"},
        "rerank": {"id": pooling.classifier(tmp_path_factory.mktemp("rerank"))},
    }
    models["broken"] = {"id": folder / "missing"}
    config = ConfigFile(folder / "config.toml").write(models)
    with Server(None, folder, arguments=[config], forked=True, preload=WITH_TRANSFORMERS) as server:
        server.wait_event("ready")
        yield server


def choose(page, server, model):
    visit(page, f"{server.url}/ui", "Degraded")
    page.get_by_role("combobox", name="Model", exact=True).select_option(model)


def test_a_conversation_with_reasoning_stays_text(page, pair):
    script = Script(pair, "hermes")
    script.say_on_cues({"And Italy?": "Rome.", "": script.message(MARKUP, reasoning="It is in France.")})
    visit(page, f"{pair.url}/ui")
    expect(button(page, "Add image")).to_be_hidden()
    say(page, "<b>The capital?</b>")

    expect(conversation(page).get_by_text(MARKUP, exact=True)).to_be_visible()
    expect(conversation(page)).to_contain_text(re.compile(r"\d+ tokens"))
    expect(conversation(page).get_by_text("It is in France.")).to_be_hidden()
    conversation(page).get_by_text("Reasoning").click()
    expect(conversation(page).get_by_text("It is in France.", exact=True)).to_be_visible()
    expect(conversation(page).locator("img, b")).to_have_count(0)

    message_box(page).fill("And Italy?")
    with page.expect_request("**/chat/completions") as second:
        message_box(page).press("Enter")
    contents = [message["content"].strip() for message in second.value.post_data_json["messages"]]
    assert contents == ["<b>The capital?</b>", MARKUP, "And Italy?"]
    expect(conversation(page)).to_contain_text("Rome.")


def test_an_answer_streams_and_can_be_stopped(page, pair):
    Script(pair, "hermes").say("Once upon a time there was a very long story, which had no end in sight.")
    cancelled = pair.metric("launcher_requests_total", outcome="cancelled")
    pair.trigger("closed")
    visit(page, f"{pair.url}/ui")
    say(page, "Tell a story.")
    expect(conversation(page)).to_contain_text("Once")
    button(page, "Stop").click()

    expect(conversation(page)).to_contain_text("Stopped")
    pair.wait(lambda: pair.metric("launcher_requests_total", outcome="cancelled") == cancelled + 1)
    release(pair)
    say(page, "Again.")
    expect(conversation(page).get_by_text("no end in sight")).to_have_count(1)


def test_an_answer_outlives_the_router(page, pair):
    story = "Once upon a time the router was killed, and nobody noticed."
    Script(pair, "hermes").say(story)
    pair.trigger("closed")
    visit(page, f"{pair.url}/ui")
    say(page, "Tell a story.")
    expect(conversation(page)).to_contain_text("Once")
    os.kill(pair.status()["router_pid"], signal.SIGKILL)

    expect(incidents(page).first).to_contain_text("Router was killed by SIGKILL")
    release(pair)
    expect(conversation(page).get_by_text(story, exact=True)).to_be_visible()


def test_a_routed_worker_answers_until_it_is_killed(page, tmp_path):
    (tmp_path / "config.toml").write_text(worker_table())
    with Server(None, tmp_path, arguments=[tmp_path / "config.toml"], forked=True) as server:
        visit(page, f"{server.url}/ui")
        expect(page.get_by_role("region", name="Workers")).to_contain_text("speechReady")
        say(page, "stream")
        expect(conversation(page)).to_contain_text("one")
        signal_worker(server)
        expect(conversation(page).locator(".problem")).to_be_visible()  # a cut answer does not pass for a whole one

        server.trigger("go")
        say(page, "stream")
        expect(conversation(page)).to_contain_text("onetwo")


def test_a_refused_message_comes_back_to_be_edited(page, pair):
    too_long = "x y " * 5000
    visit(page, f"{pair.url}/ui")
    say(page, too_long)
    expect(page.get_by_role("alert").filter(has_text="tokens")).to_be_visible()
    expect(message_box(page)).to_have_value(too_long)
    expect(conversation(page)).not_to_contain_text("x y")


def test_a_failed_model_is_explained_beside_those_that_serve(page, several):
    visit(page, f"{several.url}/ui", "Degraded")
    expect(verdict(page)).to_contain_text(re.compile("Model broken has failed: .*missing"))
    expect(page.get_by_role("article", name="broken")).to_contain_text("Failed")


def test_an_image_reaches_the_model_and_a_broken_one_is_named(page, several):
    choose(page, several, "seeing")
    with page.expect_file_chooser() as chooser:
        button(page, "Add image").click()
    good = {"name": "good.png", "mimeType": "image/png", "buffer": file_of(picture(40, 30))}
    chooser.value.set_files([good, {**good, "name": "broken.png", "buffer": b"no image"}])
    expect(page.get_by_text("broken.png cannot be read as an image.")).to_be_visible()

    with page.expect_request("**/chat/completions") as sent:
        say(page, "What is this?")
    expect(conversation(page).get_by_role("img", name="good.png")).to_be_visible()
    expect(conversation(page)).to_contain_text(re.compile(r"\d+ tokens?"))
    (message,) = json.loads(sent.value.post_data)["messages"]
    assert [part["type"] for part in message["content"]] == ["image_url", "text"]


def test_a_model_without_a_template_continues_the_text(page, several):
    choose(page, several, "base")
    expect(conversation(page)).to_contain_text("no chat template")
    say(page, "Once upon")
    expect(conversation(page)).to_contain_text(re.compile(r"\d+ tokens?"))


def test_an_embedder_on_demand_compares_lines(page, several):
    choose(page, several, "embed")
    say(page, "a cat\na dog\n\na cat")
    expect(conversation(page)).to_contain_text("dimensions")
    expect(conversation(page).get_by_role("row")).to_have_text([re.compile("a dog$"), "1.000a cat"])


def test_a_reranker_orders_documents(page, several):
    documents = ["a dog", "the cat sat", "rain"]
    results = several.post("/v1/rerank", model="rerank", query="cat", documents=documents).json()["results"]
    choose(page, several, "rerank")
    say(page, "\n".join(["cat", *documents]))
    expected = [f"{each['relevance_score']:.3f}{documents[each['index']]}" for each in results]
    expect(conversation(page).get_by_role("row")).to_have_text(expected)
