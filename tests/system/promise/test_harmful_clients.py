"""No client holds up another, and each that meets a limit is told so, logged and counted."""

import io
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from PIL import Image

from shard_proto.v1.inference_pb2 import GenerateRequest
from shard_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support import harm, vision
from tests.support.forkserver import WITH_TRANSFORMERS
from tests.support.server import Server, alive, wait_until
from tests.support.streams import GATE, Stream, held_stream, release

LARGE = "x" * 5000  # as `user`, it sends a request to a helper
# By its `user`, a request makes its preparation misbehave.
MISBEHAVE = """
@around("launcher.router.api.openai.bodies:CompletionBody.request")
def request(request, body, bench):
    what = str(body.user).partition(" ")[0]
    if what in ("waits", "spins"):
        (folder / f"in {os.getpid()}").touch()
    while what == "waits" and not (folder / "go on").exists():
        time.sleep(0.01)
    while what == "spins":
        pass
    if what == "grows":
        body.user = bytearray(int(body.user.split()[1]))
    if what == "crashes":
        crash(signal.SIGSEGV)
    if what == "raises":
        raise KeyError("a bug")
    return request(body, bench)
"""


@pytest.fixture(scope="module")
def _server(tiny, tmp_path_factory):
    settings = {"server.max_request_memory": 600 << 20, "shards.max_batch_size": 16}
    with Server(tiny, tmp_path_factory.mktemp("harmed"), settings, fault=MISBEHAVE, forked=True) as server:
        yield server.wait_ready()


@pytest.fixture
def server(_server):
    yield _server
    _server.wait(lambda: not _server.metric("launcher_request_memory_bytes"), "memory to be given back")
    _server.wait(lambda: not _server.metric("launcher_requests_live"), "requests to end")
    assert _server.incidents() == []


def small_request(server):
    response = server.post("/v1/completions", prompt="a", max_tokens=2, ignore_eos=True)
    assert response.json()["usage"]["completion_tokens"] == 2


def refusals(server, limit):
    return server.metric("launcher_refusals_total", limit=limit)


def wait_for_refusal(server, limit, count=1):
    server.wait(lambda: refusals(server, limit) >= count, f"a refusal at {limit}")
    server.wait(lambda: any(event["limit"] == limit for event in server.events("a client met a limit")))


@pytest.mark.parametrize(
    "kind", [harm.endless_character, harm.every_slot, harm.many_logprobs], ids=lambda f: f.__name__
)
def test_a_small_request_is_answered_long_before_a_large_call_ends(server, kind):
    with kind(server) as starts:
        server.wait(lambda: server.metric("launcher_requests_running") == 16)
        generated = server.metric("launcher_generated_tokens_total")
        small_request(server)
        assert starts == []
        assert server.metric("launcher_generated_tokens_total") - generated < 16 * 3000, "it waited for a choice to end"


