"""The protocols, on one server with two replicas."""

import functools
import json
import socket

import grpc
import openai
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from launcher import ClientError
from tests.support.checkpoints import EOS
from tests.support.server import Server, command
from tests.support.streams import GATE, Stream, held_stream, release

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    settings = {
        "shards.replicas": 2,
        "model.served_name": "tiny",
        "server.max_queue": 20,
        "server.max_request_bytes": 10**6,
    }
    with Server(tiny, tmp_path_factory.mktemp("api"), settings, fault=GATE, forked=True) as server:
        yield server.wait_ready()


@pytest.fixture
def server(running):
    yield running
    (running.folder / "closed").unlink(missing_ok=True)
    running.assert_untroubled()


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def http_address(server):
    return "127.0.0.1", server.status()["http_port"]


def raw_post(route, body):
    content = json.dumps(body)
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def test_every_form_of_a_completion_agrees(server, client):
    prompt = "The function"
    complete = functools.partial(client.completions.create, model="tiny", prompt=prompt, max_tokens=40, logprobs=2)
    whole = complete(seed=1)
    (choice,) = whole.choices
    assert choice.finish_reason == "length"
    assert whole.usage.completion_tokens == 40

    *chunks, usage_chunk = complete(seed=1, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert usage_chunk.usage == whole.usage

    over_grpc = server.client.generate(server.client.tokenize(prompt), max_tokens=40, seed=1, logprobs=2)
    assert over_grpc.text == choice.text
    assert over_grpc.logprobs == choice.logprobs.token_logprobs

    assert complete(seed=2).choices[0].text != choice.text


def test_every_form_of_a_chat_agrees(server, client):
    asked = {"model": "tiny", "max_completion_tokens": 9, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    (choice,) = client.chat.completions.create(messages=HELLO, **asked).choices
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    chunks = list(client.chat.completions.create(messages=parts, **asked, stream=True))
    assert choice.message.content == "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert choice.message.content == server.client.generate(HELLO, max_tokens=9, temperature=0).text
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [3] * 9
    assert all(each.top_logprobs[0].logprob == each.logprob for each in choice.logprobs.content)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_stop_string_across_tokens_ends_the_request(server, protocol):
    whole = Stream(server, "The function", protocol).result().text
    stop = whole[40:52]
    answer = Stream(server, "The function", protocol, stop=["never this", stop], max_tokens=4000).result()
    assert answer.text == whole[: whole.index(stop)]
    assert answer.finish_reason == "stop"


def test_the_end_token_stops_unless_told_otherwise(server):
    asked = {"prompt": "a", "max_tokens": 9, "logit_bias": {EOS: 100}}
    result = server.client.generate(**asked)
    assert result.text == ""
    assert result.token_ids == [EOS]
    assert result.finish_reason == "stop"
    assert server.client.generate(**asked, min_tokens=4).completion_tokens == 5
    assert server.client.generate(**asked, ignore_eos=True).finish_reason == "length"


def test_a_request_may_fill_the_context_exactly(server):
    result = server.client.generate([5] * 4090, ignore_eos=True)
    assert result.completion_tokens == 6
    assert result.finish_reason == "length"


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"prompt": ""}, 400, "prompt: is empty"),
        ({"prompt": []}, 400, "prompt: is empty"),
        ({"prompt": None}, 400, "prompt: is required"),
        ({"prompt": [1, 1031]}, 400, "prompt: token ids should be from 0 to 1030, got 1031"),
        ({"prompt": [-1]}, 400, "got -1"),
        ({"prompt": [1.5]}, 400, "prompt: should be"),
        ({"prompt": [1] * 4096}, 400, "prompt: has 4096 tokens, but the context holds 4096"),
        ({"prompt": "x" * 600_000}, 400, "prompt: has 600000 characters"),
        ({"prompt": "\ud800"}, 400, "not valid JSON"),
        (
            {"max_tokens": 4096},
            400,
            "max_tokens: 4096 does not fit: the context holds 4096 tokens and the prompt has 1",
        ),
        ({"max_tokens": 0}, 400, "max_tokens: should be greater than or equal to 1, got 0"),
        ({"max_tokens": 1.5}, 400, "max_tokens: should be a valid integer, got 1.5"),
        ({"top_k": 10**30}, 400, "top_k: should be less than or equal to"),
        ({"temperature": float("nan")}, 400, "temperature: should be a finite number, got nan"),
        ({"top_p": 1.5}, 400, "top_p: should be less than or equal to 1, got 1.5"),
        ({"logit_bias": {"5000": 1}}, 400, "logit_bias: token ids should be from 0 to 1030, got 5000"),
        ({"min_tokens": 9, "max_tokens": 3}, 400, "min_tokens: should be at most max_tokens (3), got 9"),
        (
            {"logit_bias": dict.fromkeys(range(3000), "x")},
            400,
            "logit_bias: should have at most 2048 entries, not 3000",
        ),
        (dict.fromkeys(map(str, range(200)), 1), 400, "body: should have at most 100 entries"),
        ({"stop": [""]}, 400, "stop.0:"),
        ({"typical_p": 0.5}, 400, "typical_p: is not supported"),
        ({"model": "gpt-4"}, 404, "model 'gpt-4' is not served here; 'tiny' is"),
    ],
)
def test_a_bad_request_gets_one_clear_message(server, change, status, message):
    body = {"prompt": "a", "stream": True, **change}
    response = server.http.post(f"{server.url}/v1/completions", content=json.dumps(body))  # httpx would refuse a NaN
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 5000, b'{"messages": []}', b'{"messages": [{"role": "x"}]}']
)
def test_a_malformed_body_is_refused(server, body):
    assert server.http.post(f"{server.url}/v1/chat/completions", content=body).status_code == 400


