"""The fields that clients of OpenAI, vLLM and TGI send, and those that they read."""

import json
import pathlib
import re

import jsonschema
import openai
import pydantic
import pytest

from tests.support.agents.tool_loops import CITY, FUNCTIONS
from tests.support.checkpoints import EOS

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


@pytest.fixture
def chat(server, script):
    def post(status=200, **fields):
        response = server.post("/v1/chat/completions", **{"messages": HELLO, "max_tokens": 300, **fields})
        assert response.status_code == status, response.text
        return response.json()

    return post


def content(answer):
    return answer["choices"][0]["message"]["content"]


def logged(server, event, field):
    return [each for each in server.events(event) if each["field"] == field]


class Awkward(pydantic.BaseModel):
    path: pathlib.Path
    tags: set[str]
    blob: bytes
    word: str = pydantic.Field(json_schema_extra={"pattern": "^(?!x)"})
    large: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    small: int = pydantic.Field(ge=1, le=3)
    table: dict[str, int] = pydantic.Field(json_schema_extra={"propertyNames": {"minLength": 1}})


def test_a_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(chat, script, server):
    function = {"name": "save", "parameters": Awkward.model_json_schema()}
    arguments = {"path": "/a", "tags": ["b"], "blob": "c", "word": "d", "large": 2**62, "small": 2, "table": {"e": 1}}

    def called(arguments):
        script.say(script.message(calls=[("save", arguments)]))
        answer = chat(tools=[*TOOLS, {"type": "function", "function": function}], parallel_tool_calls=False)
        return answer["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]

    assert json.loads(called(arguments)) == arguments
    assert re.search(r'"small": [123],', called({**arguments, "small": 9}))
    server.wait(lambda: logged(server, "a part of a request is ignored", "uniqueItems of the tool save"))
    refusal = chat(400, tools=[*TOOLS, {"type": "function", "function": {**function, "strict": True}}])
    assert refusal["error"]["message"].startswith("tools: save is strict, but its schema cannot be enforced")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "high", "verbosity": "low", "modalities": ["text"], "priority": 0},
        {
            "prediction": {"type": "content", "content": "Yes"},
            "skip_special_tokens": True,
            "add_generation_prompt": True,
        },
        {"best_of": 1, "use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "echo": False},
        {"messages": [*HELLO, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *HELLO]},
        {"messages": [*HELLO, {"role": "assistant", "content": None, "refusal": "No.", "annotations": []}, *HELLO]},
        {"tools": [{**TOOLS[0], "cache_control": {"type": "ephemeral"}}], "stream_options": {"novelty": 1}},
    ],
)
def test_harmless_fields_are_accepted(chat, fields):
    assert content(chat(**fields)) == "Yes."


def test_an_unknown_field_is_logged_once_and_ignored(chat, server):
    for name in ("litellm_trace", "litellm_trace", "a_later_one"):
        assert content(chat(**{name: 1})) == "Yes."
    server.wait(lambda: logged(server, "a part of a request is ignored", "a_later_one"))
    assert len(logged(server, "a part of a request is ignored", "litellm_trace")) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 0}, "temprature: is not supported; did you mean temperature?"),
        ({"maxTokens": 5}, "maxTokens: is not supported; did you mean max_tokens?"),
        ({"stream_options": {"include_usge": True}}, "stream_options.include_usge: is not supported; did you mean"),
        ({"typical_p": 0.5}, "typical_p: is not supported"),
        ({"max_new_tokens": 5}, "max_new_tokens: is not supported"),
        ({"use_beam_search": True}, "use_beam_search: is not supported"),
        ({"modalities": ["text", "audio"]}, "modalities.1: should be 'text'"),
        ({"priority": "high"}, "priority: should be a valid integer"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_regex: cannot be combined with guided_choice"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar: cannot be enforced"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids: token ids should be from 0"),
    ],
)
def test_a_field_that_would_change_the_result_is_refused_by_name(chat, fields, message):
    assert chat(400, **fields)["error"]["message"].startswith(message)


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", CITY, r'\{"city": ".*"\}'),
        ("json", json.dumps(CITY), r'\{"city": ".*"\}'),
        ("regex", "[0-9]{3}", "[0-9]{3}"),
        ("choice", ["a.b", "c|d"], r"a\.b|c\|d"),
        ("grammar", 'root ::= "x" digit digit\ndigit ::= [0-9]', "x[0-9]{2}"),
        ("grammar", 'start: "x" DIGIT DIGIT\nDIGIT: /[0-9]/', "x[0-9]{2}"),
    ],
)
def test_vllms_ways_to_ask_for_a_format(chat, script, kind, value, pattern):
    script.say("<think>Hm.</think>No.")
    for fields in ({f"guided_{kind}": value}, {"structured_outputs": {kind: value}}):
        assert re.fullmatch(pattern, content(chat(seed=1, **fields)), re.DOTALL)


def test_tgis_named_schema_is_enforced(chat, script):
    script.say('{"town": 1}')
    answer = chat(response_format={"type": "json_schema", "value": {"name": "city", "schema": CITY}}, seed=1)
    jsonschema.validate(json.loads(content(answer)), CITY)


def test_stops_see_special_tokens(chat, script):
    script.say("One<|im_start|>user two")
    assert content(chat()) == "Oneuser two"
    assert content(chat(skip_special_tokens=False)) == "One<|im_start|>user two"
    for stop in ("<|im_start|>", "<|im_start|>user", "im_st"):
        (choice,) = chat(stop=[stop])["choices"]
        assert (choice["message"]["content"], choice["finish_reason"], choice["stop_reason"]) == ("One", "stop", stop)


