"""Whatever a client sends, on any protocol, it gets an answer or a refusal, and the server has no incident."""

import json

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceStub

TEXT = st.text(st.characters(), max_size=12) | st.sampled_from(
    ["<|im_end|>", "\x00", "\x1b[2J", "{{ x }}", "(a|b)*", "."]
)
NUMBERS = (
    st.integers(-2, 25) | st.floats(0, 2) | st.sampled_from([1030, 1031, 2**31, 2**64, 1e-300, 1e-45]) | st.floats()
)
KEYS = (
    st.sampled_from(["type", "text", "value", "name", "function", "schema", "$ref", "enum", "properties", "5"]) | TEXT
)
ANY = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def mostly(likely):
    return st.integers(0, 11).flatmap(lambda draw: ANY if draw == 11 else likely)


def record(required, **optional):
    """With few of the optional fields at a time, so that many bodies get past validation."""
    few = st.lists(st.sampled_from(list(optional)), max_size=4) if optional else st.just([])
    return few.flatmap(
        lambda names: st.fixed_dictionaries(
            {name: mostly(each) for name, each in (required | {name: optional[name] for name in names}).items()}
        )
    )


def one_of(*values):
    return st.sampled_from(values)


FLAG, SMALL, WORDS = st.booleans(), st.integers(0, 4), st.lists(TEXT, max_size=2)
SCHEMA = st.recursive(
    record({}, type=one_of("string", "integer", "null", "array", "object"), pattern=TEXT, minimum=NUMBERS, const=ANY),
    lambda inner: record(
        {}, items=inner, anyOf=st.lists(inner, max_size=2), properties=st.dictionaries(TEXT, inner, max_size=2)
    ),
    max_leaves=3,
)
GRAMMAR = record({"type": st.just("json"), "value": SCHEMA}) | record({"type": st.just("regex"), "value": TEXT})
SAMPLING = dict.fromkeys(["temperature", "top_p", "top_k", "seed", "repetition_penalty", "frequency_penalty"], NUMBERS)
COMMON = SAMPLING | {
    "stop": WORDS,
    "n": SMALL,
    "stream": FLAG,
    "min_p": NUMBERS,
    "min_tokens": SMALL,
    "ignore_eos": FLAG,
    "logit_bias": st.dictionaries(st.integers(-1, 1032).map(str), NUMBERS, max_size=2),
    "stream_options": record({}, include_usage=FLAG),
    "response_format": GRAMMAR,
}
FUNCTION = record({"name": one_of("f", "g")}, parameters=SCHEMA, arguments=TEXT)
CALLS = st.lists(record({"type": st.just("function"), "function": FUNCTION}), max_size=2)
CONTENT = TEXT | st.lists(
    record({"type": one_of("text", "image_url"), "text": TEXT}, image_url=record({"url": TEXT})), max_size=2
)
MESSAGE = record({"role": one_of("user", "assistant", "tool", "system"), "content": CONTENT}, tool_calls=CALLS)
PROMPT = TEXT | WORDS | st.lists(st.integers(-1, 1032), max_size=4)
TGI = record(
    {
        "inputs": TEXT,
        "parameters": record(
            {"max_new_tokens": st.integers(1, 4)},
            **SAMPLING,
            **dict.fromkeys(["details", "do_sample", "decoder_input_details", "return_full_text"], FLAG),
            stop=WORDS,
            truncate=SMALL,
            top_n_tokens=SMALL,
            grammar=GRAMMAR,
        ),
    },
    stream=FLAG,
)
BODIES = {
    "/v1/completions": record({"prompt": PROMPT, "max_tokens": SMALL}, **COMMON, echo=FLAG, logprobs=SMALL),
    "/v1/chat/completions": record(
        {"messages": st.lists(MESSAGE, min_size=1, max_size=2), "max_tokens": st.integers(1, 4)},
        **COMMON,
        logprobs=FLAG,
        top_logprobs=SMALL,
        tools=CALLS,
        tool_choice=one_of("auto", "none", "required", "f"),
    ),
    "/": TGI,
    "/tokenize": TGI,
}


@pytest.mark.parametrize("route", BODIES)
def test_over_http(plain, route):
    statuses = set()

    @settings(max_examples=300)
    @given(BODIES[route])
    def send(body):
        response = plain.http.post(plain.url + route, content=json.dumps(body))
        statuses.add(response.status_code)
        assert response.status_code in (200, 400, 422), response.text
        assert "server_error" not in response.text
        assert '"error_type":"generation"' not in response.text

    send()
    assert len(statuses) == 2


def test_over_grpc(plain):
    text, real = TEXT.filter(lambda each: each.encode(errors="replace").decode() == each), st.floats(0, 1) | st.floats()
    fields = dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"], real) | {
        "token_ids": st.lists(st.integers(0, 1032), max_size=2),
        "messages": st.lists(st.builds(dict, role=text, content=text), max_size=2),
        "stop": st.lists(text, max_size=2),
        "logit_bias": st.dictionaries(st.integers(0, 1032), real, max_size=2),
        **dict.fromkeys(["top_k", "logprobs", "min_tokens"], SMALL | st.integers(0, 2**31 - 1)),
        **dict.fromkeys(["regex", "json_schema", "model"], text),
    }
    few = st.lists(st.sampled_from(list(fields)), max_size=3).flatmap(
        lambda names: st.fixed_dictionaries({name: fields[name] for name in names})
    )
    codes = set()

    @settings(max_examples=300)
    @given(text, SMALL, few)
    def send(prompt, max_tokens, more):
        try:
            stub.Generate(api.GenerateRequest(prompt=prompt, max_tokens=max_tokens, **more), timeout=60)
            codes.add("OK")
        except grpc.RpcError as error:
            codes.add(error.code().name)
        assert codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}

    with grpc.insecure_channel(plain.grpc) as channel:
        stub = InferenceStub(channel)
        send()
    assert codes >= {"OK", "INVALID_ARGUMENT"}
