"""What one router carries: python -m benchmarks.router [REPLICAS ...]

It runs the real router, with its journal and the real encrypted link, between simulated shards and streaming HTTP
clients. The shards and the clients share one other process, so that the router has a core to itself.
"""

import asyncio
import json
import logging
import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import NamedTuple

import uvloop
import zmq
from zmq.utils import z85

from benchmarks.serving import DEFAULT_MODEL
from launcher.router.api.http.server import HttpServer
from launcher.router.replicas.link import ZmqLink
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import InferenceService
from launcher.supervisor.connections import HeldConnections
from launcher.supervisor.processes.memory_file import MemoryFile
from shard.engine.router_socket import RouterSocket, listen_for
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Destination, Intake, Plan, RemoteAccess, Route, RouterResources, View
from shard_proto.v1.engine_pb2 import Command, StepOutput
from shard_proto.v1.inference_pb2 import Status
from tests.support import checkpoints, local

_DEFAULT_REPLICA_COUNTS = (8, 32, 64, 128)
_STREAMS_PER_REPLICA = 8
_STEPS_PER_SECOND = 30
_ANSWER_TOKENS = 256
_LENGTH_STRIDE = 37  # it shares no factor with _ANSWER_TOKENS, so its multiples spread over all lengths
_FIRST_TOKEN_ID = 1000  # past the special tokens and the single bytes
_PREFIX_CACHE_TOKENS = 100_000

_CONNECTIONS = 10_000
_CONNECT_SECONDS = 1.0
_WARM_UP_SECONDS = 4.0
_MEASURED_SECONDS = 10.0

_LAST_HTTP_CHUNK = b"\r\n0\r\n\r\n"


@dataclass
class _SimulatedRequest:
    attempt: int
    max_tokens: int
    position: int = 0


class _SimulatedShard:
    """Gives each request one token in every step, at a fixed rate of steps."""

    def __init__(self, router_socket: RouterSocket) -> None:
        self._socket = router_socket.socket
        self._router = b""  # its identity on the socket, which its messages bring
        self._requests: dict[int, _SimulatedRequest] = {}

    async def run(self) -> None:
        next_step = time.monotonic()
        while True:
            next_step += 1 / _STEPS_PER_SECOND
            await asyncio.sleep(next_step - time.monotonic())
            self._receive()
            output = self._step()
            if output.tokens:
                self._socket.send_multipart([self._router, output.SerializeToString()])

    def _receive(self) -> None:
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN:
            self._router, message = self._socket.recv_multipart()
            command = Command.FromString(message)
            if command.roll_call:
                answer = StepOutput(roll_call={"requests": self._requests})
                self._socket.send_multipart([self._router, answer.SerializeToString()])
            submit = command.submit
            if submit.request:
                self._requests[submit.request] = _SimulatedRequest(submit.attempt, submit.sampling.max_tokens)

    def _step(self) -> StepOutput:
        output = StepOutput(running=len(self._requests))
        for request_id, request in list(self._requests.items()):
            token = output.tokens.add(
                request=request_id,
                attempt=request.attempt,
                position=request.position,
                id=_FIRST_TOKEN_ID + request.position,
            )
            request.position += 1
            if request.position == request.max_tokens:
                token.finish_reason = "length"
                del self._requests[request_id]
        return output


