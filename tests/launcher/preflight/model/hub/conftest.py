"""Downloads from a mock hub, in this process."""

import logging
import ssl
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from launcher.config.schema import ModelConfig
from launcher.errors import StartError
from launcher.preflight.model.locate import locate
from shard_proto.progress import Progress
from tests.support.hub import MODEL, MockHub, files_in


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub"


@pytest.fixture
def hub(tiny, cache, tmp_path, monkeypatch):
    hub = MockHub(files_in(tiny))
    # The library reads its variables when it is imported.
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,  # A token in the environment is for the real hub alone.
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    # The mock speaks plain HTTP, and loading the system's certificates would take half of each test's time.
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
    yield hub
    huggingface_hub.close_session()
    hub.close()


@pytest.fixture
def page():
    return Progress()


@pytest.fixture(autouse=True)
def sleeps(page, monkeypatch):
    """Skips each wait before a retry, and notes its length with the page's work counter at that time."""
    noted = []

    def sleep(seconds):
        noted.append(SimpleNamespace(seconds=seconds, work=page.work))

    clock = SimpleNamespace(sleep=sleep, time=time.time, monotonic=time.monotonic)
    for module in (
        "huggingface_hub.utils._http",
        "huggingface_hub.file_download",
        "launcher.preflight.model.hub.progress",
    ):
        monkeypatch.setattr(f"{module}.time", clock)
    return noted


@pytest.fixture
def fetch(hub, page):
    """Returns the model's folder in the cache."""

    def fetch(vet=lambda *_: None, *, model=MODEL, revision=None, page=page, **options):
        return locate(ModelConfig(id=model, revision=revision), page, vet, **options)

    return fetch


@pytest.fixture
def failure(fetch):
    """Returns the error of a fetch that must fail."""

    def failure(**options):
        with pytest.raises(StartError) as raised:
            fetch(**options)
        return raised.value

    return failure


@pytest.fixture
def warnings(caplog):
    """Returns the warnings that have been logged so far."""
    return lambda: [record for record in caplog.records if record.levelno == logging.WARNING]
