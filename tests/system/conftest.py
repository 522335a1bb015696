import openai
import pytest

from tests.support import oracle
from tests.support.server import Server
from tests.support.streams import GATE


@pytest.fixture(scope="session")
def _plain(tiny, tmp_path_factory):
    settings = {"model.served_name": "tiny", **oracle.UNROUNDED}
    with Server(tiny, tmp_path_factory.mktemp("plain"), settings, fault=GATE, forked=True) as server:
        yield server.wait_ready()


@pytest.fixture
def plain(_plain):
    """One server on the tiny model, for all the tests that must leave it untroubled."""
    yield _plain
    (_plain.folder / "closed").unlink(missing_ok=True)
    _plain.assert_untroubled()


@pytest.fixture
def sdk(plain):
    return openai.OpenAI(base_url=f"{plain.url}/v1", api_key="none", max_retries=0)
