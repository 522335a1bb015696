"""Clients that have harmed their neighbours. The tests, the soak and a benchmark all send these.

Each is a context manager, and all but `busy_cores` take a server.
Inside the block the harm is under way, and leaving it hangs up.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

GRAMMAR_BOMB = "((a{1000}){1000}){1000}"
_MEGABYTE = 1 << 20


def connect(server, receive_buffer=None):
    address = urlsplit(server.url)
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(90)
    connection.connect((address.hostname, address.port))
    return connection


def head(route, length):
    return f"POST {route} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n".encode()


def post(route, **body):
    """The bytes of a request."""
    data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    return head(route, len(data)) + data


@contextmanager
def sending(server, data, *, times=1, reads=True, receive_buffer=None):
    """Sends the same bytes on several connections. Gives a list that gets the start of each response."""
    starts = []

    def talk(connection):
        with suppress(OSError):
            connection.sendall(data)
        with suppress(OSError):
            if reads:
                starts.append(connection.recv(1 << 16))
                while connection.recv(_MEGABYTE):
                    pass

    with ExitStack() as stack:
        for _ in range(times):
            connection = stack.enter_context(connect(server, receive_buffer))
            if data:
                thread = threading.Thread(target=talk, args=(connection,), daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.callback(_hang_up, connection)
        yield starts


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _context(server):
    return server.client.info()["max_context"]


def endless_character(server):
    """Every token is the first byte of a character that never comes."""
    lone_byte = server.client.tokenize("\u2a0c")[0]
    asked = {"max_tokens": _context(server) - 100, "n": 32, "temperature": 0, "logit_bias": {lone_byte: 100}}
    return sending(server, post("/v1/completions", prompt="a", **asked))


@cache
def _many_calls():
    message = {"role": "assistant", "tool_calls": [{"function": {"name": ""}}] * 128}
    return post("/v1/chat/completions", messages=[message] * 2500)


def many_tool_calls(server):
    return sending(server, _many_calls(), times=6)


def grammar_bomb(server):
    return sending(server, post("/v1/completions", prompt="a", n=8, response_format=_regex(GRAMMAR_BOMB)))


def _regex(pattern):
    return {"type": "regex", "regex": pattern}


def every_slot(server):
    return sending(
        server, post("/v1/completions", prompt="a", n=64, max_tokens=_context(server) - 100, ignore_eos=True)
    )


def scored_prompt(server):
    prompt = [100 + index % 700 for index in range(_context(server) - 100)]
    return sending(server, post("/v1/completions", prompt=prompt, echo=True, logprobs=20, max_tokens=1))


def many_logprobs(server):
    asked = {"n": 32, "max_tokens": _context(server) - 100, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return sending(server, post("/v1/chat/completions", messages=[{"role": "user", "content": "a"}], **asked))


def stopped_reading(server):
    asked = {"n": 4, "max_tokens": _context(server) - 100, "ignore_eos": True, "logprobs": 20, "stream": True}
    return sending(server, post("/v1/completions", prompt="a", **asked), reads=False, receive_buffer=1024)


def half_a_header(server):
    return sending(server, b"GET /health HTTP/1.1\r\nhost: a", times=20)


def idle_connections(server):
    return sending(server, b"", times=1020)


def huge_header(server):
    return sending(server, b"GET /health HTTP/1.1\r\nx: " + b"a" * (64 * _MEGABYTE) + b"\r\n\r\n")


def unfinished_bodies(server):
    return sending(server, head("/v1/completions", 16_000_000) + b" " * 15_999_000, times=60)


def emoji_to_tokenize(server):
    """As much as the context allows, up to 4 MB."""
    return sending(server, post("/tokenize", inputs="🎈" * min(1_000_000, 127 * _context(server))))


def pipelined_flood(server):
    return sending(server, b"GET /status HTTP/1.1\r\nhost: a\r\n\r\n" * 100_000, reads=False)


@contextmanager
def busy_cores():
    """One busy process for each core."""
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            hog = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True)
            )
            stack.callback(hog.kill)
        yield


ALL = (
    endless_character,
    many_tool_calls,
    grammar_bomb,
    every_slot,
    scored_prompt,
    many_logprobs,
    stopped_reading,
    half_a_header,
    idle_connections,
    huge_header,
    unfinished_bodies,
    emoji_to_tokenize,
    pipelined_flood,
)
