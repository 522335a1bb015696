"""What reaches a routed worker, and what comes back, on a server that has a model of its own too."""

import gzip
import hashlib
import http.client
import json
import socket

import pytest

from tests.support.routed.servers import ask, notes, sdk, wait_note, worker_table
from tests.support.server import Server, free_port

KEY = "our-own-key"
LIMIT = 4 << 20
NAMED = {"model": "speech-1"}


@pytest.fixture(scope="module")
def _server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("routed")
    (folder / "config.toml").write_text(worker_table() + worker_table("nested", prefix="/api/v1/"))
    settings = {
        "model.served_name": "tiny",
        "server.api_key": KEY,
        "server.root_path": "/llm",
        "server.cors_origins": "https://app.example",
        "server.max_request_bytes": LIMIT,
        "server.max_queue": 2,
        "server.client_timeout": 2,
    }
    with Server(tiny, folder, settings, arguments=[folder / "config.toml"], forked=True) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server.wait_ready()


@pytest.fixture
def server(_server):
    for name in ("go", "speech.notes"):
        (_server.folder / name).unlink(missing_ok=True)
    yield _server
    _server.assert_untroubled()


def send_as_spelt(server, target, model="speech-1", **headers):
    """httpx would tidy the path."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.putrequest("POST", target, skip_host=True)
    body = json.dumps({"model": model}).encode()
    for name, value in {"host": "launcher", "x-api-key": KEY, "content-length": len(body), **headers}.items():
        connection.putheader(name, value)
    connection.endheaders(body)
    with connection.getresponse() as response:
        answer = response.status, json.load(response)
    connection.close()
    return answer


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/chat/completions"),
        ("POST", "/v1/embeddings"),
        ("POST", "/v1/messages"),
        ("POST", "/v1/responses/resp_1/cancel"),
        ("POST", "/v1/images/generations"),
        ("PUT", "/v1/completions"),
    ],
)
def test_a_request_arrives_unchanged_on_any_path(server, method, path):
    body = b'{ "anything" : [1.0],  "model": "speech-1" }'
    seen = server.http.request(method, f"{server.url}{path}?do=echo&a=%2f+b", content=body).json()
    assert (seen["method"], seen["target"]) == (method, f"{path}?do=echo&a=%2f+b")
    assert seen["digest"] == hashlib.sha256(body).hexdigest()


@pytest.mark.parametrize(
    "request_with_name",
    [
        {"data": {"prompt": "model=tiny", **NAMED}},
        {"files": [("file", ("model", b'name="model"\r\n\r\ntiny' * 9000)), ("model", (None, b"speech-1"))]},
        {"content": json.dumps(NAMED), "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"json": {"input": "long " * 30_000, **NAMED}},
        {"params": NAMED},
    ],
    ids=["form", "multipart", "curl", "long json", "query"],
)
def test_the_name_is_found_wherever_clients_put_it(server, request_with_name):
    assert server.http.post(f"{server.url}/v1/other", **request_with_name).json()["text"] == "speech"


def test_an_upload_through_openai_is_counted_and_logged(server):
    before = server.metric("launcher_requests_total", model="speech", outcome="finished")
    with sdk(server, KEY) as client:
        heard = client.audio.transcriptions.create(model="speech-1", file=("a.wav", bytes(3 << 20)))
        assert {"tiny", "speech-1", "nested-1"} == {each.id for each in client.models.list()}
    assert heard.text == "speech" and heard.size > 3 << 20
    assert server.metric("launcher_requests_total", model="speech", outcome="finished") == before + 1
    line = server.wait(lambda: [e for e in server.events("request finished") if e["request_id"] == heard._request_id])
    assert (line[0]["worker"], line[0]["status"], line[0]["attempts"]) == ("speech", 200, 1)


def test_what_is_ours_stays_ours(server):
    assert server.post("/v1/completions", model="tiny", prompt="a", max_tokens=1).json()["model"] == "tiny"
    assert server.post("/v1/audio/speech", model="tiny").status_code == 404
    assert server.get("/v1/audio/voices").status_code == 404
    misspelt = server.post("/v1/audio/speech", model="speach-1")
    assert misspelt.status_code == 404 and "'speech-1'" in misspelt.text
    for path in ("/status", "/metrics", "/health", "/livez", "/llm/metrics"):
        assert server.post(path, **NAMED).status_code == 405
        assert server.get(path, params=NAMED).status_code == 200
    assert notes(server) == []


def test_our_key_is_needed_and_is_not_passed_on(server):
    wrong = server.http.post(f"{server.url}/v1/other", json=NAMED, headers={"authorization": "Bearer other"})
    assert wrong.status_code == 401 and notes(server) == []
    private = {"authorization": f"Bearer {KEY}", "cookie": "a=b", "proxy-authorization": "c", "x-forwarded-for": "d"}
    hop = {"connection": "x-hop", "x-hop": "1", "te": "trailers"}
    _, seen = send_as_spelt(server, "/v1/other", **private, **hop, **{"x-kept": "yes"})
    assert seen["headers"].keys() == {"host", "content-length", "accept-encoding", "x-kept"}
    assert seen["headers"]["host"].startswith("127.0.0.1:")


@pytest.mark.parametrize(
    ("asked", "passed"),
    [
        ("/v1/a%2Fb?c", "/api/v1/a%2Fb?c"),
        ("/llm/v1/a%2Fb", "/api/v1/a%2Fb"),
        ("/rerank", "/api/v1/rerank"),
        ("/v1x", "/api/v1/v1x"),
        ("//twice/a", "/api/v1//twice/a"),
        ("/v1/../../ready", None),
        ("/v1/%2e%2E%2fready", None),
        ("/v1/%252e%252e/ready", None),
        ("/v1/..;/ready", None),
    ],
)
def test_a_path_stays_under_the_prefix_of_the_url(server, asked, passed):
    status, seen = send_as_spelt(server, asked, "nested-1")
    assert (status, seen.get("target")) == (200 if passed else 400, passed)


def test_a_request_in_absolute_form_still_goes_to_the_worker(server):
    unused = f"127.0.0.1:{free_port()}"
    assert send_as_spelt(server, f"http://{unused}/v1/other", host=unused)[1]["target"] == "/v1/other"


@pytest.mark.parametrize(("to", "location"), [("/api/v1/next?a=1", "/llm/v1/next?a=1"), ("/ready", None)])
def test_a_redirect_is_not_followed_and_hides_the_workers_port(server, to, location):
    response = server.get("/v1/other", params={"model": "nested-1", "do": "redirect", "to": to})
    assert (response.status_code, response.headers.get("location")) == (307, location)


def test_a_compressed_error_comes_back_as_it_is_under_our_cors(server):
    options = {"json": NAMED, "headers": {"origin": "https://app.example"}}
    with server.http.stream("POST", f"{server.url}/v1/other?do=gzip", **options) as response:
        raw = b"".join(response.iter_raw())
    assert raw == gzip.compress(bytes(range(256)) * 4096, mtime=0)
    assert (response.status_code, response.headers["retry-after"]) == (418, "7")
    assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert "x-private" not in response.headers and len(response.headers.get_list("date")) == 1


def test_head_has_no_body(server):
    response = server.http.head(f"{server.url}/v1/other", params=NAMED)
    assert int(response.headers["content-length"]) > 0 and response.content == b""


def test_a_stream_is_not_buffered(server):
    with sdk(server, KEY) as client:
        stream = client.chat.completions.create(**NAMED, messages=[{"role": "user", "content": "stream"}], stream=True)
        assert next(stream).choices[0].delta.content == "one"  # the worker goes on only after the next line
        server.trigger()
        assert [chunk.choices[0].delta.content for chunk in stream] == ["two"]


def connect_and_ask(server, *behaviours):
    client = socket.create_connection(("127.0.0.1", server.status()["http_port"]), timeout=60)
    lines = [f"GET /v1/other?model=speech-1&do={do} HTTP/1.1\r\nx-api-key: {KEY}\r\n\r\n" for do in behaviours]
    client.sendall("".join(lines).encode())
    return client


@pytest.mark.parametrize("do", ["hold", "stream"])
def test_a_client_that_leaves_cancels_its_request(server, do):
    before = server.metric("launcher_requests_total", model="speech", outcome="cancelled")
    with connect_and_ask(server, do):
        wait_note(server, do)
    wait_note(server, "cancelled")
    server.wait(lambda: server.metric("launcher_requests_total", model="speech", outcome="cancelled") == before + 1)


def test_pipelined_requests_are_answered_in_order(server):
    server.trigger()
    received = b""
    with connect_and_ask(server, "stream", "echo") as client:
        while b'"digest"' not in received:
            received += (part := client.recv(1 << 16))
            assert part
    assert received.index(b"[DONE]\n\n\r\n0\r\n\r\n") < received.index(b'"digest"')


def test_a_client_that_does_not_read_holds_the_worker_back_and_is_dropped(server):
    with connect_and_ask(server, "flood"):
        wait_note(server, "cancelled")
    assert "flooded" not in notes(server)
    assert server.metric("launcher_refusals_total", limit="server.client_timeout") == 1


def test_the_limits_on_bodies_and_on_the_queue_hold(server, background):
    with connect_and_ask(server) as client:
        client.sendall(f"POST /v1/other HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {LIMIT + 1}\r\n\r\n".encode())
        assert client.recv(1 << 16).startswith(b"HTTP/1.1 413")
    held = [background(ask, server, "hold") for _ in range(2)]
    wait_note(server, "hold", 2)
    assert ask(server).status_code == 429
    assert ask(server, model="nested-1").status_code == 200
    server.trigger()
    assert [each.result().status_code for each in held] == [200, 200]
