"""Reasoning, on the routes that had none at first."""

import json
import os
import pty

import pytest

from launcher import ClientError
from tests.support import checkpoints
from tests.support.agents import scripted
from tests.support.agents.dialects import FAMILIES
from tests.support.agents.tool_loops import CITY, FUNCTIONS
from tests.support.server import command

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
THINKING = "<think>\nHm, so.\n</think>\n\n"
SWITCHED = (
    "{{ reasoning_effort }} {{ style }} {{ messages[0].content }}{{ '<think>' if enable_thinking else '</think>' }}"
)


def test_it_comes_under_both_names_and_is_counted(client, script):
    script.say(f"{THINKING}Yes.")
    whole = client.chat.completions.create(model="tiny", messages=HELLO)
    message = whole.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm, so.", "Hm, so.", "Yes.")
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(script.speaker.tokens(THINKING.rstrip()))

    chunks = client.chat.completions.create(model="tiny", messages=HELLO, stream=True)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    for key in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == getattr(message, key)

    hidden = client.chat.completions.create(model="tiny", messages=HELLO, extra_body={"include_reasoning": False})
    assert hidden.choices[0].message.model_dump(exclude_none=True) == {"role": "assistant", "content": "Yes."}


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_is_read_back(server, key):
    messages = [*HELLO, {"role": "assistant", "content": "Yes.", key: "Hm, so."}, *HELLO]
    assert f"{THINKING}Yes." in server.post("/chat_tokenize", messages=messages).json()["templated_text"]


def test_a_schema_or_a_forced_call_constrains_only_what_follows_it(client, script):
    script.say(THINKING + '{"city": "Oslo"}')
    answer_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (choice,) = client.chat.completions.create(model="tiny", messages=HELLO, response_format=answer_format).choices
    assert (choice.message.reasoning, choice.message.content) == ("Hm, so.", '{"city": "Oslo"}')

    script.say(f"{THINKING}No call is needed.")
    named = {"type": "function", "function": {"name": "get_time"}}
    (choice,) = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, tool_choice=named).choices
    assert (choice.message.reasoning, choice.message.content) == ("Hm, so.", None)
    assert [call.function.name for call in choice.message.tool_calls] == ["get_time"]


