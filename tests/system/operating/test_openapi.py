"""Real answers of a real server, against the OpenAPI document that it serves."""

import copy
import os
import signal

import pytest
from jsonschema import ValidationError
from openapi_spec_validator import OpenAPIV31SpecValidator

from tests.support.agents import scripted
from tests.support.agents.tool_loops import FUNCTIONS
from tests.support.pooling import tiny
from tests.support.server import Server
from tests.support.streams import GATE
from tests.system.operating.described import DescribedClient, components_under, events_in
from tests.system.several.config_file import ConfigFile

ADMIN, NO_RIGHTS, ONE_AT_A_TIME = "secret-of-admin", "secret-of-guest", "secret-of-single"
MAX_BYTES = 50_000
PREAMBLE = f"""
[server]
root_path = "/llm"
max_request_bytes = {MAX_BYTES}
[[key]]
name = "admin"
key = "{ADMIN}"
admin = true
[[key]]
name = "guest"
key = "{NO_RIGHTS}"
models = ["embed"]
[[key]]
name = "single"
key = "{ONE_AT_A_TIME}"
max_requests = 1
"""
GOES_WRONG_IN_MID_ANSWER = """
@around("shard.sampling.sampler:Sampler.sample")
def spoil(sample, sampler, logits, rows):
    if (folder / "spoil").exists() and rows[0].position == 2:
        logits[:] = float("nan")
    return sample(sampler, logits, rows)
"""
NEVER_LOADS = """
@around("shard.load_model:load_model")
def wait(*_, **__):
    threading.Event().wait()
"""
USER = [{"role": "user", "content": "hello"}]
GENERATING = [
    "POST /v1/chat/completions",
    "POST /v1/completions",
    "POST /v1/responses",
    "POST /v1/messages",
    "POST /generate",
    "POST /generate_stream",
    "POST /",
    "POST /invocations",
]
IN_PATH = {"id": 0, "name": "chat"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    new_folder = tmp_path_factory.mktemp
    models = {
        "chat": {"id": scripted.checkpoint(new_folder("chat"), "hermes"), "reasoning": "separate"},
        "embed": {"id": tiny.embedder(new_folder("embed")), "shards": {"replicas": 2}},
        "rerank": {"id": tiny.classifier(new_folder("rerank"))},
    }
    folder = new_folder("described")
    config = ConfigFile(folder / "config.toml").write(models, preamble=PREAMBLE)
    fault = scripted.FAULT + GOES_WRONG_IN_MID_ANSWER + GATE
    with Server(None, folder, arguments=[config], fault=fault, forked=True) as running:
        yield running.wait_ready()


@pytest.fixture
def script(server):
    script = scripted.Script(server, "hermes")
    script.say("It is a rather long answer, and it goes on.")
    return script


@pytest.fixture
def api(server, script):
    return DescribedClient(server, ADMIN)


def with_bodies(api):
    return [operation for operation in api.operations.values() if operation.example]


def error_status(operation, usual):
    return {400: 422, 500: 424}[usual] if operation.spec["tags"] == ["tgi"] else usual


def test_the_document_follows_the_config(api):
    assert api.document["servers"] == [{"url": "/llm"}]
    assert api.document["security"] == [{name: []} for name in api.document["components"]["securitySchemes"]]


@pytest.mark.long
def test_the_document_is_valid_openapi(api):
    OpenAPIV31SpecValidator(api.document).validate()


def test_every_operation_answers_as_described(api, server):
    def wait_for(command):
        def ended():
            return api.ask("GET /admin/commands/{id}", 200, id=command["id"]).json()["state"] != "running"

        server.wait(ended)

    replicas = {each["model"]: each for each in api.ask("GET /status", 200).json()["replicas"]}
    os.kill(replicas["rerank"]["shards"][0]["pid"], signal.SIGKILL)
    server.wait(lambda: api.ask("GET /incidents", 200, query={"limit": 1}).json())
    server.wait_healthy()
    for operation in api.operations.values():
        best = min(int(status) for status in operation.spec["responses"] if status != "401")
        if operation.path == "/ui/{name}":
            for name in ("app.js", "icon.svg"):
                etag = api.ask(operation, 200, name=name).headers["etag"]
                api.ask(operation, 304, name=name, headers={"if-none-match": etag})
        elif best == 202:
            wait_for(api.ask(operation, best, id=replicas["embed"]["id"]).json())
        elif operation.path != "/admin/commands/{id}":
            api.ask(operation, best, operation.example, **IN_PATH)
    api.ask("GET /", 307, key=None, headers={"accept": "text/html"})
    api.ask("GET /status", 200)
    server.wait(lambda: api.ask("GET /status/live", 200).json()["samples"])
    assert {"Incident", "Run", "AdminCommand", "Reload", "DeviceStatus"} <= api.checker.met


def test_every_form_of_an_answer_is_described_and_every_described_form_occurs(api, script):
    def whole_and_streamed(route, body, **in_a_stream):
        api.ask(route, 200, body)
        api.ask(route, 200, {**body, "stream": True, **in_a_stream})

    calls = [("get_weather", {"city": "Oslo"})]
    script.say(script.message("So.", calls, "Hm."))
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    counted = {"stream_options": {"include_usage": True}}
    extras = {"return_token_ids": True, "prompt_logprobs": 1, "priority": 1}
    in_a_stream = {"prompt_logprobs": None, "stream_options": {"continuous_usage_stats": True}}
    whole_and_streamed("POST /v1/chat/completions", {"messages": USER, "tools": tools}, **counted)
    whole_and_streamed("POST /v1/chat/completions", {"messages": USER, "functions": FUNCTIONS, "stop": None})
    whole_and_streamed("POST /v1/responses", {"input": USER, "tools": [{"type": "function", **FUNCTIONS[0]}]})
    claude_tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    whole_and_streamed("POST /v1/messages", {"messages": USER, "tools": claude_tools, "max_tokens": 99})

    script.say(script.message(calls=[("box.patch", {"input": "a"})]))
    namespace = {"type": "namespace", "name": "box", "tools": [{"type": "custom", "name": "patch"}]}
    whole_and_streamed("POST /v1/responses", {"input": "hello", "tools": [namespace], "instructions": "Be brief."})

    script.say("It is a long answer.")
    chat = {"messages": USER, "logprobs": True, "top_logprobs": 2, "n": 2, "stop": "long", **extras}
    whole_and_streamed("POST /v1/chat/completions", chat, **in_a_stream)
    completion = {"prompt": ["a b", [5, 6]], "echo": True, "logprobs": 1, "max_tokens": 2, **extras}
    whole_and_streamed("POST /v1/completions", completion, **in_a_stream | counted)
    whole_and_streamed("POST /v1/responses", {"input": "hello", "top_logprobs": 1, "max_output_tokens": 2})
    whole_and_streamed("POST /v1/messages", {"messages": USER, "stop_sequences": ["long"], "max_tokens": 99})
    detailed = {"max_new_tokens": 2, "details": True, "top_n_tokens": 1, "do_sample": True}
    api.ask("POST /generate", 200, {"inputs": "a b", "parameters": {**detailed, "decoder_input_details": True}})
    whole_and_streamed("POST /", {"inputs": "a", "parameters": detailed})
    for body in ({"inputs": "a"}, {"prompt": "a"}, {"messages": USER}):
        whole_and_streamed("POST /invocations", body)
        api.ask("POST /tokenize", 200, body)
    api.ask("POST /tokenize", 200, {"prompt": "a", "return_token_strs": True})
    for encoding in ("float", "base64"):
        api.ask("POST /v1/embeddings", 200, {"input": "a", "encoding_format": encoding, "dimensions": 4})
    api.ask("POST /rerank", 200, {"query": "a", "documents": ["b", {"text": "c"}], "return_documents": True})

    asked = [*GENERATING, "POST /tokenize", "POST /v1/embeddings", "POST /rerank"]
    described = components_under([api.operations[route].spec["responses"]["200"] for route in asked], api.document)
    api.ask("POST /generate_stream", 200, {"inputs": "a"})
    assert {name for name in described - api.checker.met if "Error" not in name} == {"ResponseFailure"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda answer: answer["choices"][0]["message"].update(mood="good"),
        lambda answer: answer["choices"][0].update(finish_reason=None),
        lambda answer: answer["usage"].update(total_tokens="3"),
        lambda answer: answer.pop("model"),
    ],
)
def test_a_wrong_answer_fails(api, spoil):
    answer = api.ask("POST /v1/chat/completions", 200, {"messages": USER, "max_tokens": 1}).json()
    wrong = copy.deepcopy(answer)
    spoil(wrong)
    with pytest.raises(ValidationError):
        api.checker.check(wrong, {"$ref": "#/components/schemas/ChatCompletion"})


