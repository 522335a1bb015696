"""The Responses API, through OpenAI's client."""

import openai
import pytest

from tests.support.agents.tool_loops import CITY, FUNCTIONS

TOOLS = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]


def comparable(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


def test_the_events_come_in_order_and_add_up_to_the_whole_response(client, script):
    script.say(script.message("So.", [("get_weather", {"city": "Oslo"}), ("get_time", {"city": "Rome"})], "Hm."))
    body = {"model": "tiny", "input": "hello", "tools": TOOLS, "instructions": "Be brief.", "metadata": {"a": "b"}}
    whole = client.responses.create(**body)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (whole.status, whole.instructions, whole.metadata, whole.output_text) == (
        "completed",
        "Be brief.",
        {"a": "b"},
        "So.",
    )
    assert whole.usage.output_tokens > whole.usage.output_tokens_details.reasoning_tokens > 0

    events = list(client.responses.create(stream=True, **body))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert comparable(events[-1].response) == comparable(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    names = [event.type.removeprefix("response.") for event in events if not event.type.endswith(".delta")]
    in_an_item = [
        ["content_part.added", "reasoning_text.done", "content_part.done"],
        ["content_part.added", "output_text.done", "content_part.done"],
        *[["function_call_arguments.done"]] * 2,
    ]
    items = [name for inside in in_an_item for name in ("output_item.added", *inside, "output_item.done")]
    assert names == ["created", "in_progress", *items, "completed"]
    deltas = [event for event in events if event.type.endswith(".delta")]
    joined = ["".join(event.delta for event in deltas if event.output_index == index) for index in range(4)]
    assert joined == ["Hm.", "So.", '{"city": "Oslo"}', '{"city": "Rome"}']


def test_items_give_the_prompt_that_chat_messages_give(client, server):
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": []}]},
        {"type": "function_call", "call_id": "c", "name": "get_time", "arguments": '{"city": "Rome"}'},
        {"type": "function_call_output", "call_id": "c", "output": "noon"},
    ]
    call = {"id": "c", "function": {"name": "get_time", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "hello"},
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "noon"},
    ]
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    expected = server.post("/tokenize", messages=messages, tools=tools).json()["count"]
    body = {"model": "tiny", "input": items, "instructions": "Be brief.", "tools": TOOLS}
    assert client.responses.input_tokens.count(**body).input_tokens == expected
    assert client.responses.create(**body).usage.input_tokens == expected


def test_custom_tools_and_namespaces(client, script):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    tools = [patch, {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS}]
    script.say(script.message(calls=[("patch", {"input": '+ "a"\n'}), ("sky.get_time", {"city": "Rome"})]))
    *_, last = client.responses.create(model="tiny", input="hello", tools=tools, stream=True)
    custom, function = last.response.output
    assert (custom.type, custom.input) == ("custom_tool_call", '+ "a"\n')
    assert (function.namespace, function.name) == ("sky", "get_time")

    script.say_on_cues({script.message(calls=[("patch", {"input": '+ "a"\n'})]): "Seen."})
    items = [custom, {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "ok"}]
    assert client.responses.create(model="tiny", input=items, tools=tools).output_text == "Seen."


def test_a_format_a_limit_and_logprobs(client, script):
    script.say('{"town": "Oslo"}')  # left to itself, the random model may begin to think, and never stop
    answer_format = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    assert client.responses.create(
        model="tiny", input="hi", text=answer_format, max_output_tokens=10**6
    ).output_text.startswith('{"city": ')

    script.say("It is a long answer.")
    cut = client.responses.create(model="tiny", input="hi", max_output_tokens=3, top_logprobs=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )
    logprobs = cut.output[0].content[0].logprobs
    assert "".join(each.token for each in logprobs) == cut.output_text
    assert {len(each.top_logprobs) for each in logprobs} == {2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"previous_response_id": "resp_1"},
            "previous_response_id: is not supported, since this server stores nothing",
        ),
        ({"background": True}, "background: is not supported"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: 'web_search' is not supported"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input.0.type: 'item_reference' is not supported"),
        ({"input": []}, "input: is empty"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice: should be"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, change, message):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**{"model": "tiny", "input": "hello", **change})
    assert message in caught.value.body["message"]


def test_no_response_is_stored(client):
    response = client.responses.create(model="tiny", input="hello", store=True)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        client.responses.retrieve(response.id)


def test_a_hosted_tool_beside_the_clients_own_is_left_out(client, script):
    body = {"model": "tiny", "input": "hello", "tools": [*TOOLS, {"type": "web_search", "external_web_access": False}]}
    without = client.responses.create(**{**body, "tools": TOOLS})
    assert client.responses.create(**body).usage.input_tokens == without.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        client.responses.create(**body, tool_choice={"type": "web_search"})


def test_a_call_that_is_cut_short_is_incomplete_and_keeps_its_text(client, script):
    text = "one two three four five six seven eight"
    tokens = script.say(script.message(calls=[("patch", {"input": text})]))
    tools = [{"type": "custom", "name": "patch"}]
    (call,) = client.responses.create(model="tiny", input="hi", tools=tools, max_output_tokens=len(tokens) - 8).output
    assert call.status == "incomplete"
    assert call.input.startswith("one two")
    assert text.startswith(call.input)
