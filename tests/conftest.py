import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints  # noqa: E402
from tests.support.server import Server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("LAUNCHER_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=12, help="faults to inject in the chaos test, over all its runs")
    parser.addoption("--chaos-seed", type=int, default=1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama whose weights are all random."""
    return checkpoints.make(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def smol():
    return checkpoints.download(checkpoints.SMOL)


@pytest.fixture
def launch(tiny, tmp_path_factory):
    """Starts real servers, on the tiny model unless told otherwise, and checks that they leave nothing behind."""
    servers = []

    def start(settings=None, *, model=tiny, wait=True, **options):
        servers.append(server := Server(model, tmp_path_factory.mktemp("server"), settings, **options))
        return server.wait_ready() if wait else server

    yield start
    for server in servers:
        server.close()