@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [
        (harm.many_tool_calls, b"400", b"have 320000 parts and tool calls in all; the limit is 65536"),
        (harm.grammar_bomb, b"400", b"too complex"),
        (harm.huge_header, b"431", b"the headers have more than 1048576 bytes"),
        (harm.emoji_to_tokenize, b"413", b"takes more memory than"),
        (harm.scored_prompt, b"200", b"text_completion"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_costly_request_gets_its_own_answer_beside_a_small_one(server, kind, status, words):
    with kind(server) as starts:
        small_request(server)
        (start, *_) = server.wait(lambda: starts)
    assert start.split()[1] == status
    assert words in start


def test_headers_may_be_large_but_not_countless_nor_come_after_the_body(server):
    def status_of(request):
        with harm.sending(server, request) as starts:
            return server.wait(lambda: starts)[0][9:12]

    before = refusals(server, "headers")
    assert status_of(b"GET /health HTTP/1.1\r\nx: " + b"a" * 1_000_000 + b"\r\n\r\n") == b"200"
    assert status_of(b"GET /health HTTP/1.1\r\n" + b"a: b\r\n" * 100_000 + b"\r\n") == b"431"
    assert status_of(b"\r\n" * 1_000_000) == b"431"
    chunked = b"POST /generate HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: "
    with harm.sending(server, chunked + b"a" * 5_000_000):
        wait_for_refusal(server, "headers", before + 3)


def test_a_flood_of_pipelined_requests_is_dropped(server):
    with harm.pipelined_flood(server):
        wait_for_refusal(server, "pipelining")


def test_a_request_ends_with_its_client_although_another_is_pipelined_behind_it(server):
    cancelled = len(server.events("request cancelled"))
    request = harm.post("/v1/completions", prompt="a", n=16, max_tokens=4000, ignore_eos=True, stream=True)
    with harm.sending(server, request + b"GET /health HTTP/1.1\r\n\r\n") as starts:
        server.wait(lambda: starts)
    assert server.wait_event("request cancelled", cancelled + 1)["completion_tokens"] < 4000


def test_a_response_that_is_not_read_counts_against_the_bound(server):
    with harm.sending(server, harm.post("/tokenize", inputs="🎈" * 50_000), reads=False, receive_buffer=1024):
        server.wait(lambda: server.metric("launcher_request_memory_bytes") > 10e6)
        small_request(server)
        assert server.metric("launcher_request_memory_bytes") > 10e6


def test_unfinished_bodies_are_held_to_the_bound_and_leave_room_for_small_requests(server):
    with harm.unfinished_bodies(server) as starts:
        server.wait(lambda: len(starts) >= 55, "all that do not fit to be refused")
        assert all(b"429" in start and b"server.max_request_memory" in start for start in starts)
        assert server.metric("launcher_request_memory_bytes") <= 200 << 20
        small_request(server)
    wait_for_refusal(server, "server.max_request_memory")


@pytest.mark.long
def test_an_answer_that_outgrows_the_bound_ends_alone(launch):
    server = launch({"server.max_request_memory": 64 << 20})
    neighbour = Stream(server, "a", "http", max_tokens=2000)
    with harm.many_logprobs(server) as starts:
        assert b"has outgrown its part of server.max_request_memory" in server.wait(lambda: starts)[0]
    assert neighbour.result().usage == (1, 2000)


def test_choices_times_prompt_tokens_have_a_joint_limit(launch):
    server = launch(
        fault='if role == "helper":\n    sys.modules["launcher.router.requests.preparation"].MAX_CALL_TOKENS = 9999'
    )
    response = server.post("/v1/completions", prompt=[500] * 2000, n=5)
    assert "all choices together have more than 9999 tokens" in response.text


@pytest.mark.long
def test_images_that_are_yet_to_be_fetched_count_against_the_bound(launch, seeing):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        host = f"127.0.0.1:{mute.getsockname()[1]}"
        settings = {"server.image_hosts": host, "server.max_request_memory": 100 << 20}
        server = launch(settings, model=seeing("smolvlm").folder, preload=WITH_TRANSFORMERS)
        request = harm.post("/v1/chat/completions", messages=vision.openai_chat(f"http://{host}/a.png"))
        with harm.sending(server, request, times=3) as starts:
            assert b"server.max_request_memory is" in server.wait(lambda: starts)[0]
            assert 20 << 20 <= server.metric("launcher_request_memory_bytes") < 21 << 20


@pytest.mark.long
def test_a_large_image_with_alpha_is_decoded_outside_the_router(launch, seeing):
    server = launch(model=seeing("smolvlm").folder, preload=WITH_TRANSFORMERS)
    file = io.BytesIO()
    Image.new("RGBA", (8000, 8000), (9, 9, 9, 9)).save(file, "PNG", compress_level=1)
    router = psutil.Process(server.status()["router_pid"])
    response = server.post(
        "/v1/chat/completions", messages=vision.openai_chat(vision.data_url(file.getvalue())), max_tokens=1
    )
    assert response.status_code == 200, response.text
    with open(f"/proc/{router.pid}/status") as status:
        (peak_kilobytes,) = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    assert peak_kilobytes * 1024 - router.memory_info().rss < 50e6


def fork_at_work(server):
    (mark,) = server.wait(lambda: list(server.folder.glob("in *")), "a helper to begin")
    mark.unlink()
    return int(mark.name.split()[1])


@pytest.mark.parametrize(
    ("user", "status", "words"),
    [
        (f"grows {100 << 20}", 200, "text_completion"),
        (f"grows {300 << 20}", 413, "takes more memory than a third of server.max_request_memory"),
        ("crashes", 413, "crashes the process that does it"),
        ("raises", 500, "failed to prepare this request"),
    ],
)
def test_a_preparation_fails_alone_and_one_that_is_only_large_gets_the_slow_lane(server, user, status, words):
    response = server.post("/v1/completions", prompt="a", max_tokens=1, user=f"{user} {LARGE}")
    assert (response.status_code, words in response.text) == (status, True), response.text


def test_a_preparation_is_held_to_its_time_and_ends_when_its_client_leaves(server):
    with harm.sending(server, harm.post("/v1/completions", prompt="a", user=f"spins {LARGE}")):
        quick = fork_at_work(server)
        slow = fork_at_work(server)
        assert not alive(quick)
        assert server.post("/v1/completions", prompt="a", max_tokens=1, user=LARGE).status_code == 200
    wait_until(lambda: not alive(slow), "the fork to end", timeout=20)  # by itself it would run for 30 s


def test_a_request_outlives_the_helper_and_its_forks(launch):
    server = launch({"supervisor.stall_timeout": 2}, fault=MISBEHAVE)
    with ThreadPoolExecutor() as pool:
        response = pool.submit(server.post, "/v1/completions", prompt="a", max_tokens=1, user=f"waits {LARGE}")
        for number in (signal.SIGKILL, signal.SIGSTOP):
            os.kill(fork_at_work(server), number)
            os.kill(psutil.Process(fork_at_work(server)).ppid(), number)
        fork_at_work(server)
        server.trigger("go on")
        assert response.result().status_code == 200
    assert server.incidents("process", "cause") == [("helper", "killed"), ("helper", "stalled")]


def test_clients_that_send_or_read_nothing_are_dropped(launch):
    server = launch({"server.client_timeout": 1, "server.max_queue": 4})
    with harm.connect(server) as silent, harm.connect(server) as half, harm.connect(server) as no_body:
        half.sendall(b"GET /health HTTP/1.1\r\nhost")
        no_body.sendall(harm.head("/generate", 10))
        assert (silent.recv(1), half.recv(1)) == (b"", b"")
        assert b"the body stopped coming" in no_body.recv(1000)
    with harm.stopped_reading(server):
        server.wait_event("request cancelled", 4)
        small_request(server)

    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(server.grpc, options) as channel:
        request = GenerateRequest(prompt="a", max_tokens=4000, ignore_eos=True, logprobs=20)
        unread = InferenceStub(channel).GenerateStream(request)
        assert "the client read nothing" in server.wait_event("request failed")["error"]
        unread.cancel()
    wait_for_refusal(server, "server.client_timeout", 5)


def test_a_client_that_waits_or_reads_slowly_is_not_dropped(launch):
    server = launch({"server.client_timeout": 0.5}, fault=GATE)
    stream = held_stream(server, "a", "http")
    server.wait(lambda: stream.keep_alives, "some seconds to pass")
    release(server)
    assert stream.result().usage == (1, 60)
    assert refusals(server, "server.client_timeout") == 0


@pytest.mark.long
@pytest.mark.parametrize("hard_limit", [1024, 4096])
def test_idle_connections_past_the_limit_on_open_files_stop_neither_probes_nor_recovery(launch, hard_limit):
    server = launch(fault=GATE, forked=False, prefix=["prlimit", f"--nofile=1024:{hard_limit}"])
    stream = held_stream(server, "a", "http")
    with harm.idle_connections(server):
        with harm.sending(server, b"GET /health HTTP/1.1\r\n\r\n") as starts:
            assert b"200 OK" in server.wait(lambda: starts)[0]
        server.kill_shard()
        release(server)
        assert stream.result().usage == (1, 60)
        if hard_limit == 1024:
            wait_for_refusal(server, "server.max_connections")
        else:
            assert server.metric("launcher_http_connections") > 1020
    assert server.incidents("process") == [("shard",)]


def test_with_every_connection_in_use_a_request_is_refused_and_a_probe_is_answered(launch):
    server = launch({"server.max_connections": 2}, fault=GATE)
    stream = held_stream(server, "a", "http")
    # No probe is sent until the second is in, since a probe's connection is in use too.
    with harm.sending(server, harm.post("/v1/completions", prompt="a", stream=True)) as starts:
        assert b"200 OK" in wait_until(lambda: starts)[0]
        with harm.sending(server, harm.post("/v1/completions", prompt="a")) as refused:
            assert b"server.max_connections is 2" in wait_until(lambda: refused)[0]
        with harm.sending(server, b"GET /health HTTP/1.1\r\n\r\n") as probed:
            assert b"200 OK" in wait_until(lambda: probed)[0]
    release(server)
    assert stream.result().usage == (1, 60)


@pytest.mark.long
def test_a_burst_on_both_ports_across_a_kill_gets_only_answers_and_refusals(launch):
    server = launch(fault=GATE)
    held = held_stream(server, "a")
    request = harm.post("/v1/completions", prompt="a", max_tokens=2)
    with grpc.insecure_channel(server.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        calls = [InferenceStub(channel).Generate.future(GenerateRequest(prompt="a", max_tokens=2)) for _ in range(1000)]
        connections = [harm.connect(server) for _ in range(1000)]
        for connection in connections:
            connection.sendall(request)
        server.wait(lambda: refusals(server, "server.max_queue") == 2001 - 1024)
        server.kill_shard()
        release(server)
        statuses = [connection.recv(1000)[9:12] for connection in connections]
        codes = [call.code().name for call in calls]
    for connection in connections:
        connection.close()
    assert set(statuses) <= {b"200", b"429"}
    assert set(codes) <= {"OK", "RESOURCE_EXHAUSTED"}
    assert (statuses.count(b"200") + codes.count("OK"), held.result().usage) == (1023, (1, 60))
