"""What a team meets that comes from vLLM or TGI, beside the fields of a request."""

import json
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shard_proto import VERSION
from tests.support import checkpoints
from tests.support.agents.tool_loops import CITY
from tests.support.server import Server, command

HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("piece_size", [7, 10**6])
def test_an_offer_to_upgrade_is_ignored(server, script, is_chunked, piece_size):
    body = json.dumps({"messages": HELLO}).encode()
    framed = b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    if is_chunked:
        framed = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    request = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEA\r\n"
    sent = request + b"Connection: Upgrade, HTTP2-Settings\r\n" + framed
    sent += request + b"Connection: Upgrade, close\r\n" + framed
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sent), piece_size):
            connection.sendall(sent[start : start + piece_size])
        received = connection.makefile("rb").read()
    assert received.count(b"HTTP/1.1 200 OK") == received.count(b'"content":"Yes."') == 2


def test_vllms_routes(server, script):
    tokens = script.speaker.tokens("the class")
    answer = server.post("/tokenize", model="tiny", prompt="the class", return_token_strs=True).json()
    assert answer == {"count": 2, "max_model_len": 4096, "tokens": tokens, "token_strs": ["the", "Ġclass"]}
    assert server.post("/tokenize", messages=HELLO).json()["tokens"] == server.client.tokenize(HELLO)
    assert server.post("/detokenize", tokens=[*tokens, 2]).json() == {"prompt": "the class<|im_end|>"}
    assert server.get("/version").json() == {"version": VERSION}
    assert server.post("/detokenize", tokens=[10**6]).json()["error"]["param"] == "tokens"
    assert [server.post("/tokenize", **{key: 1}).status_code for key in ("prompt", "inputs")] == [400, 422]


