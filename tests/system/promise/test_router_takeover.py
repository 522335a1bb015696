"""A plain HTTP request goes on over its connection when the router dies, and other clients can resume."""

import http.client
import json
import os
import re
import signal
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from launcher import Client, ClientError
from tests.support import harm
from tests.support.certificates import write_certificate
from tests.support.server import Server
from tests.support.streams import GATE, Stream, held_stream, release

HTTP = "launcher.router.api.http"
# The test names a function and a moment in a file. The router is killed there, once.
DIE_ON_REQUEST = f"""
def watch(target):
    name = target.rpartition(".")[2]

    @around(target)
    def die(original, *arguments, **options):
        if triggered(f"before {{name}}"):
            crash(signal.SIGKILL)
        result = original(*arguments, **options)
        if triggered(f"after {{name}}"):
            crash(signal.SIGKILL)
        return result

if role == "router":
    for method in ("add_received", "add_begun", "add_batch", "add_last_write", "start_afresh", "add_takeover"):
        watch(f"{HTTP}.recorder:Recorder.{{method}}")
    watch("{HTTP}.journal:Journal.free_landing")
    watch("{HTTP}.server:HttpServer._open")

    @around("{HTTP}.journal:Slot.append")
    def tear(append, slot, kind, payload):
        append(slot, kind, payload)
        if triggered(f"within {{kind.name}}"):
            slot.size -= 2
            slot._cut_off()
            crash(signal.SIGKILL)
"""
MOMENTS = ["before add_received", "within BATCH", "after add_batch", "after add_last_write"]
MORE_MOMENTS = [
    "before _open",
    "within RECEIVED",
    "before free_landing",
    "after add_received",
    "within BEGUN",
    "after add_begun",
    "before add_batch",
    "before add_last_write",
    "within LAST_WRITE",
    "before start_afresh",
    "after start_afresh",
]
SAMPLED = {"max_tokens": 30, "seed": 5, "temperature": 1.2}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": ["x" * 40]}}}}}
TOOL["function"]["parameters"] |= {"required": ["a"], "additionalProperties": False}
HELLO = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "stream": ("/v1/completions", {"prompt": "a b", "stream": True, "ignore_eos": True, "echo": True, **SAMPLED}),
    "whole": ("/v1/chat/completions", {"messages": HELLO, "n": 3, "ignore_eos": True, "logprobs": True, **SAMPLED}),
    "scored": ("/v1/completions", {"prompt": "a b c", "stream": True, "echo": True, "logprobs": 2, **SAMPLED}),
    "call": (
        "/v1/chat/completions",
        {"messages": HELLO, "stream": True, "tools": [TOOL], "tool_choice": "f", "seed": 1, "max_tokens": 200},
    ),
    "responses": (
        "/v1/responses",
        {"input": "Hi", "stream": True, "max_output_tokens": 30, "seed": 5, "temperature": 1.2},
    ),
    "messages": ("/v1/messages", {"messages": HELLO, "stream": True, "max_tokens": 30, "temperature": 0}),
    "tgi": ("/generate_stream", {"inputs": "a", "parameters": {"max_new_tokens": 30, "temperature": 1.2, "seed": 5}}),
}


@pytest.fixture(scope="module")
def _server(tiny, tmp_path_factory):
    settings = {"supervisor.stall_timeout": 3, "supervisor.max_restarts": 100}
    with Server(
        tiny, tmp_path_factory.mktemp("takeover"), settings, fault=GATE + DIE_ON_REQUEST, forked=True
    ) as server:
        yield server.wait_ready()


@pytest.fixture
def server(_server):
    _server.client.generate("a", max_tokens=1)  # a request that ends resets the router's back-off
    yield _server
    (_server.folder / "closed").unlink(missing_ok=True)


def ask(connection, name):
    route, body = REQUESTS[name]
    connection.sendall(harm.post(route, **body))
    response = http.client.HTTPResponse(connection)
    response.begin()
    assert response.status == 200
    return response


