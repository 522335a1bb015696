"""OpenAI's options, through OpenAI's client."""

import functools
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support import oracle
from tests.support.checkpoints import EOS
from tests.support.streams import GATE, held_stream, release

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"ignore_eos": True}
PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 3},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]


def test_n_and_prompt_lists_give_what_single_requests_give(sdk):
    complete = functools.partial(sdk.completions.create, model="tiny", max_tokens=6, extra_body=ENDLESS)
    prompts = ["one", "two words"]
    singles = [complete(prompt=prompt, seed=seed) for prompt, seed in itertools.product(prompts, (5, 6))]
    texts = [single.choices[0].text for single in singles]
    assert len(set(texts)) == 4

    whole = complete(prompt=prompts, n=2, seed=5)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(texts))
    assert whole.usage.completion_tokens == 24
    assert whole.usage.prompt_tokens == singles[0].usage.prompt_tokens + singles[2].usage.prompt_tokens

    streamed_texts = [""] * 4
    for chunk in complete(prompt=prompts, n=2, seed=5, stream=True):
        (choice,) = chunk.choices
        streamed_texts[choice.index] += choice.text
    assert streamed_texts == texts


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(sdk, tiny, max_tokens):
    (prompt,) = oracle.random_prompts([300])  # more than a step scores
    expected = oracle.logits(tiny, tuple(prompt), 300).log_softmax(-1)[range(299), prompt[1:]]
    for _ in range(2):  # the second time, the prefix cache has it
        answer = sdk.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens, extra_body=ENDLESS
        )
        scores = answer.choices[0].logprobs
        assert len(scores.tokens) == 300 + max_tokens
        assert scores.token_logprobs[0] is None
        assert scores.token_logprobs[1:300] == pytest.approx(expected.tolist(), abs=oracle.LOGPROB_TOLERANCE)
        assert answer.usage.completion_tokens == max_tokens


def test_echo_repeats_the_text_as_given(sdk):
    prompt = "naïve 你好 "
    complete = functools.partial(sdk.completions.create, model="tiny", prompt=prompt, temperature=0)
    expected = prompt + complete(echo=False).choices[0].text
    assert complete(echo=True).choices[0].text == expected
    chunks = complete(echo=True, logprobs=1, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_the_sdk_parses_a_structured_answer(sdk):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        court: Literal["high", "low", "海"]

    answer = sdk.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, n=4, seed=1)
    assert [type(each.message.parsed) for each in answer.choices] == [Verdict] * 4


@pytest.mark.parametrize(
    "pattern", [r"\d{3}-[a-c]{2}", r"https?://[a-z]{3}/x\/y", "a\nb|你好", r"(?i)yes|no", r" \w{2}\\"]
)
def test_a_regex_is_obeyed(sdk, pattern):
    constraint = {"response_format": {"type": "regex", "regex": pattern}}
    answer = sdk.completions.create(model="tiny", prompt="a", n=4, seed=0, max_tokens=60, extra_body=constraint)
    for choice in answer.choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def calls_in(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def test_a_tool_call_is_the_same_whole_and_streamed(sdk):
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 2000}
    options["temperature"] = 100  # so that this model picks both tools
    schemas = {"weather": PLACE, "time": {"const": {}}}
    called = set()
    for seed in range(6):
        (whole,) = sdk.chat.completions.create(seed=seed, **options).choices
        with sdk.chat.completions.stream(seed=seed, **options) as stream:
            (streamed,) = stream.get_final_completion().choices
        assert whole.finish_reason == streamed.finish_reason == "tool_calls"
        assert whole.message.content is None
        assert calls_in(whole) == calls_in(streamed)
        for name, arguments in calls_in(whole):
            jsonschema.validate(json.loads(arguments), schemas[name])
            called.add(name)
    assert called == {"weather", "time"}


def test_a_named_tool_is_called_once_and_its_result_goes_back(sdk):
    named = {"type": "function", "function": {"name": "weather"}}
    first = sdk.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, tool_choice=named, seed=0)
    (call,) = first.choices[0].message.tool_calls
    history = [*HELLO, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    second = sdk.chat.completions.create(model="tiny", messages=history, tools=TOOLS, max_tokens=5, seed=0)
    assert call.function.name == "weather"
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens > first.usage.prompt_tokens + len("rain")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_format": {"type": "regex", "regex": "("}}, "response_format: cannot be enforced"),
        ({"response_format": {"type": "json_schema"}}, "response_format: of type json_schema"),
        ({"response_format": {"type": "json", "value": {"$ref": "#/nowhere"}}}, "cannot be enforced"),
        ({"response_format": {"type": "json", "value": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"response_format": {"type": "json", "value": {"const": "x" * 200_000}}}, "the limit is 100000"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "cannot be combined"),
        ({"tools": TOOLS * 2}, "tools: two of them have the same name"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice: should be"),
        ({"tool_choice": "required"}, "tool_choice: should be"),
        ({"n": 129}, "n: should be less than or equal to 128"),
        ({"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ({"audio": {"voice": "x"}}, "audio: is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused(sdk, change, message):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.chat.completions.create(model="tiny", messages=HELLO, extra_body=change)
    assert message in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "link", ['{"$ref": "#/$defs/%d"}', '{"items": {"$ref": "#/$defs/%d"}}', '{"allOf": [{"$ref": "#/$defs/%d"}]}']
)
def test_the_longest_chain_of_references_crashes_nothing(plain, link):
    count = 95_000 // (len(link) + 12)  # just under the limit on a grammar's characters
    definitions = {str(index): json.loads(link % (index + 1)) for index in range(count)}
    definitions[str(count)] = {"type": "null"}
    schema = {"$defs": definitions, "$ref": "#/$defs/0"}
    response = plain.post("/v1/completions", prompt="a", response_format={"type": "json", "value": schema})
    assert response.status_code in (200, 400)
    if response.status_code == 400:
        assert "characters" not in response.json()["error"]["message"], "it should have reached the compiler"


def test_a_long_compilation_holds_up_nobody(launch):
    server = launch(
        fault="""
        def slowly(compile, *arguments):
            (folder / f"{role} compiles").touch()
            while not (folder / role).exists():
                time.sleep(0.01)
            return compile(*arguments)

        around("launcher.text.grammar:check")(slowly)
        around("shard.engine.grammar:Constraint.compute_mask")(slowly)
        """,
        forked=True,
    )
    with ThreadPoolExecutor() as pool:
        constrained = pool.submit(server.client.generate, "a", regex="yes")
        for role in ("helper", "shard"):
            server.wait((server.folder / f"{role} compiles").exists)
            assert server.get("/health").status_code == 200
            assert server.client.generate("a", max_tokens=3, ignore_eos=True).completion_tokens == 3
            server.trigger(role)
        assert constrained.result().text == "yes"


def test_constrained_output_survives_a_crash(launch):
    server = launch(fault=GATE, forked=True)
    asked = {"json_schema": PLACE, "ignore_eos": False, "temperature": 1, "seed": 3, "max_tokens": 200}
    expected = server.client.generate("a", **asked)
    stream = held_stream(server, "a", **asked).wait_tokens(5)
    server.kill_shard()
    server.wait_restarts(1)
    release(server)
    assert stream.result().tokens == expected.token_ids
    assert expected.token_ids[-1] == EOS
    jsonschema.validate(json.loads(stream.answer.text), PLACE)
