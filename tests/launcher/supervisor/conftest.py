from contextlib import ExitStack, closing

import pytest
import structlog
from structlog.testing import capture_logs

from tests.launcher.supervisor.fake_server import FakeServer, make_config


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a `FakeServer`. Other keywords set its attributes. No time has passed when it returns."""
    for name in ("ATEN_CPU_CAPABILITY", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NOTIFY_SOCKET"):
        monkeypatch.delenv(name, raising=False)

    def start(settings=None, workers=(), models=(), **attributes):
        server = FakeServer(make_config(settings, workers, models), tmp_path, log)
        stack.enter_context(closing(server))
        for name, value in attributes.items():
            assert hasattr(server, name)
            setattr(server, name, value)
        server.start()
        return server

    with ExitStack() as stack:
        stack.callback(structlog.reset_defaults)  # a reload sets the level
        log = stack.enter_context(capture_logs())
        yield start


@pytest.fixture
def serve(start):
    """The same, but it returns once the server is ready."""
    return lambda *arguments, **options: start(*arguments, **options).run_until_ready()
