"""A peer that resets a new connection, on the event loop that the router really has."""

import asyncio
import socket
import struct

import pytest
import uvloop

from launcher.images import sources
from launcher.images.decode import ImageError
from launcher.router.forwarding.address import Address
from launcher.router.forwarding.attempt import Attempt, Broken, Unreachable

LINGER_NOT_AT_ALL = struct.pack("ii", 1, 0)


def reset_next_connection(listener):
    connection, _ = listener.accept()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, LINGER_NOT_AT_ALL)
    connection.close()


def after_turns(count, action):
    if count:
        asyncio.get_running_loop().call_soon(after_turns, count - 1, action)
    else:
        action()


def run_against_a_reset(ask, turns):
    """Gives `ask` a URL whose connection is reset so many turns of the loop after it was made."""

    async def run(listener):
        def on_connection():
            loop.remove_reader(listener)
            after_turns(turns, lambda: reset_next_connection(listener))

        loop = asyncio.get_running_loop()
        loop.add_reader(listener, on_connection)
        await ask(f"http://127.0.0.1:{listener.getsockname()[1]}")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvloop.run(run(listener))


@pytest.mark.parametrize("turns", range(8))
def test_a_request_for_a_worker_can_be_tried_again(turns):
    async def ask(url):
        attempt = Attempt(Address(url))
        try:
            await attempt.send("GET", "/", [(b"host", b"worker")], b"")
        finally:
            await attempt.close()

    with pytest.raises((Unreachable, Broken)):
        run_against_a_reset(ask, turns)


@pytest.mark.parametrize("turns", range(8))
def test_an_image_is_refused_with_a_reason(turns):
    with pytest.raises(ImageError, match="cannot be fetched"):
        run_against_a_reset(lambda url: sources.fetch(url, [url.removeprefix("http://")], 100), turns)