def test_grpc_refuses_with_the_same_words(server):
    for prompt, values, message in [
        ("", {}, "exactly one"),
        ([4000], {}, "got 4000"),
        ("a", {"top_p": 2}, "top_p: should"),
    ]:
        with pytest.raises(ClientError, match=message) as caught:
            list(server.client.stream(prompt, **values))
        assert caught.value.code == "INVALID_ARGUMENT"


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(http_address(server)) as raw:
        raw.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n{")
        assert raw.recv(4096).startswith(b"HTTP/1.1 413")


def test_requests_are_spread_by_load_and_a_burst_past_the_queue_is_told_to_retry(server):
    server.trigger("closed")
    streams = [Stream(server, [index + 3] * 4) for index in range(20)]
    server.wait(lambda: server.metric("launcher_requests_live") == 20)
    refused = server.post("/v1/completions", prompt="a")
    assert refused.status_code == 429
    assert refused.headers["retry-after"] == "1"
    assert server.get("/health").status_code == 200
    server.wait(lambda: server.metric("launcher_requests_running", replica="0"), "replica 0 to get some")
    server.wait(lambda: server.metric("launcher_requests_running", replica="1"), "replica 1 to get some")
    release(server)
    assert [stream.result().usage for stream in streams] == [(4, 60)] * 20


def hang_up(server, request):
    with socket.create_connection(http_address(server)) as raw:
        raw.sendall(raw_post("/v1/completions", request))
        server.wait(lambda: server.metric("launcher_requests_running") == 1)


def hang_up_on_a_stream(server, request):
    hang_up(server, {**request, "stream": True})


def cancel_over_grpc(server, request):
    stream = server.client.stream(**request)
    next(stream)
    stream.close()


def miss_a_grpc_deadline(server, request):
    with pytest.raises(ClientError, match="Deadline"):
        server.client.generate(**request, timeout=1)


@pytest.mark.parametrize("leave", [hang_up, hang_up_on_a_stream, cancel_over_grpc, miss_a_grpc_deadline])
def test_a_client_that_leaves_frees_its_request(server, leave):
    server.trigger("closed")
    cancelled_before = server.metric("launcher_requests_total", outcome="cancelled")
    tokens_before = server.metric("launcher_generated_tokens_total")
    leave(server, {"prompt": "a", "max_tokens": 4000, "ignore_eos": True})
    server.wait(lambda: server.metric("launcher_requests_total", outcome="cancelled") == cancelled_before + 1)
    release(server)
    server.wait(lambda: server.metric("launcher_requests_running") == 0)
    assert server.metric("launcher_generated_tokens_total") - tokens_before < 20


def test_a_client_that_stops_reading_delays_nobody(server):
    choices = 4
    max_tokens = 200
    body = {"messages": HELLO, "n": choices, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    body |= {"logprobs": True, "top_logprobs": 20}  # about a megabyte in all
    tokens_before = server.metric("launcher_generated_tokens_total")
    with socket.socket() as raw:
        # The kernel sizes the server's buffer by the segment. With loopback's own, it would hold megabytes.
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        raw.connect(http_address(server))
        raw.sendall(raw_post("/v1/chat/completions", body))
        server.wait(lambda: server.metric("launcher_generated_tokens_total") == tokens_before + choices * max_tokens)
        server.wait(lambda: server.metric("launcher_requests_running") == 0, "its cache to be freed")

        others = [Stream(server, "a") for _ in range(4)]
        assert [stream.result().usage for stream in others] == [(1, 60)] * 4
        server.wait(lambda: server.metric("launcher_requests_live") <= choices, "the others to leave")
        assert server.metric("launcher_requests_live") == choices, "the router should still wait to send it the rest"


def test_a_quiet_stream_gets_keep_alives(server):
    stream = held_stream(server, "a", "http")
    server.wait(lambda: stream.keep_alives)
    release(server)
    assert stream.result().usage == (1, 60)


def test_the_status_is_the_same_over_both_protocols(server):
    status = server.status()
    assert status == server.client.status()
    assert status["state"] == "ready"
    assert status["launcher_pid"] == server.process.pid
    assert status["workers"] == []
    assert [replica["shards"][0]["phase"] for replica in status["replicas"]] == ["serving"] * 2


def test_the_status_has_the_memory_in_use_when_asked(server):
    status = server.get("/status?memory=true").json()
    (cpu,) = status["devices"]
    assert (cpu["id"], cpu["state"]) == ("cpu", "in_use")
    assert 0 < cpu["memory_used"] < cpu["memory_total"] <= psutil.virtual_memory().total
    shard = status["replicas"][0]["shards"][0]
    assert shard["memory_bytes"] == pytest.approx(psutil.Process(shard["pid"]).memory_info().rss, rel=0.1)


def test_the_model_has_one_name_everywhere(server, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").id == "tiny"
    assert server.client.info()["model"] == "tiny"


def test_probes_answer_and_an_unknown_path_does_not(server):
    assert server.get("/livez").status_code == 200
    assert server.get("/nope").status_code == 404
    with grpc.insecure_channel(server.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_every_metric_has_the_prefix_and_every_log_event_says_where_it_is_from(server):
    server.client.generate("a", max_tokens=1)
    for line in server.get("/metrics").text.splitlines():
        if line.startswith("#"):
            _, _, name, *_ = line.split()
            assert name.startswith("launcher_")
    for event in server.events():
        assert event.keys() >= {"replica", "rank", "process", "timestamp", "level"}


def test_bench_measures_and_pairs(server):
    sizes = ("--concurrency", 3, "--input-tokens", 20, "--output-tokens", 10, "--rounds", 2)
    tokens_before = server.metric("launcher_generated_tokens_total")
    paired = command("bench", "--url", server.url, "--against", f"{server.url}/v1", *sizes, "--json")
    warm_up_tokens = 8
    tokens_per_side = warm_up_tokens + 2 * 3 * 10
    assert server.metric("launcher_generated_tokens_total") - tokens_before == 2 * tokens_per_side

    report = json.loads(paired.stdout)
    for figures in report["servers"]:
        assert figures["input_tokens_per_second"] == pytest.approx(2 * figures["output_tokens_per_second"])
        assert 0 < figures["ttft_ms_p50"] <= figures["ttft_ms_p99"]
    assert 0 < report["ratio"]["min"] <= report["ratio"]["median"] <= report["ratio"]["max"]

    assert "output tokens/s" in command("bench", "--url", server.url, *sizes, "--text-prompts").stdout


def test_a_conversation_returns_to_the_replica_that_holds_its_history(server):
    history = list(range(3, 1003))
    busy = held_stream(server, "a")  # takes replica 0, so that the conversation starts on the other
    history += server.client.generate(history, max_tokens=4, ignore_eos=True).token_ids
    release(server)
    busy.result()
    before = server.metric("launcher_reused_tokens_total")
    server.client.generate([*history, 5, 6], max_tokens=1)
    assert server.metric("launcher_reused_tokens_total") - before == 992  # the whole pages of 1,003 tokens
