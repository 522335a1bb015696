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
from tests.support.server import command

KEY, PRIVATE = "sk-correct-horse", "xylophone"


def test_the_key_guards_all_but_probes_and_is_kept_secret(launch):
    server = launch(
        env={"LAUNCHER_SERVER__API_KEY": KEY},
        fault="""
        @around("shard.engine.engine:Engine.step")
        def step(step, engine):
            return crash(signal.SIGSEGV) if triggered() else step(engine)
    """,
    )
    for route in ("/livez", "/health", "/metrics"):
        assert server.get(route).status_code == 200
    for given in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", KEY):
        for route in ("/status", "/v1/models", "/info", "/health/../status", "/nowhere"):
            assert server.get(route, headers={"authorization": given}).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").completions.create(model="tgi", prompt="a")
    for call in (server.client.status, lambda: server.client.generate("a"), lambda: list(server.client.stream("a"))):
        with pytest.raises(ClientError) as caught:
            call()
        assert caught.value.code == "UNAUTHENTICATED"
    with grpc.insecure_channel(server.grpc) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    assert "set LAUNCHER_API_KEY" in command("status", "--url", server.url).stderr

    server.trigger()
    sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
    assert sdk.completions.create(model="tgi", prompt=PRIVATE, stop=PRIVATE).choices
    with pytest.raises(openai.BadRequestError, match=PRIVATE):
        sdk.completions.create(
            model="tgi", prompt=PRIVATE, extra_body={"response_format": {"type": "json", "value": {"$ref": PRIVATE}}}
        )
    status = command("status", "--url", server.url, "--json", env={**os.environ, "LAUNCHER_API_KEY": KEY}).stdout
    assert json.loads(status)["incidents"][0]["cause"] == "segfault"
    children = [each for each in server.processes() if each.pid != server.process.pid]
    shown = status + server.log_path.read_text() + repr([(each.arguments, each.variables) for each in children])
    assert KEY not in shown
    assert PRIVATE not in shown


def test_tgis_variable_for_the_key_reaches_no_child(launch, tiny):
    server = launch(model=None, env={"MODEL_ID": str(tiny), "API_KEY": KEY})
    assert server.get("/info").status_code == 401
    assert [each.pid for each in server.processes() if KEY in repr(each.variables)] == [server.process.pid]


def test_tls_and_key_rotate_on_a_reload(launch, tmp_path):
    (key_file := tmp_path / "key").write_text(f"{KEY}\r\n")
    server = launch({**write_certificate(tmp_path), "server.api_key_file": key_file}, wait=False)
    server.wait_event("ready")
    url, certificate = server.url.replace("http", "https"), tmp_path / "cert.pem"

    def assert_serves(key):
        trusted = ssl.create_default_context(cafile=certificate)
        assert (
            httpx.get(f"{url}/v1/models", verify=trusted, headers={"authorization": f"Bearer {key}"}).status_code == 200
        )
        with Client(server.grpc, api_key=key, tls=certificate) as client:
            assert client.generate("a", max_tokens=1).completion_tokens == 1

    assert_serves(KEY)
    with pytest.raises(httpx.TransportError):
        server.get("/health")
    write_certificate(tmp_path)
    key_file.write_text("another")
    server.process.send_signal(signal.SIGHUP)
    server.wait_event("reloaded")
    assert_serves("another")
    with Client(server.grpc, api_key=KEY, tls=certificate) as client, pytest.raises(ClientError, match="API key"):
        client.info()
    assert (
        command(
            "generate", "hi", "--max-tokens=1", "--address", server.grpc, "--ca-cert", certificate, "--api-key=another"
        ).returncode
        == 0
    )


def test_bad_credentials_are_explained(tmp_path):
    good, other, locked = (write_certificate(tmp_path / name, name.encode() * (name == "c")) for name in "abc")
    (empty := tmp_path / "empty").touch()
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