def test_tgis_routes_headers_and_defaults(server, script):
    assert [server.get(path).status_code for path in ("/", "/ping")] == [200, 200]
    assert server.post("/invocations", inputs="a").json() == [{"generated_text": "Yes."}]
    assert server.post("/invocations", prompt="a").json()["choices"][0]["text"] == "Yes."
    assert server.post("/invocations", messages=HELLO).json()["choices"][0]["message"]["content"] == "Yes."
    tokenized = server.post("/chat_tokenize", messages=HELLO).json()
    assert [token["id"] for token in tokenized["tokenize_response"]] == server.client.tokenize(HELLO)
    assert "".join(token["text"] for token in tokenized["tokenize_response"]) == tokenized["templated_text"]

    headers = server.post("/generate", inputs="the class").headers
    counts = [headers[f"x-{name}"] for name in ("compute-characters", "prompt-tokens", "generated-tokens")]
    assert counts == ["9", "2", str(len(script.say("Yes.")))]
    parts = [int(headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference")]
    assert 0 <= int(headers["x-total-time"]) - sum(parts) <= len(parts)
    assert server.post("/generate_stream", inputs="a").headers["x-compute-type"] == "cpu"

    def seed(**fields):
        return json.loads(server.post("/generate_stream", inputs="a", **fields).text.split("data:")[-1])["details"][
            "seed"
        ]

    assert seed() is not None
    assert seed(parameters={}) is None
    constrained = server.post("/generate", inputs="a", parameters={"grammar": {"type": "json_object", "value": CITY}})
    assert json.loads(constrained.json()["generated_text"]).keys() == {"city"}


def test_grpc_refuses_bytes_that_are_no_message_and_lists_its_health(server):
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        for method in ("Generate", "Tokenize"):
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(f"/shard_proto.v1.Inference/{method}")(b"\xff\xff\xff")
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        statuses = health_pb2_grpc.HealthStub(channel).List(health_pb2.HealthListRequest()).statuses
    serving = health_pb2.HealthCheckResponse.SERVING
    assert {name: each.status for name, each in statuses.items()} == {"": serving, "shard_proto.v1.Inference": serving}


def test_a_browser_and_a_proxy(launch):
    origin = "https://chat.example.com"
    settings = {"server.cors_origins": f"{origin}/", "server.api_key": "secret", "server.root_path": "llm/"}
    server = launch(settings, wait=False, forked=True)
    server.wait_event("ready")
    server.wait_healthy()
    url = f"{server.url}/v1/chat/completions"

    def preflight(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return server.http.options(url, headers={"origin": origin, **asked})

    assert preflight(origin).status_code == 200
    assert preflight(origin).headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-origin" not in preflight("https://other.example.com").headers
    for key, stream, status in (("secret", True, 200), ("secret", False, 200), ("wrong", False, 401)):
        body = {"messages": HELLO, "max_tokens": 2, "stream": stream}
        response = server.http.post(url, json=body, headers={"origin": origin, "authorization": f"Bearer {key}"})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, origin)

    assert [server.get(path).status_code for path in ("/health", "/llm/health", "/llm/status")] == [200, 200, 401]
    server.http.headers["x-api-key"] = "secret"
    assert server.get("/version/?a=%2F").headers["location"] == "/llm/version?a=%2F", "a proxy may have ended TLS"
    assert server.post("/llm/generate").json()["error_type"] == "validation"


def test_every_refusal_is_counted_and_logged_but_a_flood_is_not(launch):
    server = launch({"server.api_key": "secret", "server.max_request_bytes": 1000}, wait=False, forked=True)
    server.wait_event("ready")
    server.wait_healthy()
    assert server.post("/v1/completions", prompt="a").status_code == 401
    server.http.headers["x-api-key"] = "secret"
    for _ in range(30):
        server.post("/v1/completions", prompt="a", temperature="private")
    server.post("/v1/completions", prompt="a" * 2000)
    server.post("/v1/nowhere")
    server.post("/tokenize", inputs=1)
    counts = {"invalid": 31, "unauthorized": 1, "not_found": 1, "too_large": 1}
    assert {outcome: server.metric("launcher_requests_total", outcome=outcome) for outcome in counts} == counts
    server.wait(lambda: [each for each in server.events("request refused") if each["field"] == "inputs"])
    fields = [each["field"] for each in server.events("request refused")]
    assert 1 <= fields.count("temperature") < 5
    assert "private" not in server.log_path.read_text()


@pytest.fixture
def opinionated(hermes_model, tmp_path):
    """A model whose own sampling defaults are greedy."""
    folder = checkpoints.copy(hermes_model, tmp_path / "model")
    checkpoints.edit_json(folder / "generation_config.json", top_k=1, temperature=0.7)
    return folder


def distinct_answers(server, **fields):
    answer = server.post("/v1/completions", prompt="a", n=4, max_tokens=8, **fields).json()
    return len({choice["text"] for choice in answer["choices"]})


def test_a_models_sampling_defaults_count_only_on_request(launch, opinionated):
    as_released = launch(model=opinionated, forked=True)
    assert distinct_answers(as_released) == 4
    assert "(temperature 0.7, top_k 1) are not used" in as_released.log_path.read_text()

    server = launch(model=None, arguments=[opinionated], forked=True)
    assert distinct_answers(server) == 1
    assert distinct_answers(server, top_k=-1) == 4


def test_serve_takes_vllms_flags(opinionated, tmp_path):
    flags = (
        "--served-model-name one two --max_model_len 1K -tp 1 --dtype=float --enforce-eager --tool-call-parser hermes"
    )
    arguments = [opinionated, *flags.split(), "--override-generation-config", '{"top_k": 0}']
    with Server(None, tmp_path, arguments=arguments, subcommand="serve", env={"VLLM_API_KEY": "secret"}) as server:
        server.wait_ready()
        assert server.get("/v1/models").status_code == 401
        server.http.headers["authorization"] = "Bearer secret"
        assert [(each["id"], each["max_model_len"]) for each in server.get("/v1/models").json()["data"]] == [
            ("one", 1024),
            ("two", 1024),
        ]
        assert distinct_answers(server, model="two") == 4
        assert server.get("/info").json()["model_dtype"] == "torch.float32"
        assert server.events("--tool-call-parser is not needed: the syntax is found from the chat template")
        assert server.events("sampling defaults: temperature 0.7, top_k 0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/b", "--cpu-offload-gb", "4"], "--cpu-offload-gb has no counterpart"),
        (["a/b", "-pp", "2"], "--pipeline-parallel-size 2 is not supported"),
        (["a/b", "-q", "aqlm"], "--quantization aqlm is not supported"),
        (["--port", "1"], "give a model"),
    ],
)
def test_serve_refuses_what_it_cannot_honour(arguments, message):
    result = command("serve", *arguments)
    assert result.returncode == 2
    assert message in result.stderr
