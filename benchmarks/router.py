"""What one router carries: python -m benchmarks.router [REPLICAS ...]

The real router and the real encrypted link, between simulated shards and streaming HTTP clients. Those two share one
other process, so that the router has a core to itself.
"""

import asyncio
import json
import logging
import multiprocessing
import os
import socket
import sys
import time
from functools import partial
from multiprocessing.connection import Connection

import uvloop
import zmq
from zmq.utils import z85

from launcher.router.api.http import HttpServer
from launcher.router.replicas.link import new_link
from launcher.router.requests.served_model import ServedModel
from launcher.router.service import InferenceService
from shard.engine.router_socket import Listener, listen_for
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Intake, Plan, RemoteAccess, Route, View
from shard_proto.v1.engine_pb2 import Command, StepOutput
from shard_proto.v1.inference_pb2 import Status
from tests.support import checkpoints, local

_STREAMS_PER_REPLICA = 8
_STEPS_PER_SECOND = 30
_TOKENS = 256
_WARM_UP, _MEASURED = 4.0, 10.0


async def _simulate(listener: Listener) -> None:
    """Gives each request one token per step, as long as the router keeps up."""
    live: dict[int, list[int]] = {}
    due, router = time.monotonic(), b""
    while True:
        await asyncio.sleep((due := due + 1 / _STEPS_PER_SECOND) - time.monotonic())
        while listener.socket.get(zmq.EVENTS) & zmq.POLLIN:
            router, message = listener.socket.recv_multipart()
            if (submit := Command.FromString(message).submit).request:
                live[submit.request] = [submit.attempt, 0, submit.sampling.max_tokens]
        output = StepOutput(running=len(live))
        for request, state in list(live.items()):
            attempt, position, limit = state
            token = output.tokens.add(request=request, attempt=attempt, position=position, id=1000 + position)
            state[1] += 1
            if state[1] == limit:
                token.finish_reason = "length"
                del live[request]
        if output.tokens:
            listener.socket.send_multipart([router, output.SerializeToString()])


async def _stream(port: int, first_length: int, received: list[int]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    length = first_length  # so that the requests do not all end at once
    while True:
        body = json.dumps(
            {"messages": [{"role": "user", "content": "word " * 100}], "stream": True, "max_tokens": length}
        )
        writer.write(
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        data, length = b"", _TOKENS
        while not data.endswith(b"\r\n0\r\n\r\n"):
            if not (data := await reader.read(1 << 16)) or b'"error"' in data:
                raise RuntimeError(f"the router refused: {data!r}")
            received[0] += data.count(b'"delta":{"content"')


def _surroundings(replicas: int, router_key: bytes, port: int, pipe: Connection) -> None:
    async def run() -> None:
        listeners = [
            listen_for(RemoteAccess(host="127.0.0.1", router_key=router_key, timeout=60)) for _ in range(replicas)
        ]
        pipe.send([each.route.SerializeToString() for each in listeners])
        pipe.recv()
        received, streams = [0], replicas * _STREAMS_PER_REPLICA
        async with asyncio.TaskGroup() as tasks:
            for work in [
                *map(_simulate, listeners),
                *(_stream(port, 1 + n * 37 % _TOKENS, received) for n in range(streams)),
            ]:
                tasks.create_task(work)
            for seconds in (_WARM_UP, _MEASURED):
                await asyncio.sleep(seconds)
                pipe.send(received[0])
            os._exit(0)

    uvloop.run(run())


async def _measure(plan: Plan, replicas: int) -> None:
    secret, listening = os.urandom(32), socket.create_server(("127.0.0.1", 0), backlog=4096)
    service = InferenceService(
        local.config("a/b", {"server.max_queue": 100_000}), Progress(), lambda _: None, partial(new_link, secret=secret)
    )
    ours, theirs = multiprocessing.Pipe()
    arguments = replicas, zmq.curve_public(z85.encode(secret)), listening.getsockname()[1], theirs
    multiprocessing.get_context("spawn").Process(target=_surroundings, args=arguments, daemon=True).start()
    theirs.close()
    routes = list(map(Route.FromString, ours.recv()))
    for index, route in enumerate(routes):
        route.replica.index, route.prefix_tokens, route.replica.generation = index, 100_000, plan.generation
    status, intake = Status(state="ready", generation=plan.generation), Intake(generation=plan.generation)
    service.update(View(status=status, routes=routes, intake=intake, generations=[plan.generation], has_served=True))
    service.generations.add(ServedModel(plan))
    serving = asyncio.create_task(HttpServer(service, listening, None).run_until_stopped())
    await asyncio.sleep(1)
    ours.send(None)
    before, after = [(await asyncio.to_thread(ours.recv), time.process_time(), time.monotonic()) for _ in range(2)]
    tokens, cpu, seconds = (end - start for start, end in zip(before, after, strict=True))
    offered = replicas * _STREAMS_PER_REPLICA * _STEPS_PER_SECOND
    print(
        f"{replicas} replicas offer {offered:,} tokens/s; clients get {tokens / seconds:,.0f}, "
        f"for {cpu / seconds:.0%} of a core ({cpu / tokens * 1e6:.0f} us a token)"
    )
    serving.cancel()
    service.update(View())


def main(counts: list[int]) -> None:
    plan = local.preflight(checkpoints.download(checkpoints.SMOL)).plan
    plan.generation = 1
    logging.disable()  # each round ends by failing its requests
    for replicas in counts:
        uvloop.new_event_loop().run_until_complete(_measure(plan, replicas))


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [8, 32, 64, 128])
