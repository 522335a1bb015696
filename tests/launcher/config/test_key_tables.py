"""The [[key]] tables and their files, and that nothing shows a secret."""

import json

import pytest

from launcher.config import Config, load_config
from launcher.errors import StartError

SECRET = "sk-correct-horse"
MODEL = '[model]\nid = "a/b"\nserved_name = "chat"\n'
TEAM = f'[[key]]\nname = "team"\nkey = "{SECRET}"\n'
FROM_FILE = '[[key]]\nname = "team"\nkey_file = "team.key"\n'


@pytest.fixture
def load(tmp_path):
    def run(content, overrides=(), environment=None):
        (tmp_path / "c.toml").write_text(content)
        return load_config(tmp_path / "c.toml", overrides, environment or {})

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [SECRET, f"{SECRET}\n", f"\r\n {SECRET} \r\n\r\n"])
def test_a_key_file_is_found_beside_the_config_and_read_as_people_save_it(load, tmp_path, text, encoding):
    (tmp_path / "team.key").write_bytes(text.encode(encoding))
    assert load(MODEL + FROM_FILE).key[0].key == SECRET
    assert load(MODEL + '[server]\napi_key_file = "team.key"').server.api_key == SECRET


@pytest.mark.parametrize("content", [b"", f"{SECRET}\nanother".encode(), b"\xe9" + SECRET.encode(), b"x" * 100_000])
def test_a_key_file_with_anything_else_is_refused(load, tmp_path, content):
    (tmp_path / "team.key").write_bytes(content)
    with pytest.raises(StartError, match=r"key team's key_file .*team\.key should hold one key") as caught:
        load(MODEL + FROM_FILE)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MODEL + TEAM + TEAM.replace(SECRET, "other"), "2 keys are named team"),
        (MODEL + TEAM + TEAM.replace("team", "ops"), "key team and key ops have the same secret"),
        (MODEL + f'[server]\napi_key = "{SECRET}"\n' + TEAM, "server.api_key and key team have the same secret"),
        (MODEL + TEAM + '[[key]]\nname = "ops"', "line 7: key ops needs exactly one of key and key_file"),
        (MODEL + TEAM + 'key_file = "team.key"', "key team needs exactly one of key and key_file"),
        (MODEL + FROM_FILE, "cannot read key team's key_file .*: No such file"),
        (MODEL + TEAM + 'models = ["chta"]', "line 4: key team lists the model 'chta', .* did you mean 'chat'"),
        (MODEL + TEAM + 'models = "*"', "these are: 'chat'; leave out models to allow all"),
        (MODEL + TEAM.replace('name = "team"\n', ""), "key.name is required"),
        (MODEL + TEAM.replace("team", "server.api_key"), "a key cannot be named server.api_key"),
        (MODEL + TEAM.replace(SECRET, f"Bearer {SECRET}"), "line 6: key.key: should be up to 1,024"),
        (MODEL + TEAM.replace("key =", "api_key ="), "unknown key key.api_key; did you mean key.key"),
        (MODEL + TEAM.replace(f'"{SECRET}"', SECRET), "line 6: not valid TOML for key"),
        (MODEL + TEAM + "max_requests = 0", "key.max_requests = 0: should be greater"),
        (MODEL + TEAM + 'priority = "high"', "key.priority = .high.: should be a valid integer"),
        (f'key = "{SECRET}"\n' + MODEL, r"line 1: key: should be tables: write \[\[key\]\]"),
        (f'key = ["{SECRET}"]\n' + MODEL, r"should be tables: write \[\[key\]\]"),
    ],
)
def test_a_mistake_is_explained_without_the_secret(load, content, message):
    with pytest.raises(StartError, match=message) as caught:
        load(content)
    assert SECRET not in str(caught.value)


def test_a_variable_cannot_set_a_key(load):
    with pytest.raises(StartError, match="LAUNCHER_KEY__KEY: keys can be set only in the config file"):
        load(MODEL + TEAM, environment={"LAUNCHER_KEY__KEY": SECRET})


def test_only_the_routers_copy_has_the_secrets(load):
    config = load(MODEL + f'[server]\napi_key = "{SECRET}-2"\n' + TEAM)
    assert Config.model_validate_json(config.model_dump_json()) == config
    assert SECRET not in repr(config) + str(config) + config.without_keys().model_dump_json()


def test_the_copy_for_a_report_hides_every_secret(load):
    arguments = ["--port", 9000, "--token", SECRET, f"--api-key={SECRET}", f"-p{SECRET}", f"T={SECRET} serve", SECRET]
    worker = f"""
        [[worker]]
        name = "speech"
        command = {json.dumps(["serve", *arguments])}
        env = {{ HF_TOKEN = "{SECRET}" }}
        ready_url = "http://127.0.0.1:9000/ready?token={SECRET}"
    """
    log = f'[log]\notlp_endpoint = "https://me:p@{SECRET}@collector:4318/v1"\n'
    config = load(MODEL + f'[server]\napi_key = "{SECRET}-2"\n' + log + TEAM + worker)
    shown = config.without_secrets()
    assert SECRET not in json.dumps(shown)
    assert (shown["key"][0]["name"], shown["model"][0]["id"]) == ("team", "a/b")
    assert shown["log"]["otlp_endpoint"] == "https://<hidden>@collector:4318/v1"
    assert shown["worker"][0]["env"] == {"HF_TOKEN": "<hidden>"}
    assert shown["worker"][0]["command"][:6] == ["serve", "--port", "9000", "--token", "<hidden>", "--api-key=<hidden>"]
    assert config.key[0].key == SECRET
