import anthropic
import openai
import pytest

from tests.support.agents import scripted
from tests.support.server import Server


@pytest.fixture(scope="session")
def hermes_model(tmp_path_factory):
    return scripted.checkpoint(tmp_path_factory.mktemp("hermes"), "hermes")


@pytest.fixture(scope="module")
def server(hermes_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    with Server(hermes_model, folder, scripted.SETTINGS, fault=scripted.FAULT, forked=True) as running:
        yield running.wait_ready()


@pytest.fixture
def script(server):
    script = scripted.Script(server, "hermes")
    script.say("Yes.")
    return script


@pytest.fixture
def client(server, script):
    """It checks every answer against OpenAI's types."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(server, script):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True)
