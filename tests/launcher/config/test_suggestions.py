"""What an unknown key is taken to have meant."""

import pytest

from launcher import StartError
from launcher.config import load_config
from launcher.config.mistakes import _PEERS_NAMES
from launcher.config.schema import KEYS


def problem_with(name):
    with pytest.raises(StartError) as refusal:
        load_config(None, [("model.id", "a/b", ""), (name, "1", "")])
    return str(refusal.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("server.prot", "server.http_port"),
        ("server.port", "server.http_port"),
        ("server.gprc_port", "server.grpc_port"),
        ("server.hots", "server.host"),
        ("server.httpPort", "server.http_port"),
        ("server.cert", "server.tls_cert"),
        ("server.replica", "shards.replicas"),
        ("shards.gpu", "shards.gpus"),
        ("shards.tensor_parallel_size", "shards.tensor_parallel"),
        ("model.max-model-len", "model.max_context"),
        ("model.temperature", "model.sampling.temperature"),
        ("logging.level", "[log]"),
        ("workers.name", "[[worker]]"),
        ("http.port", "server.http_port"),
    ],
)
def test_a_near_miss_leads_to_its_key(typed, meant):
    assert problem_with(typed).endswith(f"; did you mean {meant}?")


def test_nothing_is_guessed_for_a_key_that_is_near_to_none():
    assert problem_with("log.file").endswith("the keys of log are format, level and otlp_endpoint")
    assert "the sections are [model], [shards]," in problem_with("foo.bar")


def test_every_suggestion_for_another_servers_name_exists():
    for name in _PEERS_NAMES.values():
        section, key = name.split(".")[:2]
        assert key in KEYS[section]