def comparable(body):
    """Without what differs from one answer to the next, which within one answer must not."""
    body = body.replace(b": keep-alive\n\n", b"")
    for pattern in (rb"(?<=[-_])[0-9a-f]{32}", rb'"created(?:_at)?":\d+', rb"call_\w{9}"):
        assert len(set(re.findall(pattern, body))) <= 1
        body = re.sub(pattern, b"", body)
    return body


def undisturbed(server, name):
    with harm.connect(server) as connection:
        return comparable(ask(connection, name).read())


def router_incidents(server):
    return sum(incident["process"] == "router" for incident in server.events("incident"))


def kill_router(server, number=signal.SIGKILL):
    count = router_incidents(server)
    os.kill(server.status()["router_pid"], number)
    server.wait(lambda: router_incidents(server) > count, "the router's incident")


def wait_until_held(server):
    server.wait(lambda: server.metric("launcher_requests_running"), "the answer to begin")


@pytest.mark.parametrize("moment", [*MOMENTS, *(pytest.param(each, marks=pytest.mark.long) for each in MORE_MOMENTS)])
def test_the_router_may_die_at_any_moment_of_a_request(server, moment):
    for name in ("stream", "whole"):
        expected = undisturbed(server, name)
        server.wait(lambda: not server.metric("launcher_requests_live"))
        count = router_incidents(server)
        server.trigger(moment)
        with harm.connect(server) as connection:
            assert comparable(ask(connection, name).read()) == expected
            assert comparable(ask(connection, name).read()) == expected, "the connection serves on"
        assert router_incidents(server) == count + 1
    assert not [event for event in server.events("requests were cut off") if event["request_id"]]


@pytest.mark.parametrize("name", REQUESTS)
def test_an_answer_goes_on_byte_for_byte_through_two_routers_and_a_shard(server, name):
    expected = undisturbed(server, name)
    server.trigger("closed")
    with harm.connect(server) as connection, ThreadPoolExecutor() as pool:
        body = pool.submit(lambda: ask(connection, name).read())
        wait_until_held(server)
        server.trigger("after add_takeover")
        kill_router(server)
        server.wait_healthy()
        server.kill_shard()
        release(server)
        assert comparable(body.result()) == expected


def test_a_stalled_router_is_replaced_and_counters_go_on(server):
    expected = Stream(server, "a", "http").result()
    names = ("launcher_generated_tokens_total", "launcher_request_duration_seconds_count")
    before = [server.metric(name) for name in (*names, "launcher_taken_over_requests_total")]
    stream = held_stream(server, "a", "http").wait_tokens(5)
    kill_router(server, signal.SIGSTOP)
    release(server)
    assert stream.result() == expected
    server.wait(lambda: not server.metric("launcher_requests_live"))
    after = [server.metric(name) for name in (*names, "launcher_taken_over_requests_total")]
    assert [new - old for old, new in zip(before, after, strict=True)] == [60, 1, 1]
    server.wait(lambda: server.events("request finished")[-1]["attempts"] == 2)


@pytest.mark.long
@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_the_kernel_has_taken_only_a_part_of_is_finished(server, stream):
    asked = {"prompt": "a", "n": 32, "max_tokens": 500, "ignore_eos": True, "logprobs": 20, "seed": 1, "stream": stream}
    with harm.connect(server, receive_buffer=4096) as connection:
        generated = server.metric("launcher_generated_tokens_total")
        connection.sendall(harm.post("/v1/completions", **asked))
        server.wait(lambda: server.metric("launcher_generated_tokens_total") >= generated + 32 * 500)
        response = http.client.HTTPResponse(connection)
        response.begin()
        body = response.read(1000)
        kill_router(server)
        body += response.read()
    assert len(body) > 8e6, "more than a socket's buffer holds"
    chunks = (
        [json.loads(each[6:]) for each in body.split(b"\n\n") if each[6:7] == b"{"] if stream else [json.loads(body)]
    )
    assert sum(len(choice["logprobs"]["tokens"]) for chunk in chunks for choice in chunk["choices"]) == 32 * 500


