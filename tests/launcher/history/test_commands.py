"""`launcher incidents` with no server, and what a report leaves out."""

import json

import pytest
from typer.testing import CliRunner

from launcher.cli import app
from launcher.config import Config
from launcher.history.redaction import Redactor
from launcher.history.store import Store
from tests.launcher.history.samples import RUN, incident

PROMPT = "my tax return"
TRACEBACK = f"""Traceback (most recent call last):
  File "/app/serve.py", line 3, in answer
    raise ValueError("{PROMPT}")
ValueError: {PROMPT}
  File "{PROMPT}" is what I want to ask about
Thread 12 (idle): "{PROMPT}"
    wait (/usr/lib/threading.py:320)
"""


def incidents(*arguments):
    return CliRunner().invoke(app, ["incidents", *map(str, arguments)])


@pytest.fixture
def config(tmp_path):
    """It names a model and a key's file that are not there, and has a mistake."""
    path = tmp_path / "config.toml"
    path.write_text('model.id = "/absent"\nserver.api_key_file = "absent"\nlog.levle = 1\nsupervisor.state_dir = "s"')
    return path


def test_it_needs_only_the_folder_and_says_where_it_looked(config, tmp_path):
    folder = tmp_path / "s/history"
    empty = incidents(config)
    assert (empty.exit_code, empty.stdout.splitlines()[0]) == (0, f"no incidents in {folder}")
    assert json.loads(incidents(config, "--json").stdout) == []
    assert not folder.parent.exists()

    for name in ("first", "second", "third"):
        Store(folder).add(RUN.id, RUN, incident(name))
    (folder / "9-new.json").write_text('{"version": 2}')
    result = incidents(config, "--json")
    assert [each["summary"] for each in json.loads(result.stdout)] == ["first", "second", "third"]
    assert "newer version of shardkeeper): 9-new.json" in result.stderr
    assert incidents(folder, "--json").stdout == incidents(folder.parent, "--json").stdout == result.stdout
    text = incidents(config, "--limit=2").stdout
    assert "first" not in text
    assert text.index("second") < text.index("third") < text.index(f"the newest 2 of 3 incidents in {folder}")


def test_no_stored_text_can_steer_the_terminal_or_pass_for_an_incident(config, tmp_path):
    odd = "\x1b[2J\r\x9b\u202e[bold]\n2026-01-01T00:00:01Z  forged"
    fields = dict.fromkeys(("time", "cause", "phase", "stack", "advice", "action"), odd)
    run = RUN.model_copy(update={"host": odd, "models": [odd]})
    Store(tmp_path / "s/history").add(RUN.id, run, incident(odd, evidence=[odd], log_tail=[odd], **fields))
    text = incidents(config).stdout
    assert not set(text) & set("\x1b\r\x9b\u202e")
    assert "\\x1b[2J\\r\\x9b\\u202e[bold]" in text
    assert not [line for line in text.splitlines() if line.startswith("2026")]


def test_what_cannot_be_read_is_an_error_and_not_an_empty_history(config, tmp_path):
    absent = incidents(tmp_path / "absent.toml")
    assert (absent.exit_code, absent.stdout) == (78, "")
    assert "absent.toml" in absent.stderr
    (tmp_path / "s").write_text("a file")
    result = incidents(config, "--json")
    assert (result.exit_code, result.stdout) == (74, "")
    assert f"cannot read {tmp_path}/s/history: Not a directory" in result.stderr


@pytest.mark.parametrize(
    ("process", "phase"), [("worker", "starting"), ("router", "waiting"), ("helper", "serving"), ("shard", "serving")]
)
def test_a_process_that_may_have_seen_a_request_gives_only_places(process, phase):
    summary = f"the {process} failed: ValueError: one line\n{PROMPT}"
    texts = {"stack": TRACEBACK, "log_tail": [PROMPT], "evidence": [f"ready_url: {PROMPT}", "main thread sleeping"]}
    failure = incident(summary, process=process, phase=phase, **texts) | {"later_field": PROMPT}
    status = {"detail": summary, "models": [{"detail": f"replica 0 ({summary})"}], "incidents": [failure]}
    shown = Redactor(None, None).status(status)
    assert PROMPT not in json.dumps(shown)
    (kept,) = shown["incidents"]
    assert kept["summary"] == f"the {process} failed: ValueError: <hidden>"
    assert kept["evidence"] == ["main thread sleeping"]
    assert kept["stack"].splitlines() == [
        "Traceback (most recent call last):",
        '  File "/app/serve.py", line 3, in answer',
        "ValueError",
        "Thread 12",
        "    wait (/usr/lib/threading.py:320)",
    ]


def test_a_process_that_has_seen_none_keeps_its_output_but_for_secrets(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    config = Config.model_validate(
        {
            "server": {"api_key": "abc"},
            "key": [{"name": "team", "key": "of-a-team.+"}],
            "worker": [{"name": "w", "command": ["w"], "env": {"DB_PASSWORD": "of-a-worker"}}],
        }
    )
    lines = {
        "from-the-environment abc abcdef of-a-team.+ of-a-worker given": "<hidden> <hidden> abcdef" + " <hidden>" * 3,
        "GET https://me:pass@proxy/file?signature=1 failed": "GET https://<hidden>@proxy/file?<hidden> failed",
        f"Bearer rotated, hf_{'a' * 34}": "Bearer <hidden> <hidden>",
        "cannot read server.api_key_file /etc/pasted: No such": "cannot read server.api_key_file <hidden>: No such",
    }
    summary = "replica 0 failed: ValueError: no such tensor"
    shown = Redactor(config, "given").incident(incident(summary, phase="loading", log_tail=list(lines)))
    assert (shown["summary"], shown["log_tail"]) == (summary, list(lines.values()))
