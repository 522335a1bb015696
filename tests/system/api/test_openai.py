"""OpenAI's options, through OpenAI's client."""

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
    asked = {"model": "tiny", "max_tokens": 6, "extra_body": ENDLESS}
    whole = sdk.completions.create(prompt=["one", "two words"], n=2, seed=5, **asked)
    singles = [
        sdk.completions.create(prompt=text, seed=seed, **asked) for text in ("one", "two words") for seed in (5, 6)
    ]
    assert [(each.index, each.text) for each in whole.choices] == [
        (i, each.choices[0].text) for i, each in enumerate(singles)
    ]
    assert len({each.text for each in whole.choices}) == 4
    assert whole.usage.completion_tokens == 24
    assert whole.usage.prompt_tokens == singles[0].usage.prompt_tokens + singles[2].usage.prompt_tokens

    texts = [""] * 4
    for chunk in sdk.completions.create(prompt=["one", "two words"], n=2, seed=5, stream=True, **asked):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [each.text for each in whole.choices]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(sdk, tiny, max_tokens):
    (prompt,) = oracle.random_prompts([300])  # more than a step scores
    expected = oracle.logits(tiny, tuple(prompt), 300).log_softmax(-1)[range(299), prompt[1:]]
    for _ in range(2):  # the second time, the prefix cache has it
        answer = sdk.completions.create(
            model="tiny", prompt=prompt, echo=True, logprobs=2, max_tokens=max_tokens, extra_body=ENDLESS
        )
        scores = answer.choices[0].logprobs
        assert (len(scores.tokens), scores.token_logprobs[0]) == (300 + max_tokens, None)
        assert scores.token_logprobs[1:300] == pytest.approx(expected.tolist(), abs=oracle.LOGPROB_TOLERANCE)
        assert answer.usage.completion_tokens == max_tokens


def test_echo_repeats_the_text_as_given(sdk):
    asked = {"model": "tiny", "prompt": "naïve 你好 ", "temperature": 0}
    bare, echoed = (sdk.completions.create(echo=echo, **asked).choices[0].text for echo in (False, True))
    assert echoed == "naïve 你好 " + bare
    assert (
        "".join(each.choices[0].text for each in sdk.completions.create(echo=True, logprobs=1, stream=True, **asked))
        == echoed
    )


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
    wanted = {"response_format": {"type": "regex", "regex": pattern}}
    for choice in sdk.completions.create(
        model="tiny", prompt="a", n=4, seed=0, max_tokens=60, extra_body=wanted
    ).choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_a_tool_call_is_the_same_whole_and_streamed(sdk):
    asked = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 2000}
    asked["temperature"] = 100  # so that this model picks both tools
    schemas, names = {"weather": PLACE, "time": {"const": {}}}, set()
    for seed in range(6):
        (whole,) = sdk.chat.completions.create(seed=seed, **asked).choices
        with sdk.chat.completions.stream(seed=seed, **asked) as stream:
            (streamed,) = stream.get_final_completion().choices
        assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == (
            "tool_calls",
            "tool_calls",
            None,
        )
        calls = [
            [(c.function.name, c.function.arguments) for c in each.message.tool_calls] for each in (whole, streamed)
        ]
        assert calls[0] == calls[1]
        for name, arguments in calls[0]:
            jsonschema.validate(json.loads(arguments), schemas[name])
            names.add(name)
    assert names == {"weather", "time"}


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
    count = 95_000 // (len(link) + 12)
    definitions = {str(index): json.loads(link % (index + 1)) for index in range(count)} | {
        str(count): {"type": "null"}
    }
    wanted = {"type": "json", "value": {"$defs": definitions, "$ref": "#/$defs/0"}}
    response = plain.post("/v1/completions", prompt="a", response_format=wanted)
    assert response.status_code == 200 or "characters" not in response.json()["error"]["message"]
    assert response.status_code in (200, 400)


def test_a_long_compilation_holds_up_nobody(launch):
    server = launch(
        fault="""
        def slowly(compile, *arguments):
            (folder / f"{role} compiles").touch()
            while not (folder / role).exists():
                time.sleep(0.01)
            return compile(*arguments)

        around("launcher.text.grammar:check")(slowly)
        around("shard.engine.grammar:Compiler._compile")(slowly)
        """
    )
    with ThreadPoolExecutor() as pool:
        constrained = pool.submit(server.client.generate, "a", regex="yes")
        for role in ("router", "shard"):
            server.wait((server.folder / f"{role} compiles").exists)
            assert server.get("/health").status_code == 200
            assert server.client.generate("a", max_tokens=3, ignore_eos=True).completion_tokens == 3
            server.trigger(role)
        assert constrained.result().text == "yes"


def test_constrained_output_survives_a_crash(launch):
    server = launch(fault=GATE)
    asked = {"json_schema": PLACE, "ignore_eos": False, "temperature": 1, "seed": 3, "max_tokens": 200}
    expected = server.client.generate("a", **asked)
    stream = held_stream(server, "a", **asked).wait_tokens(5)
    server.kill_shard()
    server.wait_restarts(1)
    release(server)
    assert stream.result().tokens == expected.token_ids
    assert expected.token_ids[-1] == EOS
    jsonschema.validate(json.loads(stream.answer.text), PLACE)
