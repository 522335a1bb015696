import re
from itertools import product
from pathlib import Path

import pytest

from launcher.config import Config, load_config
from launcher.config.schema import SECTIONS
from launcher.config.sources import full_name
from launcher.errors import StartError

PLAIN = '[model]\nid = "a/b"\ndtype = "float16"\n\n[server]\nhttp_port = 9000\n\n[supervisor]\nstall_timeout = 90\n'
ROOT = Path(__file__).parents[3]


def with_model_key(line):
    return PLAIN.replace("[model]", f"[model]\n{line}")


@pytest.fixture
def load(tmp_path):
    def run(content, overrides=(), environment=None):
        (tmp_path / "c.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "c.toml", overrides, environment or {})

    return run


@pytest.mark.parametrize(
    "variant",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace('"float16"', '" Float16"'),
        PLAIN.replace("9000", '"9000"'),
        PLAIN.replace("9000", "9000.0"),
        *(PLAIN.replace("= 90\n", f'= "{text}"\n') for text in ("90", "90s", "1m30s", "1.5 min", "90000MS")),
    ],
)
def test_files_as_people_save_them_mean_the_same(load, variant):
    assert load(variant) == load(PLAIN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            PLAIN.replace("http_port", "http_prot"),
            "line 6: unknown key server.http_prot; did you mean server.http_port?",
        ),
        (PLAIN.replace("[server]", "[sever]"), "line 5: unknown section sever; did you mean [server]?"),
        (PLAIN + "replicas = 2", "line 10: unknown key supervisor.replicas; did you mean shards.replicas?"),
        (PLAIN.replace("9000", "70000"), "line 6: server.http_port = 70000: should be less than or equal to 65535"),
        (PLAIN.replace("9000", "true"), "line 6: server.http_port = true: should be a number"),
        (PLAIN.replace("float16", "half"), "line 3: model.dtype = \"half\": should be 'auto', 'float32'"),
        (PLAIN.replace("= 90\n", '= "soon"\n'), 'line 9: supervisor.stall_timeout = "soon": should be seconds, or a'),
        (PLAIN.replace("= 90\n", "= nan\n"), "line 9: supervisor.stall_timeout = NaN"),
        (PLAIN.replace("= 90\n", "= 90s\n"), "text and durations need quotes"),
        (PLAIN.replace('"a/b"', "“a/b”"), "line 2: not valid TOML for id: Invalid value; use straight quotes"),
        (PLAIN + "[shards]\nreplicas = 0", 'line 11: shards.replicas = 0: should be "auto" or a positive whole number'),
        (PLAIN.encode() + b"# caf\xe9", "line 10: not UTF-8"),
        ('model = "a/b"', "line 1: model should be a table"),
        ("", "model.id is required"),
        (with_model_key("aliases = 5"), "line 2: model.aliases = 5: should be a list of names"),
        (with_model_key('sampling = "greedy"'), 'line 2: model.sampling = "greedy": should be "model", "none", or a'),
        (with_model_key("sampling = { top_p = 2 }"), "line 2: model.sampling.top_p = 2: should be less than or equal"),
        (with_model_key("sampling = { temprature = 1 }"), "line 2: unknown key model.sampling.temprature; did you"),
        (with_model_key("template_kwargs = true"), "line 2: model.template_kwargs = true: should be a table"),
        (with_model_key("reasoning = true"), "line 2: model.reasoning = true: should be 'inline' or 'separate'"),
        (PLAIN.replace("http_port = 9000", 'cors_origins = ["a.example"]'), "should be a list of origins, such as"),
        (PLAIN.replace("http_port = 9000", "cors_origins = 5"), "should be a list of origins, such as"),
        (PLAIN.replace("http_port = 9000", 'root_path = "http://a/b"'), "should be the start of a path, such as"),
    ],
)
def test_a_mistake_gets_one_message_with_its_line(load, content, message):
    with pytest.raises(StartError) as caught:
        load(content)
    (problem,) = caught.value.problems
    assert message in problem
    assert caught.value.exit_code == 78


def test_flags_beat_the_environment_which_beats_the_file(load):
    environment = {"LAUNCHER_SERVER__HTTP_PORT": "1", "LAUNCHER_SHARDS__GPUS": "[0, 2]", "LAUNCHER_PORT": "tcp://x"}
    assert load(PLAIN, [], environment).server.http_port == 1
    config = load(PLAIN, [("server.http_port", "2", "--set")], environment)
    assert (config.server.http_port, config.shards.gpus) == (2, ["0", "2"])
    with pytest.raises(StartError, match=r"LAUNCHER_LOG__FROMAT: unknown key log\.fromat; did you mean log\.format"):
        load(PLAIN, [], {"LAUNCHER_LOG__FROMAT": "json"})


