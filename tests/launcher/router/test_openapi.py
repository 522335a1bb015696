"""The OpenAPI document by itself. tests/system/operating/test_openapi.py holds real answers against it."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from pydantic_core import to_json

from launcher.router.api.openapi import routes
from launcher.router.api.openapi.document import document
from launcher.router.api.registry import HTTP_PROTOCOLS
from launcher.router.requests.errors import RequestError
from tests.system.operating.described import operations_in


@pytest.fixture(scope="module")
def described():
    return document()


def without_names(path):
    return re.sub(r"{.*?}", "{}", path)


def test_the_described_routes_are_the_real_ones(router, described):
    real = {
        (method, without_names(route.path))
        for protocol in HTTP_PROTOCOLS
        for route in protocol.routes(router.service).routes
        for method in route.methods
    }
    assert {(each.method, without_names(each.path)) for each in operations_in(described)} == real


def test_a_generated_client_gets_a_name_of_its_own_for_everything(described):
    operations = operations_in(described)
    assert len({each.spec["operationId"] for each in operations}) == len(operations)
    assert {tag for each in operations for tag in each.spec["tags"]} == {tag["name"] for tag in described["tags"]}
    assert [name for name in described["components"]["schemas"] if not name.isalnum()] == []  # as two of one name get


def test_no_schema_has_a_default_or_a_bound_in_pydantics_words(described):
    """pydantic writes `ge` for `minimum` if the bound stands after a validator."""
    assert re.findall(r'"(default|ge|gt|le|lt|min_length|max_length)":', json.dumps(described)) == []


def test_the_routers_start_imports_only_the_route_and_every_router_builds_the_same_bytes(described):
    """The next router goes on with an answer from the byte at which the last one stopped."""
    script = """if True:
        import sys, launcher.router.main
        print(*(name for name in sys.modules if ".api.openapi." in name), flush=True)
        sys.stdout.buffer.write(launcher.router.api.openapi.routes._build())
    """
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert printed.split(b"\n") == [b"launcher.router.api.openapi.routes", to_json(described)]


@pytest.fixture
def ask(router):
    (route,) = routes.PROTOCOL.routes(router.service).routes

    async def ask():
        return json.loads((await route.endpoint()).body)["openapi"]

    return ask


def test_it_is_built_once_while_the_loop_goes_on_and_a_client_that_leaves_harms_no_other(ask, monkeypatch):
    began = threading.Semaphore(0)
    may_end = threading.Event()

    def build():
        began.release()
        assert may_end.wait(60)
        return b'{"openapi":"3.1.0"}'

    async def ask_thrice():
        leaving, staying = [asyncio.create_task(ask()) for _ in range(2)]
        await asyncio.to_thread(began.acquire)
        leaving.cancel()
        await asyncio.wait([leaving])
        may_end.set()
        return [await staying, await ask()]

    monkeypatch.setattr(routes, "_build", build)
    assert asyncio.run(ask_thrice()) == ["3.1.0", "3.1.0"]
    assert not began.acquire(blocking=False)


def test_a_build_that_lacked_memory_is_tried_again(ask, monkeypatch):
    async def ask_twice():
        with pytest.raises(RequestError, match="cannot be built now: MemoryError"):
            await ask()
        return await ask()

    monkeypatch.setattr(routes, "_build", Mock(side_effect=[MemoryError, b'{"openapi":"3.1.0"}']))
    assert asyncio.run(ask_twice()) == "3.1.0"