def test_what_ends_an_answer_can_be_kept(chat, script):
    tokens = script.say("in the class")
    assert content(chat(stop="th", include_stop_str_in_output=True)) == "in th"
    (choice,) = chat(stop_token_ids=[tokens[1]])["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("in", tokens[1])
    assert content(chat(stop_token_ids=[tokens[1]], include_stop_str_in_output=True)) == "in the"


def test_the_prompt_can_be_continued_and_truncated(chat, script):
    def prompt(**fields):
        return script.speaker.codec.decode(chat(return_token_ids=True, **fields)["prompt_token_ids"], with_special=True)

    begun = [*HELLO, {"role": "assistant", "content": "Once "}]
    assert prompt(messages=begun).endswith("Once <|im_end|><|im_start|>assistant:")
    assert prompt(messages=begun, continue_final_message=True, add_generation_prompt=False).endswith("assistant:Once ")
    assert prompt(messages=begun, model="tgi").endswith("assistant:Once ")
    assert prompt(add_generation_prompt=False).endswith("hello<|im_end|>")
    assert prompt(truncate_prompt_tokens=1) == ":"
    assert prompt(truncate_prompt_tokens=1, truncation_side="right") == "<|im_start|>"
    assert (
        chat(messages=[{"role": "user", "content": "a " * 5000}], truncate_prompt_tokens=-1)["usage"]["prompt_tokens"]
        == 4096 - 300
    )
    assert "hello\n---\nPick one.<|im_end|>" in prompt(tools=TOOLS, tool_prompt="Pick one.")


def test_prompt_logprobs_are_those_that_echo_gives(chat, server):
    answer = chat(prompt_logprobs=1, return_token_ids=True)
    prompt = answer["prompt_token_ids"]
    assert answer["choices"][0]["logprobs"] is None
    (echoed,) = server.post(
        "/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=0, prompt_logprobs=1
    ).json()["choices"]
    assert answer["prompt_logprobs"] == echoed["prompt_logprobs"]
    first, *rest = answer["prompt_logprobs"]
    assert first is None
    assert [entry[str(token)]["logprob"] for entry, token in zip(rest, prompt[1:], strict=True)] == echoed["logprobs"][
        "token_logprobs"
    ][1:]
    assert all(1 in [each["rank"] for each in entry.values()] for entry in rest)


def test_the_older_functions_and_the_allowed_tools(client, script):
    script.say(script.message(calls=[("get_time", {"city": "Rome"})]))
    (choice,) = client.chat.completions.create(model="tiny", messages=HELLO, functions=FUNCTIONS).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"city": "Rome"}')
    history = [*HELLO, choice.message, {"role": "function", "name": "get_time", "content": "noon"}]
    script.say_on_cues({script.message(calls=[("get_time", {"city": "Rome"})]): "Noon."})
    assert (
        client.chat.completions.create(model="tiny", messages=history, functions=FUNCTIONS).choices[0].message.content
        == "Noon."
    )

    script.say(script.message(calls=[("get_time", {"city": "Rome"})]))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}
    answer = client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, tool_choice=allowed, seed=1)
    assert {call.function.name for call in answer.choices[0].message.tool_calls} == {"get_weather"}


def test_logprobs_of_a_character_that_takes_several_tokens(client, script):
    script.say("a🦒b")
    (choice,) = client.chat.completions.create(model="tiny", messages=HELLO, logprobs=True).choices
    assert b"".join(bytes(each.bytes) for each in choice.logprobs.content[:-1]) == "a🦒b".encode()
    assert choice.logprobs.content[-3].token == "\\x92"

    logprobs = client.completions.create(model="tiny", prompt="x", logprobs=0).choices[0].logprobs
    assert logprobs.tokens[-3] == "bytes:\\x92"
    assert logprobs.text_offset == [0, *[1] * (len(logprobs.tokens) - 3), 2, 3]
    assert logprobs.top_logprobs == [
        {token: logprob} for token, logprob in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]
    named = client.completions.create(
        model="tiny", prompt="x", logprobs=0, extra_body={"return_tokens_as_token_ids": True}
    )
    assert named.choices[0].logprobs.tokens[-1] == f"token_id:{EOS}"


@pytest.mark.parametrize("fields", [{"messages": [{"role": "user", "content": "a " * 5000}]}, {"max_tokens": 4096}])
def test_a_prompt_that_is_too_long_has_the_code_that_clients_know(client, fields):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096 tokens") as caught:
        client.chat.completions.create(**{"model": "tiny", "messages": HELLO, **fields})
    assert caught.value.code == "context_length_exceeded"
    assert "context_length_exceeded" in str(caught.value), "that is where LangChain looks"


def test_usage_is_null_until_the_end_and_counts_cached_tokens(server, script):
    def cached(**fields):
        messages = [{"role": "user", "content": "a cached prompt " * 20}]
        response = server.post(
            "/v1/chat/completions", messages=messages, stream=True, stream_options={"include_usage": True}, **fields
        )
        *chunks, last = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
        return last["usage"]["prompt_tokens_details"]["cached_tokens"] / last["usage"]["prompt_tokens"]

    assert cached() == 0
    assert 0.5 < cached() < 1
    assert cached(cache_salt="team") == 0
    assert cached(cache_salt="team") > 0.5
