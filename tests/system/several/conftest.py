import json

import pytest

from tests.support import checkpoints


def as_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {as_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, default=str)


class ConfigFile:
    def __init__(self, path):
        self.path = path

    def write(self, models, workers=()):
        """`models` are tables by their names."""
        tables = [("model", {"served_name": name, **table}) for name, table in models.items()]
        tables += [("worker", table) for table in workers]
        lines = []
        for kind, table in tables:
            lines += [f"[[{kind}]]", *(f"{key} = {as_toml(value)}" for key, value in table.items())]
        self.path.write_text("\n".join(lines))
        return self.path


@pytest.fixture
def config(tmp_path):
    return ConfigFile(tmp_path / "config.toml")


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """A tiny model that answers otherwise than `tiny`."""
    return checkpoints.make(tmp_path_factory.mktemp("other"), "qwen3")
