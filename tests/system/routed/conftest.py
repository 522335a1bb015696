from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.routed.servers import worker_table
from tests.support.server import Server


@pytest.fixture
def route(tmp_path):
    """Starts a server that has these workers. They run in its folder, which is `tmp_path`."""
    with ExitStack() as servers:

        def start(*tables, settings=None, model=None, **options):
            config = tmp_path / "config.toml"
            config.write_text("".join(tables or [worker_table()]))
            return servers.enter_context(Server(model, tmp_path, settings, arguments=[config], forked=True, **options))

        yield start


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)
