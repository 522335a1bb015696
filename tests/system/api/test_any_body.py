"""Whatever a client sends, on any protocol, it gets an answer or a refusal, and the server has no incident."""

import json

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shard_proto.v1 import inference_pb2 as api
from shard_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import VOCAB


def choice(*values):
    return st.sampled_from(values)


def alike(strategy, *names):
    return dict.fromkeys(names, strategy)


def containers_of(values):
    return st.lists(values, max_size=3) | st.dictionaries(KEY, values, max_size=3)


FLAG = st.booleans()
SMALL = st.integers(0, 4)
FEW_TOKENS = st.integers(1, 4)
TOKEN_ID = st.integers(-1, VOCAB + 1)
TEXT = st.text(st.characters(), max_size=12) | choice("<|im_end|>", "\x00", "\x1b[2J", "{{ x }}", "(a|b)*", ".")
TEXTS = st.lists(TEXT, max_size=2)
NUMBER = st.integers(-2, 25) | st.floats(0, 2) | choice(VOCAB - 1, VOCAB, 2**31, 2**64, 1e-300, 1e-45) | st.floats()
KEY = choice("type", "text", "value", "name", "function", "schema", "$ref", "enum", "properties", "5") | TEXT
ANY_JSON = st.recursive(st.none() | FLAG | NUMBER | TEXT, containers_of, max_leaves=6)
RARELY = st.integers(0, 11).map(lambda number: number == 11)


def few_names(fields, at_most):
    """Only a few optional fields are sent at a time, so that many bodies get past validation."""
    if not fields:
        return st.just([])
    return st.lists(choice(*fields), max_size=at_most)


def record(required, **optional):
    """A JSON object. Now and then a field has any JSON in place of its own kind of value."""
    fields = required | optional
    optional_names = few_names(optional, at_most=4)

    # Every strategy is built beforehand. Building them for each example takes longer than the server does to answer.
    @st.composite
    def records(draw):
        body = {}
        for name in [*required, *draw(optional_names)]:
            values = ANY_JSON if draw(RARELY) else fields[name]
            body[name] = draw(values)
        return body

    return records()


def schemas_around(inner):
    properties = st.dictionaries(TEXT, inner, max_size=2)
    return record({}, items=inner, anyOf=st.lists(inner, max_size=2), properties=properties)


SCHEMA_TYPE = choice("string", "integer", "null", "array", "object")
FLAT_SCHEMA = record({}, type=SCHEMA_TYPE, pattern=TEXT, minimum=NUMBER, const=ANY_JSON)
SCHEMA = st.recursive(FLAT_SCHEMA, schemas_around, max_leaves=3)
GRAMMAR = record({"type": st.just("json"), "value": SCHEMA}) | record({"type": st.just("regex"), "value": TEXT})
SAMPLING = alike(NUMBER, "temperature", "top_p", "top_k", "seed", "repetition_penalty", "frequency_penalty")

OPENAI_OPTIONS = {
    **SAMPLING,
    "stop": TEXTS,
    "n": SMALL,
    "stream": FLAG,
    "min_p": NUMBER,
    "min_tokens": SMALL,
    "ignore_eos": FLAG,
    "logit_bias": st.dictionaries(TOKEN_ID.map(str), NUMBER, max_size=2),
    "stream_options": record({}, include_usage=FLAG),
    "response_format": GRAMMAR,
}
PROMPT = TEXT | TEXTS | st.lists(TOKEN_ID, max_size=4)
COMPLETION_BODY = record({"prompt": PROMPT, "max_tokens": SMALL}, **OPENAI_OPTIONS, echo=FLAG, logprobs=SMALL)