def test_a_wrong_event_fails(api):
    stream = api.ask("POST /v1/messages", 200, {"messages": USER, "max_tokens": 1, "stream": True}).text
    event = events_in(stream.replace('"role":', '"mood":"good","role":'))[0]
    with pytest.raises(ValidationError):
        api.checker.check(event, {"$ref": "#/components/schemas/MessageEvent"})


def test_a_key_is_needed_exactly_where_the_document_says(api):
    for operation in api.operations.values():
        response = api.ask(operation, None, operation.example, key=None, **IN_PATH)
        assert (response.status_code == 401) == (operation.spec.get("security") != []), operation
    api.ask("GET /v1/models", 200, key=None, headers={"x-api-key": ADMIN})


def test_a_wrong_method_is_told_all_that_its_path_has(api, server):
    for path, methods in api.document["paths"].items():
        response = server.http.put(api.url + path.format(**IN_PATH), headers={"x-api-key": ADMIN})
        assert response.status_code == 405
        assert set(response.headers["allow"].split(", ")) >= set(map(str.upper, methods)), path


def test_refusals_are_as_described(api):
    for operation in with_bodies(api):
        in_body = {"parameters": {"adapter_id": "none"}} if "inputs" in operation.example else {"model": "none"}
        api.ask(operation, error_status(operation, 400), {})
        api.ask(operation, 413, {"user": "x" * MAX_BYTES})
        api.ask(operation, 404, operation.example | in_body)
    api.ask("POST /tokenize", 400, {"prompt": 1})
    api.ask("POST /v1/completions", 400, {"prompt": [5] * 9000})  # longer than the context
    api.ask("GET /incidents", 400, query={"limit": "all"})
    api.ask("GET /status/live", 400, query={"cursor": "none"})
    api.ask("GET /v1/models/{name}", 404, name="a/b")
    api.ask("GET /ui/{name}", 404, name="none.js")
    api.ask("GET /admin/commands/{id}", 404, id="none")
    api.ask("POST /admin/replicas/{id}/drain", 404, id=99)
    api.ask("POST /admin/reload", 403, key=NO_RIGHTS)
    for route in GENERATING:
        api.ask(route, 403, api.operations[route].example | {"model": "chat"}, key=NO_RIGHTS)
    api.ask("GET /info", 431, headers={"x-long": "x" * (1 << 20)})