class _Clients:
    """HTTP clients that only count their tokens. They parse nothing, so that they cost less than the router does."""

    def __init__(self, port: int) -> None:
        self._port = port
        self.tokens_received = 0

    async def stream_forever(self, index: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        # The first answers differ in length, so that the requests do not all end at once.
        max_tokens = 1 + index * _LENGTH_STRIDE % _ANSWER_TOKENS
        while True:
            writer.write(_chat_request(max_tokens))
            await self._read_answer(reader)
            max_tokens = _ANSWER_TOKENS

    async def _read_answer(self, reader: asyncio.StreamReader) -> None:
        while True:
            data = await reader.read(1 << 16)
            if not data or b'"error"' in data:
                raise RuntimeError(f"the router refused: {data!r}")
            self.tokens_received += data.count(b'"delta":{"content"')
            if data.endswith(_LAST_HTTP_CHUNK):
                return


def _chat_request(max_tokens: int) -> bytes:
    messages = [{"role": "user", "content": "word " * 100}]
    body = json.dumps({"messages": messages, "stream": True, "max_tokens": max_tokens})
    return f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


async def _simulate(replicas: int, router_key: bytes, port: int, pipe: Connection) -> None:
    """Sends the routes, waits for a go-ahead, and sends the count of tokens before and after the measured time."""
    access = RemoteAccess(host="127.0.0.1", router_key=router_key, timeout=60)
    router_sockets = [listen_for(access) for _ in range(replicas)]
    pipe.send([router_socket.route.SerializeToString() for router_socket in router_sockets])
    pipe.recv()

    clients = _Clients(port)
    async with asyncio.TaskGroup() as tasks:
        for router_socket in router_sockets:
            tasks.create_task(_SimulatedShard(router_socket).run())
        for index in range(replicas * _STREAMS_PER_REPLICA):
            tasks.create_task(clients.stream_forever(index))
        for seconds in (_WARM_UP_SECONDS, _MEASURED_SECONDS):
            await asyncio.sleep(seconds)
            pipe.send(clients.tokens_received)
        os._exit(0)  # an orderly exit would wait for the sockets to drain


def _run_simulation(replicas: int, router_key: bytes, port: int, pipe: Connection) -> None:
    uvloop.run(_simulate(replicas, router_key, port, pipe))


def _start_simulation(replicas: int, router_key: bytes, port: int) -> Connection:
    """Starts the process of shards and clients, and returns the pipe to it."""
    pipe, their_end = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    spawning.Process(target=_run_simulation, args=(replicas, router_key, port, their_end), daemon=True).start()
    their_end.close()
    return pipe


def _ready_view(serialized_routes: list[bytes], generation: int) -> View:
    """What a supervisor would tell the router once all replicas serve."""
    routes = [Route.FromString(serialized) for serialized in serialized_routes]
    for index, route in enumerate(routes):
        route.replica.index = index
        route.replica.generation = generation
        route.prefix_tokens = _PREFIX_CACHE_TOKENS
    return View(
        status=Status(state="ready", generation=generation),
        routes=routes,
        intake=Intake(serial=1, destinations=[Destination(generation=generation, is_open=True)]),
        generations=[generation],
        has_served=True,
    )


class _Reading(NamedTuple):
    tokens: int
    cpu_seconds: float
    seconds: float


async def _next_reading(pipe: Connection) -> _Reading:
    tokens = await asyncio.to_thread(pipe.recv)
    return _Reading(tokens, time.process_time(), time.monotonic())


def _report(replicas: int, before: _Reading, after: _Reading) -> None:
    tokens = after.tokens - before.tokens
    cpu_seconds = after.cpu_seconds - before.cpu_seconds
    seconds = after.seconds - before.seconds
    offered = replicas * _STREAMS_PER_REPLICA * _STEPS_PER_SECOND
    print(
        f"{replicas} replicas offer {offered:,} tokens/s; clients get {tokens / seconds:,.0f}, "
        f"for {cpu_seconds / seconds:.0%} of a core ({cpu_seconds / tokens * 1e6:.0f} us a token)"
    )


async def _serve_http(service: InferenceService, listener: socket.socket, resources: RouterResources) -> None:
    """Also does the supervisor's part, which is only to accept each connection."""
    loop = asyncio.get_running_loop()
    reactor = SimpleNamespace(watch=loop.add_reader, unwatch=loop.remove_reader)
    held = HeldConnections(reactor, listener, _CONNECTIONS)
    server = HttpServer(service, held.open_handover(), resources, certificate=None)
    held.poll()
    await server.start(Progress())
    while True:
        await asyncio.sleep(1)
        held.poll()
        service.sweep(1)
        server.sweep()


async def _measure(plan: Plan, replicas: int) -> None:
    secret = os.urandom(32)
    router_key = zmq.curve_public(z85.encode(secret))
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    _, port = listener.getsockname()
    pipe = _start_simulation(replicas, router_key, port)

    config = local.config("a/b", {"server.max_queue": 100_000})
    resources = RouterResources(journal_file=MemoryFile.create("journal").path, max_http_connections=_CONNECTIONS)
    service = InferenceService(config, resources, Progress(), lambda _: None, partial(ZmqLink, secret=secret))
    service.update(_ready_view(pipe.recv(), plan.generation))
    service.gate.add(ServedModel(plan))
    http_server = asyncio.create_task(_serve_http(service, listener, resources))
    await asyncio.sleep(_CONNECT_SECONDS)

    pipe.send("go")
    before = await _next_reading(pipe)
    after = await _next_reading(pipe)
    _report(replicas, before, after)

    http_server.cancel()
    service.update(View())  # closes the links


def main(arguments: list[str]) -> None:
    replica_counts = [int(argument) for argument in arguments]
    plan = local.preflight(checkpoints.download(DEFAULT_MODEL)).plan
    plan.generation = 1
    logging.disable()  # each round ends by failing its requests
    for replicas in replica_counts or _DEFAULT_REPLICA_COUNTS:
        uvloop.new_event_loop().run_until_complete(_measure(plan, replicas))


if __name__ == "__main__":
    main(sys.argv[1:])
