import pytest

from tests.support import checkpoints
from tests.system.several.config_file import ConfigFile


@pytest.fixture
def config(tmp_path):
    return ConfigFile(tmp_path / "config.toml")


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """A tiny model that answers otherwise than `tiny`."""
    return checkpoints.make(tmp_path_factory.mktemp("other"), "qwen3")