def test_a_key_at_its_limit_is_refused_as_described(api, server):
    server.trigger("closed")
    held = {"json": {"prompt": "a", "stream": True}, "headers": {"x-api-key": ONE_AT_A_TIME}}
    with server.http.stream("POST", f"{api.url}/v1/completions", **held):
        try:
            for route in [*GENERATING, "POST /v1/embeddings"]:
                api.ask(route, 429, api.operations[route].example, key=ONE_AT_A_TIME)
        finally:
            (server.folder / "closed").unlink()


def test_a_failure_in_mid_answer_is_as_described(api, server):
    server.trigger("spoil")
    try:
        for operation in map(api.operations.get, GENERATING):
            if operation.path != "/generate_stream":
                api.ask(operation, error_status(operation, 500), operation.example)
            if operation.path != "/generate":
                stream = api.ask(operation, 200, operation.example | {"stream": True}).text
                assert "error" in events_in(stream)[-1]["data"]
    finally:
        (server.folder / "spoil").unlink()
    assert {"ResponseStreamError", "ResponseFailure"} <= api.checker.met


def test_a_server_that_is_starting_describes_itself_and_answers_as_described(launch):
    server = launch(fault=NEVER_LOADS, forked=True, wait=False)
    server.wait(lambda: server.status()["replicas"] and server.status()["replicas"][0]["shards"])
    api = DescribedClient(server)
    assert api.document["servers"] == [{"url": "/"}]
    assert {} in api.document["security"]
    for route in [*GENERATING, "POST /v1/embeddings", "GET /health", "HEAD /health", "GET /"]:
        api.ask(route, 503, api.operations[route].example)
    api.ask("POST /admin/replicas/{id}/drain", 409, id=0)
    api.ask("GET /status", 200)
    api.ask("GET /access", 200)
