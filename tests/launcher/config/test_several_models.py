import pytest

from launcher.config import Config, load_config
from launcher.errors import StartError

TWO = """
[shards]
threads = 3
replicas = 2

[[model]]
id = "owner/chat"
served_name = "chat"
shards = { replicas = 1, attention = "sdpa" }
adapters = { sql = "owner/sql", local = "./tuned" }

[[model]]
id = "owner/embed"
load = "Demand"
idle_timeout = "10m"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, **options):
        (tmp_path / "config.toml").write_text(text)
        return load_config(tmp_path / "config.toml", [(*each, "--set") for each in overrides], {}, **options)

    return load


def test_a_models_own_shard_settings_go_over_the_common_ones(load, tmp_path):
    config = load(TWO, ("shards.threads", "4"), fallbacks=[("model.id", "other/model", "MODEL_ID")])
    chat, embed = map(config.only, Config.model_validate_json(config.model_dump_json()).models)
    assert (chat.shards.threads, chat.shards.replicas, chat.shards.backend) == (4, 1, "sdpa")
    assert (embed.shards.threads, embed.shards.replicas, embed.shards.backend) == (4, 2, "auto")
    assert chat.model.adapters == {"sql": "owner/sql", "local": str(tmp_path / "tuned")}
    assert (embed.model.name, embed.model.load, embed.model.idle_timeout) == ("owner/embed", "demand", 600)


def test_one_model_means_the_same_in_either_spelling(load):
    flag = ("model.max_context", "64")
    assert load('[[model]]\nid = "a/b"', flag) == load('[model]\nid = "a/b"', flag)


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ('[[model]]\nserved_name = "x"', "line 16: model.id is required"),
        ('dtype = "half"', 'line 16: model.dtype = "half"'),
        ("shards = { replica = 1 }", "line 16: unknown key model.shards.replica; did you mean model.shards.replicas?"),
        ("shards = { replicas = 0 }", "line 16: model.shards.replicas = 0"),
        ("adapters = { x = 1 }", "line 16: model.adapters = 1"),
        ('[[model]]\nid = "owner/embed"', "'owner/embed' is the name of model owner/embed and of model owner/embed"),
        ('aliases = ["sql"]', "'sql' is the name of an adapter of chat and of model owner/embed"),
        ('[[model]]\nid = "c/d"\nidle_timeout = 5', 'model c/d has idle_timeout, which needs load = "demand"'),
        ('[[worker]]\nname = "w"\ncommand = ["x"]\nserves = ["y"]', "worker w needs both url and serves"),
        ('[[worker]]\nname = "w"\ncommand = ["x"]\nload = "demand"', "which needs url and serves"),
        ('[[worker]]\nname = "w"\ncommand = ["x"]\nurl = "http://w"\nserves = ["chat"]', "and of worker w"),
        ('[[worker]]\nname = "w"\ncommand = ["x"]\nurl = "http://me:secret@w"\nserves = ["y"]', "be only a host"),
    ],
)
def test_a_mistake_is_found_in_its_own_table(load, more, problem):
    with pytest.raises(StartError) as refusal:
        load(TWO + more)
    (found,) = refusal.value.problems
    assert problem in found


def test_a_flag_cannot_tell_which_of_several_models_it_means(load):
    with pytest.raises(StartError, match=r"--set: the config has several models, so set model\.id in one"):
        load(TWO, ("model.id", "a/b"))


def test_in_a_cluster_each_of_several_models_must_say_how_many_replicas_it_takes(load):
    text = '[cluster]\n[[model]]\nid = "owner/a"\nshards = { replicas = 1 }\n[[model]]\nid = "owner/b"\n'
    with pytest.raises(StartError, match=r"^model owner/b needs shards\.replicas"):
        load(text)
    assert len(load(text, ("shards.replicas", "1")).models) == 2