def test_a_body_that_is_half_sent_and_an_idle_connection_go_on(server):
    request = harm.post("/v1/completions", prompt="a", max_tokens=2, user="x" * 300_000)
    waits_to_continue = request.replace(b"host: a", b"host: a\r\nexpect: 100-continue")
    with harm.connect(server) as idle, harm.connect(server) as sending:
        ask(idle, "stream").read()
        sending.sendall(waits_to_continue[:200_000])
        assert sending.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        kill_router(server)
        sending.sendall(waits_to_continue[200_000:])
        assert sending.recv(100).startswith(b"HTTP/1.1 200 OK")
        ask(idle, "stream").read()


def test_a_pipelining_client_is_answered_but_cut_off_with_its_router_and_that_is_counted(server):
    route, body = REQUESTS["whole"]
    with harm.connect(server) as connection:
        connection.sendall(harm.post(route, **body) * 2)
        received = b""
        while received.count(b'"usage"') < 2:
            received += connection.recv(1 << 20)
        lost = server.metric("launcher_lost_requests_total")
        server.trigger("closed")
        connection.sendall(harm.post(route, **body) * 2)
        wait_until_held(server)
        kill_router(server)
        assert connection.recv(100) == b""
    assert server.metric("launcher_lost_requests_total") == lost + 1


def test_a_request_that_crashes_every_router_is_given_up(launch):
    fault = """
    @around("launcher.router.answers.job:Job.decode")
    def decode(decode, job, token):
        return crash(signal.SIGSEGV) if list(job.prompt.tokens) == [7, 7] else decode(job, token)
    """
    server = launch(fault=fault)
    assert "RemoteProtocolError" in Stream(server, [7, 7], "http").result().error
    assert Stream(server, [7], "http").result().usage == (1, 60)
    (event,) = server.events("requests were cut off")
    assert event["request_id"].startswith("cmpl-")
    assert (len(server.incidents()), server.metric("launcher_lost_requests_total")) == (3, 1)


def test_inherited_answers_are_spread_over_the_replicas(launch):
    server = launch({"shards.replicas": 2}, fault=GATE)
    streams = [held_stream(server, "a", "http"), *(Stream(server, "a", "http") for _ in range(5))]
    server.wait(lambda: server.metric("launcher_requests_live") == 6)
    kill_router(server)
    server.wait(lambda: server.metric("launcher_taken_over_requests_total") == 6)
    release(server)
    assert [stream.result().usage for stream in streams] == [(1, 60)] * 6
    assert server.get("/metrics").text.count("launcher_requests_running{") == 2, "each has sent this router a step"


def test_streams_finish_although_the_router_dies_during_a_drain(launch):
    server = launch(fault=GATE)
    expected = Stream(server, "a", "http").result()
    stream = held_stream(server, "a", "http")
    server.process.terminate()
    server.wait(lambda: server.status()["state"] == "draining")
    kill_router(server)
    release(server)
    assert (stream.result(), server.wait_exit()) == (expected, 0)


def test_our_client_resumes_a_grpc_stream_and_the_cut_is_counted(server):
    asked = {"temperature": 1.2, "seed": 3, "repetition_penalty": 1.3, "stop": ["no such text"]}
    expected = Stream(server, "a", **asked).result()
    lost = server.metric("launcher_lost_requests_total")
    stream = held_stream(server, "a", **asked).wait_tokens(5)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(server.client.generate, "a", max_tokens=60, ignore_eos=True, **asked)
        server.wait(lambda: server.metric("launcher_requests_live") == 2)
        kill_router(server)
        release(server)
        assert (stream.result(), whole.result().text) == (expected, expected.text)
    assert server.metric("launcher_lost_requests_total") == lost + 2
    assert server.events("requests were cut off")[-1]["count"] == 2


