"""The forms that `--url` takes, and what is said when something else than a server is there."""

import socket
import threading
from contextlib import contextmanager

import pytest

from launcher.cli.server_http import Refused, ServerHttp, Unreachable
from launcher.cli.usage import UsageError


@pytest.mark.parametrize(
    ("written", "root"),
    [
        ("host:8000", "http://host:8000"),
        (" http://host:8000/ \n", "http://host:8000"),
        ("host:8000/v1/", "http://host:8000"),
        ("host:8000/v1/chat/completions", "http://host:8000"),
        ("HTTPS://host/llm/ui/?x=1#incidents", "https://host/llm"),
        ("host/a/b/status", "http://host/a/b"),
        ("host/v1/ui", "http://host/v1"),
        ("http://ui", "http://ui"),
        ("[::1]:9000/health", "http://[::1]:9000"),
        ("9000", "http://127.0.0.1:9000"),
        (":9000", "http://127.0.0.1:9000"),
    ],
)
def test_a_url_is_taken_as_people_paste_it(written, root):
    assert ServerHttp.at(written, None, None).url == root


def test_asking_for_tls_never_sends_the_key_in_the_clear(tmp_path):
    assert ServerHttp.at("http://host:8000", "key", tmp_path / "cert.pem").url == "https://host:8000"
    assert ServerHttp.at("host", "key", None, tls=True).url == "https://host"


@pytest.mark.parametrize(
    "written", ["", "http://", "file:///etc", "grpc://host", "host:port", "host:99999", "a b", "["]
)
def test_what_is_no_url_is_refused(written):
    with pytest.raises(UsageError, match="is not a server's URL"):
        ServerHttp.at(written, None, None)


@pytest.mark.parametrize(("url", "key"), [("http://me:secret@host", None), ("host", "secret\nmore")])
def test_a_refusal_quotes_no_secret(url, key):
    with pytest.raises(UsageError) as refusal:
        ServerHttp.at(url, key, None)
    assert "secret" not in str(refusal.value)


@contextmanager
def answering(reply):
    """Yields the address of something that gives one connection these bytes."""

    def serve():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("scheme", "reply", "advice"),
    [
        ("http", b"", "if the server has TLS, use https://"),
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "it does not speak TLS; try http://"),
        ("http", b"HTTP/1.1 502 Bad Gateway\r\n\r\n<html>", "a proxy says 502"),
        ("http", b"HTTP/1.1 404 Not Found\r\n\r\n{}", "does not look like shardkeeper: it answers /status with"),
        ("http", b"HTTP/1.1 200 OK\r\n\r\n<html>", "does not look like shardkeeper: its answer is not JSON"),
        ("http", b"HTTP/1.1 200 OK\r\n\r\n[]", "does not look like shardkeeper: its /status is another program's"),
    ],
)
def test_whatever_else_answers_is_named(scheme, reply, advice):
    with answering(reply) as address, pytest.raises(Unreachable, match=advice):
        ServerHttp.at(f"{scheme}://{address}", None, None).status()


@pytest.mark.parametrize(("key", "advice"), [(None, "needs its API key"), ("k", "does not accept this API key")])
def test_a_missing_key_is_told_from_a_wrong_one(key, advice):
    with answering(b"HTTP/1.1 401 Unauthorized\r\n\r\n") as address, pytest.raises(Refused, match=advice):
        ServerHttp.at(address, key, None).status()


def test_a_file_that_holds_no_certificate_is_named(tmp_path):
    (tmp_path / "key.pem").write_text("not one")
    with pytest.raises(UsageError, match=r"key\.pem holds none"):
        ServerHttp.at("127.0.0.1:1", None, tmp_path / "key.pem").status()
