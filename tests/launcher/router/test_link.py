"""The link between a router and a replica on another machine, over real TCP."""

import asyncio
import os

import pytest
import zmq
from zmq.utils import z85

from launcher.router.replicas import link
from launcher.router.replicas.link import LinkCallbacks, ZmqLink
from shard.engine.router_socket import listen_for
from shard_proto.v1.control_pb2 import RemoteAccess, Route
from shard_proto.v1.engine_pb2 import Command, Sampling, StepOutput, Submit

SECRET, PRIVATE = os.urandom(32), "a private grammar"


@pytest.fixture
def shard(monkeypatch):
    monkeypatch.setattr(link, "_WAIT_FOR_SUPERVISOR_SECONDS", 0.01)
    listener = listen_for(RemoteAccess(host="127.0.0.1", router_key=zmq.curve_public(z85.encode(SECRET)), timeout=60))
    yield listener
    listener.guard.stop()
    listener.socket.context.destroy(linger=0)


def open_link(route, secret=SECRET, timeout=60):
    events = asyncio.Queue()
    callbacks = (lambda name=name: events.put_nowait(name) for name in ("up", "down", "unreachable"))
    (opened := ZmqLink(route, LinkCallbacks(events.put_nowait, *callbacks), timeout, secret)).open()
    return opened, lambda: asyncio.wait_for(events.get(), 30)


def test_it_is_encrypted_and_a_break_is_never_hidden(shard):
    wire, writers = bytearray(), []

    async def tap(reader, writer):
        async def copy(source, sink):
            while data := await source.read(4096):
                wire.extend(data)
                sink.write(data)

        far_reader, far_writer = await asyncio.open_connection(*shard.route.endpoint.removeprefix("tcp://").split(":"))
        writers.extend([writer, far_writer])
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

    async def run():
        tapping = await asyncio.start_server(tap, "127.0.0.1", 0)
        port = tapping.sockets[0].getsockname()[1]
        opened, event = open_link(Route(endpoint=f"tcp://127.0.0.1:{port}", key=shard.route.key))
        identities = []
        for is_last in (False, True):
            assert await event() == "up"
            if is_last:
                tapping.close()  # or the link would connect once more while the loop ends
            opened.send(command := Command(submit=Submit(sampling=Sampling(grammar=PRIVATE))))
            identity, message = await asyncio.to_thread(shard.socket.recv_multipart)
            shard.socket.send_multipart([identity, StepOutput(running=3).SerializeToString()])
            assert (Command.FromString(message), await event()) == (command, StepOutput(running=3))
            identities.append(identity)
            for writer in writers:
                writer.close()
            assert await event() == "down"
        opened.close()
        assert identities[0] < identities[1]

    asyncio.run(run())
    assert wire
    assert PRIVATE.encode() not in wire


@pytest.mark.parametrize("wrong", ["router", "shard", "port"])
def test_it_never_comes_up_with_the_wrong_peer(shard, wrong):
    async def run():
        route = Route(
            endpoint=shard.route.endpoint, key=zmq.curve_keypair()[0] if wrong == "shard" else shard.route.key
        )
        if wrong == "port":
            shard.socket.unbind(route.endpoint)
            shard.socket.poll(100)
        opened, event = open_link(route, os.urandom(32) if wrong == "router" else SECRET, timeout=0.2)
        opened.send(Command(cancel=1))
        assert await event() == "unreachable"
        opened.close()

    asyncio.run(run())
    assert not shard.socket.poll(0)
