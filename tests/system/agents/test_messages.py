"""Anthropic's Messages API, through Anthropic's client."""

import base64
import io
import json

import anthropic
import pytest
from PIL import Image

from tests.support.agents.tool_loops import CITY, FUNCTIONS

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"name": each["name"], "description": each["description"], "input_schema": CITY} for each in FUNCTIONS]


def comparable(message):
    fields = {"type", "text", "thinking", "name", "input"}
    return [block.model_dump(include=fields) for block in message.content], message.stop_reason, message.stop_sequence


def both_ways(claude, **body):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 200, **body}
    whole = claude.messages.create(**body)
    with claude.messages.stream(**body) as stream:
        streamed = stream.get_final_message()
    assert comparable(streamed) == comparable(whole)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_blocks_and_stop_reasons_are_the_same_whole_and_streamed(claude, script):
    tokens = script.say(
        script.message("So.", [("get_weather", {"city": "Oslo"}), ("get_time", {"city": "Rome"})], "Hm.")
    )
    message = both_ways(claude, tools=TOOLS)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (message.stop_reason, message.content[3].input) == ("tool_use", {"city": "Rome"})
    assert (
        len(both_ways(claude, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content)
        == 3
    )

    cut = both_ways(claude, tools=TOOLS, max_tokens=len(tokens) - 6)
    assert (cut.stop_reason, cut.content[3].input) == ("max_tokens", {})

    script.say("One. Two.")
    assert comparable(both_ways(claude, stop_sequences=["x", ". T"])) == (
        [{"type": "text", "text": "One"}],
        "stop_sequence",
        ". T",
    )
    script.say("")
    assert comparable(both_ways(claude)) == ([{"type": "text", "text": ""}], "end_turn", None)


def test_blocks_give_the_prompt_that_chat_messages_give(claude, server):
    calling = [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "tool_use", "id": "c", "name": "get_time", "input": {"city": "Rome"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "noon"}]},
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
    ]
    body = {
        "model": "tiny",
        "system": [{"type": "text", "text": "x-anthropic-billing-header: 1"}, {"type": "text", "text": "Be brief."}],
        "messages": [*HELLO, {"role": "assistant", "content": calling}, {"role": "user", "content": results}],
        "tools": TOOLS,
    }
    call = {"id": "c", "function": {"name": "get_time", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "noon"},
        {"role": "user", "content": "And?"},
    ]
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    expected = server.post("/tokenize", messages=messages, tools=tools).json()["count"]
    assert claude.messages.count_tokens(**body).input_tokens == expected
    claude.messages.create(max_tokens=1, **body)
    usage = claude.messages.create(max_tokens=1, **body).usage
    assert usage.input_tokens + usage.cache_read_input_tokens == expected
    assert usage.cache_read_input_tokens > usage.input_tokens


def test_a_last_message_of_the_assistant_is_continued(claude, script):
    script.say_on_cues({"Once<|im_end|>": "A new turn.", "Once": " upon a time"})
    assert (
        both_ways(claude, messages=[*HELLO, {"role": "assistant", "content": "Once"}]).content[0].text == " upon a time"
    )


def test_a_format(claude, script):
    script.say('{"town": "Oslo"}')  # left to itself, the random model may begin to think, and never stop
    message = claude.messages.create(
        model="tiny", messages=HELLO, max_tokens=4000, output_config={"format": {"type": "json_schema", "schema": CITY}}
    )
    assert json.loads(message.content[-1].text).keys() == {"city"}


def test_an_answer_may_ask_for_more_than_the_context_holds(server, script):
    script.say("word " * 200)
    messages = [{"role": "user", "content": "a " * 4050}]
    message = server.post("/v1/messages", messages=messages, max_tokens=64000).json()
    assert message["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": "other"}, anthropic.NotFoundError, "model.aliases"),
        ({"messages": [{"role": "user", "content": "a " * 5000}]}, anthropic.BadRequestError, "prompt is too long: 50"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, anthropic.BadRequestError, "web_search_2"),
        ({"extra_body": {"thread": {"type": "continue"}}}, anthropic.BadRequestError, "thread: is not supported"),
        ({"stop_sequences": ["a"] * 33}, anthropic.BadRequestError, "stop_sequences: should have at most 32"),
        ({"extra_body": {"max_tokens": None}}, anthropic.BadRequestError, "max_tokens: is required"),
    ],
)
def test_errors_have_anthropics_form(claude, change, error, message):
    with pytest.raises(error) as caught:
        claude.messages.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 5, **change})
    assert caught.value.body["type"] == "error"
    assert message in caught.value.body["error"]["message"]


def test_the_key_and_images_on_both_new_routes(launch, seeing):
    server = launch(
        {"server.api_key": "secret", "model.served_name": "tiny"},
        model=seeing("smolvlm").folder,
        wait=False,
        forked=True,
    )
    server.wait_event("ready")
    server.http.headers["x-api-key"] = "secret"
    server.wait_healthy()
    file = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url = f"data:image/png;base64,{data}"
    text = {"type": "text", "text": "What?"}

    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, text]
    chat = server.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": parts}], max_tokens=4, temperature=0
    )
    expected = chat.json()["choices"][0]["message"]["content"]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    body = {"model": "tiny", "messages": [{"role": "user", "content": [image, text]}], "max_tokens": 4}
    claude = anthropic.Anthropic(base_url=server.url, api_key="secret")
    assert claude.messages.create(**body, extra_body={"temperature": 0}).content[0].text == expected
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude.with_options(api_key="wrong").messages.create(**body)
    assert caught.value.body["error"]["type"] == "authentication_error"

    items = [{"role": "user", "content": [{"type": "input_image", "image_url": url}, text]}]
    response = server.post("/v1/responses", input=items, max_output_tokens=4, temperature=0).json()
    assert response["output"][0]["content"][0]["text"] == expected

    def tokens_with_result(content):
        calling = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]}
        return claude.messages.count_tokens(model="tiny", messages=[*HELLO, calling, result]).input_tokens

    assert tokens_with_result([text, image]) > tokens_with_result([text]) + 4


def test_only_the_billing_line_is_taken_from_a_system_prompt(claude):
    plain, billed = (
        claude.messages.count_tokens(model="tiny", messages=HELLO, system=system).input_tokens
        for system in ("Be brief.", "x-anthropic-billing-header: cc=1;\nBe brief.")
    )
    assert billed == plain