def test_a_grpc_stream_can_be_resumed_after_any_token(server):
    asked = {"max_tokens": 12, "seed": 2, "temperature": 2, "stop": ["e t"], "regex": "[a-zé🙂 ]{30}"}
    pieces = list(server.client.stream("a", **asked))
    for cut in range(len(pieces) + 1):
        seen = [token for piece in pieces[:cut] for token in piece.token_ids]
        rest = list(server.client.stream("a", resume_token_ids=seen, **asked))
        assert "".join(piece.text for piece in rest) == "".join(piece.text for piece in pieces[cut:])
        assert (rest[-1].finish_reason, rest[-1].completion_tokens) == ("stop", pieces[-1].completion_tokens)


def test_a_server_that_was_never_there_or_says_no_is_not_waited_for(server):
    with pytest.raises(ClientError, match="no gRPC server answers"), Client("127.0.0.1:1") as client:
        client.info(timeout=None)
    with pytest.raises(ClientError, match="resume_token_ids: has 3 tokens, but max_tokens is 2"):
        list(server.client.stream("a", max_tokens=2, resume_token_ids=[5, 5, 5]))
    with pytest.raises(ClientError, match="resume_token_ids: token ids should be"):
        list(server.client.stream("a", resume_token_ids=[10**6]))


def test_our_client_repeats_nothing_if_a_server_begins_the_answer_again(launch):
    fault = """
    @around("launcher.router.api.grpc.messages:_parse")
    def parse(parse, kind, body):
        message = parse(kind, body)
        message.ClearField("resume_token_ids")
        return message
    """
    with pytest.raises(ClientError, match="this server cannot resume it"):
        next(launch(fault=fault).client.stream("a", resume_token_ids=[5]))


def events_of(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def test_a_tgi_stream_can_be_resumed(server):
    route, body = REQUESTS["tgi"]
    chunks = list(events_of(server.post(route, **body).iter_lines()))
    parameters = {**body["parameters"], "resume_token_ids": [chunk["token"]["id"] for chunk in chunks[:7]]}
    assert list(events_of(server.post(route, inputs="a", parameters=parameters).iter_lines())) == chunks[7:]


def test_a_tls_stream_ends_with_its_router_and_is_resumed_from_its_tokens(launch, tmp_path):
    settings = write_certificate(tmp_path)
    server = launch(settings, fault=GATE, wait=False)
    server.wait_event("ready")
    trust = ssl.create_default_context(cafile=settings["server.tls_cert"])
    body = {"messages": HELLO, "stream": True, "n": 2, "ignore_eos": True, "return_token_ids": True, **SAMPLED}

    def read(client, texts, tokens, on_token=lambda: None, **more):
        with client.stream("POST", "/v1/chat/completions", json=body | more) as response:
            for chunk in events_of(response.iter_lines()):
                (choice,) = chunk["choices"]
                texts[choice["index"]] += choice["delta"]["content"]
                tokens[choice["index"]] += choice.get("token_ids", [])
                on_token()
        return texts, tokens

    with httpx.Client(
        base_url=server.url.replace("http", "https"), verify=trust, trust_env=False, timeout=90
    ) as client:
        expected = read(client, ["", ""], [[], []])
        router = client.get("/status").json()["router_pid"]
        texts, tokens = ["", ""], [[], []]
        server.trigger("closed")
        with pytest.raises(httpx.TransportError):
            read(client, texts, tokens, lambda: sum(map(len, tokens)) == 4 and os.kill(router, signal.SIGKILL))
        release(server)
        assert read(client, texts, tokens, resume_token_ids=[list(each) for each in tokens]) == expected
        assert "launcher_lost_requests_total 1.0" in client.get("/metrics").text