BACKEND_NAMES = ("backend", "attention")


def load_backend(load, **sources):
    """Each of `file`, `environment` and `flags` maps keys of [shards] to values."""
    lines = "".join(f'{key} = "{value}"\n' for key, value in sources.get("file", {}).items())
    variables = {f"LAUNCHER_SHARDS__{key.upper()}": value for key, value in sources.get("environment", {}).items()}
    flags = [(f"shards.{key}", value, "--set") for key, value in sources.get("flags", {}).items()]
    return load(f"{PLAIN}[shards]\n{lines}", flags, variables).shards.backend


def backend_problem(load, **sources):
    with pytest.raises(StartError) as caught:
        load_backend(load, **sources)
    (problem,) = caught.value.problems
    return problem


@pytest.mark.parametrize("source", ["file", "environment", "flags"])
def test_one_source_may_give_the_back_end_under_either_name_or_under_both_if_they_agree(load, source):
    for written in ({"backend": "sdpa"}, {"attention": "sdpa"}, {"backend": "sdpa", "attention": " SDPA"}):
        assert load_backend(load, **{source: written}) == "sdpa"


@pytest.mark.parametrize(("weaker", "stronger"), [("file", "environment"), ("file", "flags"), ("environment", "flags")])
def test_the_stronger_source_chooses_the_back_end_whichever_names_they_use(load, weaker, stronger):
    for weaker_name, stronger_name in product(BACKEND_NAMES, repeat=2):
        sources = {weaker: {weaker_name: "cpu"}, stronger: {stronger_name: "sdpa"}}
        assert load_backend(load, **sources) == "sdpa"


@pytest.mark.parametrize(
    ("source", "where"),
    [("file", "c.toml, line 12"), ("environment", "LAUNCHER_SHARDS__ATTENTION"), ("flags", "--set")],
)
def test_two_back_ends_in_one_source_are_refused(load, source, where):
    problem = backend_problem(load, **{source: {"backend": "cpu", "attention": "sdpa"}})
    assert problem.endswith(
        f'{where}: shards.attention = "sdpa" contradicts shards.backend = "cpu"; '
        "they are two names for one setting, so keep only shards.backend"
    )


@pytest.mark.parametrize(("name", "other_name"), [BACKEND_NAMES, BACKEND_NAMES[::-1]])
def test_a_bad_back_end_is_reported_as_it_was_written(load, name, other_name):
    bad = {name: "fast"}
    good = {other_name: "cpu"}
    complaint = f"shards.{name} = \"fast\": should be 'auto', 'flash'"
    assert f"line 11: {complaint}" in backend_problem(load, file=bad)
    assert f"LAUNCHER_SHARDS__{name.upper()}: {complaint}" in backend_problem(load, file=good, environment=bad)
    assert f"--set: {complaint}" in backend_problem(load, environment=good, flags=bad)


@pytest.mark.parametrize(("typo", "name"), [("bakend", "backend"), ("atention", "attention")])
def test_suggestions_and_the_pipelines_keywords_know_both_names(load, typo, name):
    suggestion = f"did you mean shards.{name}?"
    assert backend_problem(load, file={typo: "cpu"}).endswith(suggestion)
    with pytest.raises(StartError, match=re.escape(f"unknown key supervisor.{name}; {suggestion}")):
        load(f'{PLAIN}{name} = "cpu"')
    with pytest.raises(StartError, match=re.escape(f"unknown setting {typo}; {suggestion}")):
        full_name(typo)
    assert full_name(name) == f"shards.{name}"


def test_paths_start_at_the_files_folder_and_the_served_name_stays_as_written(load, tmp_path, monkeypatch):
    (tmp_path / "my model").mkdir()
    model = load('[model]\nid = "my model"\nchat_template = "t.jinja"').model
    assert (model.id, model.served_name, model.chat_template) == (
        f"{tmp_path}/my model",
        "my model",
        f"{tmp_path}/t.jinja",
    )
    monkeypatch.setenv("HOME", "/home/op")
    assert load('[model]\nid = "~/m"').model.id == "/home/op/m"
    assert load(PLAIN, [("model.id", "./m", "--model")]).model.id == str(Path.cwd() / "m")


def test_the_config_survives_the_trip_to_a_child(load):
    config = load(PLAIN + '[shards]\ngpus = [1, "GPU-ab"]\nspeculate = 0')
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/configuration.md").read_text()
    keys = [f"{section}.{key}" for section, table in SECTIONS.items() for key in table.model_fields]
    assert len(SECTIONS) == len(Config.model_fields)
    assert [key for key in keys if f"`{key}`" not in manual] == []
