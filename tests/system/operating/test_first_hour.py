"""The commands that a new user tries first, against a real server."""

import http.client
import json
import os
import pty
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from launcher.cli import app
from tests.support.certificates import write_certificate
from tests.support.server import LAUNCHER, forked_command, free_port
from tests.support.streams import GATE, release

SAMPLED = ["--max-tokens", "12", "--temperature", "1", "--seed", "5"]


def launcher(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


class _StripPrefix(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        if "completions" in self.path:
            proxy.bodies.append(json.loads(body))
        upstream = http.client.HTTPConnection(proxy.upstream)
        upstream.request(self.command, self.path.removeprefix("/llm"), body)
        response = upstream.getresponse()
        answer = response.read()
        upstream.close()
        if proxy.is_older and self.path.endswith("/status"):
            answer = json.dumps({name: each for name, each in json.loads(answer).items() if name != "models"}).encode()
        self.send_response(response.status)
        self.end_headers()
        self.wfile.write(answer[: proxy.cuts.pop(0)] if "completions" in self.path and proxy.cuts else answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(plain):
    """It offers only HTTP, under /llm. It keeps the `bodies`, and ends the next answers after `cuts` bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _StripPrefix) as server:
        server.upstream = plain.url.removeprefix("http://")
        server.url = f"127.0.0.1:{server.server_port}/llm"
        server.bodies = []
        server.cuts = []
        server.is_older = False  # whether its status is that of version 0.1
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("form", [[], ["--raw"]])
def test_generate_gives_the_same_behind_a_proxy_that_cuts_its_stream_as_over_grpc(plain, proxy, form):
    expected = launcher("generate", "Once", "--address", plain.grpc, *SAMPLED, *form).stdout
    proxy.cuts = [0, 1500, 1000]
    result = launcher("generate", "Once", "--url", f"{proxy.url}/v1", *SAMPLED, *form)
    assert expected.strip()
    assert (result.exit_code, result.stdout) == (0, expected)
    assert len(proxy.bodies) == 4
    assert 0 < len(proxy.bodies[-1]["resume_token_ids"][0]) < 12


def test_raw_text_may_fill_the_context(plain, proxy):
    context = plain.client.info()["max_context"]
    prompt = plain.post("/detokenize", tokens=plain.client.tokenize("a b " * context)[: context - 30]).json()["prompt"]
    assert launcher("generate", "-", "--raw", "--url", proxy.url, input=prompt).exit_code == 0
    assert proxy.bodies[0]["max_tokens"] == context - len(plain.client.tokenize(prompt)) > 16


def test_chats_commands_never_reach_the_model(proxy):
    lines = ["/help", "/hlep", "one", "/etc is what?", "/retry", "/clear", "/system Be brief."]
    lines += ['"""exit', "", '  two"""', "EXIT", "unheard"]
    result = launcher("chat", "--url", f"http://{proxy.url}/ui", *SAMPLED, input="\n".join(lines))
    assert result.exit_code == 0
    assert "/clear         Forget the conversation." in result.stdout
    assert result.stderr == "error: /hlep is not a command; did you mean /help?\n"
    asked = [[each["content"] for each in body["messages"] if each["role"] != "assistant"] for body in proxy.bodies]
    assert asked == [["one"], ["one", "/etc is what?"], ["one", "/etc is what?"], ["Be brief.", "exit\n\n  two"]]


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(plain):
    our_end, terminal = pty.openpty()
    shown = b""

    def type_after(awaited, text):
        nonlocal shown
        while awaited not in shown:
            shown += os.read(our_end, 4096)
        shown = shown.partition(awaited)[2]
        os.write(our_end, text)

    plain.trigger("closed")
    arguments = [*LAUNCHER, "chat", "--temperature", "0"]
    environment = {**os.environ, "LAUNCHER_URL": plain.url}
    with subprocess.Popen(arguments, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as chat:
        os.close(terminal)
        try:
            type_after(b"Talking with tiny.", b"")
            type_after(b"> ", b"hello\n")
            plain.wait(lambda: plain.metric("launcher_requests_live"))
            chat.send_signal(signal.SIGINT)
            type_after(b"(stopped;", b"")
            type_after(b"> ", b"exit\n")
            assert chat.wait() == 0
        finally:
            chat.kill()
            os.close(our_end)


def test_ctrl_c_ends_a_benchmark_without_waiting_for_its_streams(plain):
    plain.trigger("closed")
    with subprocess.Popen([*LAUNCHER, "bench", "--url", plain.url, "--input-tokens", "4"]) as bench:
        try:
            plain.wait(lambda: plain.metric("launcher_requests_live"))
            bench.send_signal(signal.SIGINT)
            assert bench.wait(60) == 130
        finally:
            bench.kill()


@pytest.mark.parametrize("at_the_url", ["nothing", "an older server"])
def test_with_no_option_the_default_grpc_address_is_tried_after_the_default_url(plain, proxy, capsys, at_the_url):
    """The defaults are moved to the test's own ports."""
    proxy.is_older = True
    generate = typer.main.get_command(app).commands["generate"]
    defaults = {"url": f"127.0.0.1:{free_port()}" if at_the_url == "nothing" else proxy.url, "address": plain.grpc}
    for parameter in generate.params:
        parameter.default = defaults.get(parameter.name, parameter.default)
    assert generate.main(["Once", *SAMPLED], standalone_mode=False) is None
    assert capsys.readouterr().out == launcher("generate", "Once", "--url", plain.url, *SAMPLED).stdout
    assert generate.main(["Once", "--model", "big"], standalone_mode=False) == 2
    assert proxy.bodies == []


def test_a_wrong_port_path_or_model_is_named(plain):
    def failure(*arguments):
        result = launcher(*arguments)
        return result.exit_code, result.stderr

    assert failure("chat", "--url", plain.url, "--model", "big") == (
        2,
        "error: model 'big' is not served here; these are: 'tiny'\n",
    )
    assert "nothing listens there" in failure("chat", "--url", free_port())[1]
    assert "the gRPC port" in failure("status", "--url", plain.grpc)[1]
    assert "must be the server's root_path" in failure("status", "--url", f"{plain.url}/llm")[1]
    assert "it does not speak TLS" in failure("generate", "a", "--url", plain.url, "--tls")[1]


def test_status_lets_a_written_scheme_overrule_a_certificate(plain, tmp_path):
    trust = ["--ca-cert", write_certificate(tmp_path)["server.tls_cert"]]
    assert launcher("status", "--url", plain.url, *trust).exit_code == 0
    assert "it does not speak TLS" in launcher("status", "--url", plain.url.removeprefix("http://"), *trust).stderr


def test_a_reader_that_leaves_causes_no_complaint(plain):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    arguments = [*LAUNCHER, "status", "--json", "--url", plain.url]
    assert subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, env=environment).stderr == b""
    os.close(writer)


def test_status_shows_the_memory_of_shards_and_devices(plain):
    shown = launcher("status", "--url", plain.url).stdout
    assert re.search(rf" {plain.shard()['pid']} +cpu +serving +[\d.]+ [MG]B", shown)
    assert re.search(r"\ncpu +in use +[\d.]+ [MG]B of [\d.]+ GB", shown)


def test_the_ready_line_names_the_status_page(plain):
    assert plain.events("ready")[0]["status_page"] == f"{plain.url}/ui"


def test_check_shows_the_hardware_with_no_config_and_with_a_bad_one():
    alone = forked_command("check")
    assert alone.returncode == 78, "scripts rely on that where the model should come from the environment"
    assert [line.split()[0] for line in alone.stdout.splitlines()[:3]] == ["CPU", "memory", "torch"]
    assert "model.id is required" in alone.stdout

    mistaken = forked_command("check", "--set", "server.prot=1", "--json")
    report = json.loads(mistaken.stdout)
    assert (mistaken.returncode, report["ok"], len(report["problems"])) == (78, False, 2)
    assert report["hardware"]["cpu_cores"] >= 1


def test_check_explains_the_back_ends_in_sentences(tiny, tmp_path):
    on_the_cpu = forked_command("check", tiny, "--set", "shards.device=cpu").stdout
    assert "kernels do the arithmetic; if they fail, the server falls back to sdpa and then reference" in on_the_cpu
    assert "flash" not in on_the_cpu

    card = {"uuid": "GPU-0", "compute_capability": "7.5", "memory_total": 16 * 10**9}
    (tmp_path / "t4.json").write_text(json.dumps({"gpus": [card], "torch_cuda": "12.6", "driver_version": "580.1"}))
    on_a_t4 = forked_command("check", tiny, "--hardware", tmp_path / "t4.json").stdout
    assert "flash is not used, because it needs compute capability 8.0, found 7.5" in on_a_t4


@pytest.mark.long
def test_an_answer_over_https_goes_on_through_the_routers_death(launch, tmp_path):
    tls = write_certificate(tmp_path)
    server = launch({**tls, "server.api_key": "secret"}, fault=GATE, wait=False, forked=True)
    server.wait_event("ready")
    url = server.url.replace("http:", "https:")
    access = ["--url", url, "--ca-cert", tls["server.tls_cert"], "--api-key", "secret"]
    assert "--ca-cert names one to trust" in launcher("status", "--url", url).stderr
    assert "use https://" in launcher("status", "--url", server.url).stderr
    assert launcher("bench", *access, "--rounds", 1, "--input-tokens", 4, "--output-tokens", 4).exit_code == 0
    expected = launcher("generate", "Once", *access, *SAMPLED).stdout
    router = json.loads(launcher("status", *access, "--json").stdout)["router_pid"]

    server.trigger("closed")
    arguments = [*LAUNCHER, "generate", "Once", *map(str, access), *SAMPLED]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as generate:
        start = generate.stdout.read1()
        os.kill(router, signal.SIGKILL)
        release(server)
        assert (start + generate.stdout.read()).decode() == expected
    assert generate.returncode == 0