FUNCTION = record({"name": choice("f", "g")}, parameters=SCHEMA, arguments=TEXT)
TOOLS_OR_CALLS = st.lists(record({"type": st.just("function"), "function": FUNCTION}), max_size=2)
PART = record({"type": choice("text", "image_url"), "text": TEXT}, image_url=record({"url": TEXT}))
CONTENT = TEXT | st.lists(PART, max_size=2)
ROLE = choice("user", "assistant", "tool", "system")
MESSAGE = record({"role": ROLE, "content": CONTENT}, tool_calls=TOOLS_OR_CALLS)
CHAT_BODY = record(
    {"messages": st.lists(MESSAGE, min_size=1, max_size=2), "max_tokens": FEW_TOKENS},
    **OPENAI_OPTIONS,
    logprobs=FLAG,
    top_logprobs=SMALL,
    tools=TOOLS_OR_CALLS,
    tool_choice=choice("auto", "none", "required", "f"),
)

TGI_PARAMETERS = record(
    {"max_new_tokens": FEW_TOKENS},
    **SAMPLING,
    **alike(FLAG, "details", "do_sample", "decoder_input_details", "return_full_text"),
    stop=TEXTS,
    truncate=SMALL,
    top_n_tokens=SMALL,
    grammar=GRAMMAR,
)
TGI_BODY = record({"inputs": TEXT, "parameters": TGI_PARAMETERS}, stream=FLAG)


def send_any(server, route, bodies, refusal, examples):
    url = server.url + route
    statuses = set()

    @settings(max_examples=examples)
    @given(bodies)
    def send(body):
        response = server.http.post(url, content=json.dumps(body))
        statuses.add(response.status_code)
        assert response.status_code in (200, refusal), response.text
        # A stream has the status 200 even if it ends with an error.
        assert "server_error" not in response.text
        assert '"error_type":"generation"' not in response.text

    send()
    assert statuses == {200, refusal}


@pytest.mark.parametrize(
    ("route", "bodies", "refusal"),
    [
        pytest.param("/v1/completions", COMPLETION_BODY, 400, id="completions"),
        pytest.param("/v1/chat/completions", CHAT_BODY, 400, id="chat"),
        pytest.param("/tokenize", TGI_BODY, 422, id="tokenize"),
    ],
)
def test_over_http(plain, route, bodies, refusal, examples):
    send_any(plain, route, bodies, refusal, examples)


def test_over_tgis_generate_route(launch, examples):
    """A body without a limit on its tokens fills the context, so this server has a short one."""
    server = launch({"model.max_context": 64}, forked=True)
    send_any(server, "/", TGI_BODY, 422, examples)
    server.assert_untroubled()


def is_utf8(text):
    """Protobuf cannot carry a lone surrogate."""
    return text.encode(errors="replace").decode() == text


GRPC_TEXT = TEXT.filter(is_utf8)
GRPC_FLOAT = st.floats(0, 1) | st.floats()
GRPC_TOKEN_ID = st.integers(0, VOCAB + 1)
GRPC_OPTIONS = {
    **alike(GRPC_FLOAT, "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"),
    **alike(SMALL | st.integers(0, 2**31 - 1), "top_k", "logprobs", "min_tokens"),
    **alike(GRPC_TEXT, "regex", "json_schema", "model"),
    "token_ids": st.lists(GRPC_TOKEN_ID, max_size=2),
    "messages": st.lists(st.builds(dict, role=GRPC_TEXT, content=GRPC_TEXT), max_size=2),
    "stop": st.lists(GRPC_TEXT, max_size=2),
    "logit_bias": st.dictionaries(GRPC_TOKEN_ID, GRPC_FLOAT, max_size=2),
}
GRPC_OPTION_NAMES = few_names(GRPC_OPTIONS, at_most=3)


@st.composite
def grpc_requests(draw):
    options = {name: draw(GRPC_OPTIONS[name]) for name in draw(GRPC_OPTION_NAMES)}
    return api.GenerateRequest(prompt=draw(GRPC_TEXT), max_tokens=draw(SMALL), **options)


def test_over_grpc(plain, examples):
    codes = set()

    @settings(max_examples=examples)
    @given(grpc_requests())
    def send(request):
        try:
            stub.Generate(request, timeout=60)
            code = "OK"
        except grpc.RpcError as error:
            code = error.code().name
        codes.add(code)
        assert code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")

    with grpc.insecure_channel(plain.grpc) as channel:
        stub = InferenceStub(channel)
        send()
    assert codes >= {"OK", "INVALID_ARGUMENT"}