def test_by_default_it_stays_inline_on_the_released_routes_alone(launch, hermes_model):
    server = launch(model=hermes_model, fault=scripted.FAULT, forked=True)
    script = scripted.Script(server, "hermes")
    script.say(f"{THINKING}Yes.")
    chat = server.post("/v1/chat/completions", messages=HELLO).json()
    assert chat["choices"][0]["message"] == {"role": "assistant", "content": f"{THINKING}Yes.", "refusal": None}
    assert chat["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert server.client.generate(HELLO).text == f"{THINKING}Yes."
    assert command("chat", "--url", server.url, input="hello\n").stderr.strip() == "Hm, so."
    assert server.post("/v1/messages", messages=HELLO, max_tokens=50).json()["content"][0]["thinking"] == "Hm, so."
    assert server.post("/v1/responses", input="hello").json()["output"][0]["type"] == "reasoning"

    formatted = server.post("/v1/chat/completions", messages=HELLO, guided_json=CITY).json()
    assert json.loads(formatted["choices"][0]["message"]["content"]).keys() == {"city"}

    quoted = script.message(calls=[("get_time", {"city": 1})])
    script.say(script.message(calls=[("get_weather", {"city": "Oslo"})], reasoning=f"Not {quoted}"))
    message = server.post("/v1/chat/completions", messages=HELLO, tools=TOOLS).json()["choices"][0]["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["get_weather"]
    assert message["content"] == f"<think>\nNot {quoted}\n</think>\n\n"


def test_the_effort_and_the_kwargs_reach_the_template(launch, hermes_model, tmp_path):
    (tmp_path / "switched.jinja").write_text(SWITCHED)
    settings = {
        **scripted.SETTINGS,
        "model.chat_template": tmp_path / "switched.jinja",
        "model.template_kwargs": '{ enable_thinking = true, style = "terse" }',
    }
    server = launch(settings, model=hermes_model, fault=scripted.FAULT, forked=True)

    def prompt(**fields):
        return server.post("/chat_tokenize", messages=HELLO, **fields).json()["templated_text"]

    assert prompt() == " terse hello<think>"
    assert prompt(reasoning_effort="none") == "none terse hello</think>"
    assert prompt(reasoning_effort="low", chat_template_kwargs={"style": 2}) == "low 2 hello<think>"
    assert prompt(chat_template_kwargs={"enable_thinking": False, "messages": []}) == " terse hello</think>"

    script = scripted.Script(server, "hermes")
    script.say_on_cues({"<think>": "Hm.</think>Yes.", "": "No."})
    opened = server.client.generate(HELLO)
    assert (opened.reasoning, opened.text) == ("Hm.", "Yes.")
    for switch in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        closed = server.client.generate(HELLO, **switch)
        assert (closed.reasoning, closed.text) == ("", "No.")
    off = server.post("/v1/messages", messages=HELLO, max_tokens=9, thinking={"type": "disabled"}).json()
    assert off["content"] == [{"type": "text", "text": "No."}]
    assert (
        server.post("/v1/responses", input="hi", reasoning={"effort": "none"}).json()["output"][0]["type"] == "message"
    )


def test_a_chat_with_tools_gets_the_template_that_is_named_for_that(launch, hermes_model, tmp_path):
    named = [
        {"name": "default", "template": checkpoints.TEMPLATE},
        {"name": "tool_use", "template": FAMILIES["glm"].template},
    ]
    checkpoints.edit_json(checkpoints.copy(hermes_model, tmp_path) / "tokenizer_config.json", chat_template=named)
    server = launch(model=tmp_path, fault=scripted.FAULT, forked=True)
    assert server.post("/chat_tokenize", messages=HELLO).json()["templated_text"].startswith("<|im_start|>user\n")
    assert (
        server.post("/chat_tokenize", messages=HELLO, tools=TOOLS)
        .json()["templated_text"]
        .startswith("<|im_start|>tools")
    )
    scripted.Script(server, "hermes").say(
        "<tool_call>get_time<arg_key>city</arg_key><arg_value>7</arg_value></tool_call>"
    )
    (call,) = server.client.generate(HELLO, tools=FUNCTIONS).tool_calls
    assert (call["name"], call["arguments"]) == ("get_time", '{"city": "7"}')


def test_grpc_has_tools_and_reasoning_and_resumes_in_the_middle_of_a_call(server, script):
    calls = [("get_weather", {"city": "Oslo"}), ("get_time", {"city": "Rome"})]
    tokens = script.say(script.message("So.", calls, "Hm."))
    whole = server.client.generate(HELLO, tools=FUNCTIONS)
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("Hm.", "So.", "tool_calls")
    assert [(call["name"], json.loads(call["arguments"])) for call in whole.tool_calls] == calls

    cut = len(script.speaker.tokens(script.message("So.", calls, "Hm.").partition("Rome")[0]))
    rest = list(server.client.stream(HELLO, tools=FUNCTIONS, resume_token_ids=tokens[:cut]))
    assert "".join(call["arguments"] for piece in rest for call in piece.tool_calls) == 'Rome"}'
    assert {call["index"] for piece in rest for call in piece.tool_calls} == {1}

    calling = {"role": "assistant", "content": whole.text, "reasoning": whole.reasoning, "tool_calls": whole.tool_calls}
    history = [*HELLO, calling, {"role": "tool", "tool_call_id": whole.tool_calls[0]["id"], "content": "rain"}]
    assert script.message("So.", calls, "Hm.") in script.speaker.codec.decode(server.client.tokenize(history))
    with pytest.raises(ClientError, match="tools: needs messages"):
        server.client.generate("hello", tools=FUNCTIONS)


def test_the_chat_command_dims_it(server, script):
    script.say("<think>Hm</think>Yes.")
    piped = command("chat", "--url", server.url, input="hello\n")
    assert (piped.stdout.strip(), piped.stderr.strip()) == ("Yes.", "Hm")

    reader, terminal = pty.openpty()
    command("chat", "--address", server.grpc, input="hello\n", capture_output=False, stdout=terminal)
    shown = os.read(reader, 4096).decode()
    os.close(reader)
    os.close(terminal)
    assert shown.startswith("\x1b[2mH") and "\x1b[0m\r\n\r\nYes." in shown
