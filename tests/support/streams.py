"""Streams in the background, over either protocol, so that a test can disturb them."""

import json
import threading
from dataclasses import dataclass, field

import httpx

from launcher import ClientError
from tests.support.server import wait_until

# A step of the tiny model takes under a millisecond. With this fault, a test holds a stream still in mid-air.
GATE = """
@around("shard.engine.engine:Engine.step")
def gate(step, engine):
    while (folder / "closed").exists() and any(each.generated_count >= 5 for each in engine.scheduler.running):
        progress().advance()
        time.sleep(0.005)
    return step(engine)
"""


@dataclass
class Answer:
    text: str = ""
    tokens: list = field(default_factory=list)  # ids over gRPC, spellings over HTTP
    finish_reason: str | None = None
    usage: tuple | None = None
    error: str | None = None


class Stream:
    def __init__(self, server, prompt, protocol="grpc", **parameters):
        self.answer = Answer()
        self.keep_alives = 0
        parameters = {"max_tokens": 60, "temperature": 0, "ignore_eos": True, **parameters}
        self._thread = threading.Thread(
            target=getattr(self, f"_{protocol}"), args=(server, prompt, parameters), daemon=True
        )
        self._thread.start()

    def wait_tokens(self, count=1):
        wait_until(lambda: len(self.answer.tokens) >= count or self.done, "tokens")
        assert len(self.answer.tokens) >= count, self.answer
        return self

    @property
    def done(self):
        return not self._thread.is_alive()

    def result(self):
        self._thread.join(200)
        assert self.done
        assert self.answer.finish_reason or self.answer.error
        return self.answer

    def _grpc(self, server, prompt, parameters):
        answer = self.answer
        try:
            for piece in server.client.stream(prompt, **parameters):
                answer.text += piece.text
                answer.tokens += piece.token_ids
                answer.finish_reason = piece.finish_reason
                answer.usage = (piece.prompt_tokens, piece.completion_tokens)
        except ClientError as error:
            answer.error = f"{error.code}: {error}"

    def _http(self, server, prompt, parameters):
        body = {
            "prompt": prompt,
            "stream": True,
            "logprobs": 0,
            "stream_options": {"include_usage": True},
            **parameters,
        }
        try:
            with server.http.stream("POST", f"{server.url}/v1/completions", json=body) as response:
                if response.status_code != 200:
                    self.answer.error = f"{response.status_code}: {response.read().decode()}"
                    return
                self._read_events(response)
        except httpx.TransportError as error:
            self.answer.error = repr(error)

    def _read_events(self, response):
        answer = self.answer
        rest = b""
        for data in response.iter_bytes():
            *events, rest = (rest + data).split(b"\n\n")
            self.keep_alives += sum(event.startswith(b":") for event in events)
            for chunk in (json.loads(event[6:]) for event in events if event.startswith(b"data: {")):
                if "error" in chunk:
                    answer.error = chunk["error"]["message"]
                elif chunk["choices"]:
                    (choice,) = chunk["choices"]
                    answer.text += choice["text"]
                    answer.tokens += choice["logprobs"]["tokens"]
                    answer.finish_reason = choice["finish_reason"]
                else:
                    answer.usage = chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]


def assert_answers(server):
    """A request gets an answer of the full length."""
    answer = Stream(server, "a").result()
    assert answer.usage == (1, 60), answer


def held_stream(server, prompt, protocol="grpc", **parameters):
    """A stream that has some tokens and gets no more until `release`. The server needs the GATE fault."""
    server.trigger("closed")
    return Stream(server, prompt, protocol, **parameters).wait_tokens(1)


def release(server):
    (server.folder / "closed").unlink()


def assert_same_through_a_kill(server, rank=0, prompt="Once"):
    """Of a sampled stream. The server needs the GATE fault."""
    sampled = {"temperature": 1, "seed": 7}
    undisturbed = Stream(server, prompt, **sampled).result()
    stream = held_stream(server, prompt, **sampled)
    server.kill_shard(rank=rank)
    release(server)
    assert stream.result() == undisturbed
    server.wait_restarts(1)
