"""The API key, TLS, and what must never reach a log."""

import json
import os
import signal
import ssl

import grpc
import httpx
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from launcher import Client, ClientError
from launcher.errors import StartError
from tests.support.certificates import write_certificate
from tests.support.local import config
from tests.support.server import Server, command

KEY = "sk-correct-horse"
PRIVATE_TEXT = "xylophone"
CRASH_WHEN_TRIGGERED = """
@around("shard.engine.engine:Engine.step")
def step(step, engine):
    return crash(signal.SIGSEGV) if triggered() else step(engine)
"""


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    """It is not forked, so /proc tells the truth about its children's variables."""
    variables = {"LAUNCHER_SERVER__API_KEY": KEY}
    with Server(tiny, tmp_path_factory.mktemp("guarded"), env=variables, fault=CRASH_WHEN_TRIGGERED) as server:
        yield server.wait_ready()


def test_the_key_guards_all_of_http_but_the_probes(guarded):
    for route in ("/livez", "/health", "/metrics"):
        assert guarded.get(route).status_code == 200
    for authorization in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY):
        for route in ("/status", "/v1/models", "/info", "/health/../status", "/nowhere"):
            assert guarded.get(route, headers={"authorization": authorization}).status_code == 401
    sdk = openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="wrong")
    with pytest.raises(openai.AuthenticationError):
        sdk.completions.create(model="tgi", prompt="a")
    assert "set LAUNCHER_API_KEY" in command("status", "--url", guarded.url).stderr
    assert KEY not in guarded.log_path.read_text()


def test_the_key_guards_all_of_grpc_but_the_health_check(guarded):
    client = guarded.client
    for call in (client.status, lambda: client.generate("a"), lambda: list(client.stream("a"))):
        with pytest.raises(ClientError) as caught:
            call()
        assert caught.value.code == "UNAUTHENTICATED"
    with grpc.insecure_channel(guarded.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


def test_neither_a_key_nor_a_prompt_reaches_the_log_the_status_or_a_child(guarded):
    guarded.trigger()
    sdk = openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=KEY)
    assert sdk.completions.create(model="tgi", prompt=PRIVATE_TEXT, stop=PRIVATE_TEXT).choices
    broken_schema = {"response_format": {"type": "json", "value": {"$ref": PRIVATE_TEXT}}}
    with pytest.raises(openai.BadRequestError, match=PRIVATE_TEXT):
        sdk.completions.create(model="tgi", prompt=PRIVATE_TEXT, extra_body=broken_schema)

    status = command("status", "--url", guarded.url, "--json", env={**os.environ, "LAUNCHER_API_KEY": KEY}).stdout
    assert json.loads(status)["incidents"][0]["cause"] == "segfault"
    children = [process for process in guarded.processes() if process.pid != guarded.process.pid]
    assert children
    shown_by_children = repr([(child.arguments, child.variables) for child in children])
    for shown in (status, guarded.log_path.read_text(), shown_by_children):
        for secret in (KEY, PRIVATE_TEXT):
            assert secret not in shown


def test_tgis_variable_gives_the_key_and_reaches_no_child(launch, tiny):
    server = launch(model=None, env={"MODEL_ID": str(tiny), "API_KEY": KEY})
    assert server.get("/info").status_code == 401
    assert server.get("/info", headers={"authorization": f"Bearer {KEY}"}).status_code == 200
    holders = [process.pid for process in server.processes() if KEY in repr(process.variables)]
    assert holders == [server.process.pid]


def assert_serves_over_tls(server, certificate, key):
    url = server.url.replace("http", "https")
    trusted = ssl.create_default_context(cafile=certificate)
    response = httpx.get(f"{url}/v1/models", verify=trusted, headers={"authorization": f"Bearer {key}"})
    assert response.status_code == 200
    with Client(server.grpc, api_key=key, tls=certificate) as client:
        assert client.generate("a", max_tokens=1).completion_tokens == 1


def test_tls_and_key_rotate_on_a_reload(launch, tmp_path):
    certificate = tmp_path / "cert.pem"
    key_file = tmp_path / "key"
    key_file.write_text(f"{KEY}\r\n")
    server = launch({**write_certificate(tmp_path), "server.api_key_file": key_file}, wait=False, forked=True)
    server.wait_event("ready")
    assert_serves_over_tls(server, certificate, KEY)
    with pytest.raises(httpx.TransportError):
        server.get("/health")  # without TLS

    write_certificate(tmp_path)
    key_file.write_text("another")
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reloaded")
    assert_serves_over_tls(server, certificate, "another")
    with Client(server.grpc, api_key=KEY, tls=certificate) as client, pytest.raises(ClientError, match="API key"):
        client.info()

    access = ["--address", server.grpc, "--ca-cert", certificate, "--api-key=another"]
    assert command("generate", "hi", "--max-tokens=1", *access).returncode == 0


def test_bad_credentials_are_explained(tmp_path):
    good = write_certificate(tmp_path / "good")
    other = write_certificate(tmp_path / "other")
    locked = write_certificate(tmp_path / "locked", passphrase=b"open sesame")
    empty = tmp_path / "empty"
    empty.touch()
    for settings, message in [
        ({"server.tls_cert": good["server.tls_cert"]}, "needs both"),
        (good | {"server.tls_key": other["server.tls_key"]}, "the key is another certificate's"),
        (good | {"server.tls_cert": empty}, "should be PEM files"),
        (locked, "has a passphrase"),
        ({"server.api_key_file": empty}, "should hold one key"),
        ({"server.api_key_file": tmp_path / "absent"}, "No such file"),
        ({"server.api_key": f"{KEY}\x07"}, "server.api_key"),
    ]:
        with pytest.raises(StartError, match=message) as caught:
            config("a/b", {name: str(value) for name, value in settings.items()})
        assert KEY not in str(caught.value)
