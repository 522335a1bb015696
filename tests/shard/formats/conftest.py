import pytest

from tests.support import checkpoints
from tests.support.formats import quantised


@pytest.fixture(scope="session")
def floats(tmp_path_factory):
    """A Llama of sizes that every library can pack."""
    return checkpoints.make(tmp_path_factory.mktemp("floats"), "llama", **quantised.SHAPE)
