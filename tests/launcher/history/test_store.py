"""The stored format, its bound, and where it lies."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

from launcher.config import load_config
from launcher.history import format, store
from launcher.history.format import Run
from launcher.history.location import LooseSettings, NoFolder, locate
from launcher.history.store import Store
from tests.launcher.history.samples import RUN, incident, read, read_with_remarks, summaries

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "history"


def add(folder, *incidents, run=RUN):
    writer = Store(folder)
    for each in incidents:
        writer.add(run.id, run, each)


@pytest.mark.parametrize("version", range(1, format.VERSION + 1))
def test_every_format_that_was_released_opens_whole_and_can_be_added_to(version, tmp_path, folder):
    """Never change a fixture: users have such folders. A new version gets a new one."""
    shutil.copytree(FIXTURES / f"version-{version}/history", folder)
    (mark,) = folder.glob("run-*")
    os.utime(mark, (0, 1_770_000_000))  # git keeps no times
    expected = json.loads((FIXTURES / f"version-{version}/expected.json").read_text())

    *stored, unclean_exit = read(tmp_path)
    assert len(stored) == len(expected)
    for found, wanted in zip(stored, expected, strict=True):
        assert {name: found[name] for name in wanted if name != "run"} | {"run": wanted["run"]} == wanted
        assert found["run"].items() >= wanted["run"].items()
    assert (unclean_exit["cause"], unclean_exit["time"]) == ("unclean_exit", "2026-02-02T02:40:00Z")

    before = {path: path.read_bytes() for path in folder.iterdir()}
    add(folder, incident("new", time="2030-01-01T00:00:00Z"))
    assert summaries(tmp_path)[-1] == "new"
    assert {path: path.read_bytes() for path in before} == before


def test_fields_of_other_releases_are_kept_or_filled_in(tmp_path, folder):
    folder.mkdir()
    contents = {"version": 1, "run": {"id": "a", "rack": 4}, "incident": {"cause": "novel", "heat": [1.5]}, "more": 1}
    (folder / "1-a.json").write_text(json.dumps(contents))
    (found,) = read(tmp_path)
    assert found.keys() == {*incident(), "heat", "run"}
    assert (found["cause"], found["heat"], found["run"]["rack"], found["log_tail"]) == ("novel", [1.5], 4, [])


def test_what_is_not_ours_is_named_and_outlasts_the_rotation(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_INCIDENTS", 2)
    folder.mkdir()
    foreign = {
        "1-new.json": b'{"version": 2, "events": []}',
        "2-large.json": bytes(format.MAX_FILE_BYTES + 1),
        "run-new.json": b'{"version": 2}',
        "notes.txt": b"mine",
    }
    for name, data in foreign.items():
        (folder / name).write_bytes(data)
    add(folder, *map(incident, range(5)))

    found, remarks = read_with_remarks(tmp_path)
    assert [each["summary"] for each in found] == ["3", "4"]
    assert remarks == [
        f"skipped in {folder} (written by a newer version of shardkeeper): 1-new.json",
        f"skipped in {folder} (larger than any that this release writes): 2-large.json",
    ]
    assert {name: (folder / name).read_bytes() for name in foreign} == foreign


def test_a_damaged_file_costs_only_itself(tmp_path, folder):
    whole = format.encode(RUN, incident("torn")).rstrip()
    damaged = [whole[:length] for length in range(0, len(whole), 7)]
    damaged += [bytes(len(whole)), b"[]", b"[" * 100_000, b'{"version": "1"}', b'{"version": 1, "run": {"id": "a"}}']
    for wrong in (b'"pid": "many"', b'"heat": 1e999', b'"stack": "\\ud800"', b'"log_tail": [1]'):
        damaged.append(b'{"version": 1, "run": {"id": "a"}, "incident": {%s}}' % wrong)
    add(folder, incident("before"))
    for number, data in enumerate(damaged, 2):
        (folder / f"{number}-a.json").write_bytes(data)
    add(folder, incident("after"))

    found, remarks = read_with_remarks(tmp_path)
    assert [each["summary"] for each in found] == ["before", "after"]
    (remark,) = remarks
    assert remark.endswith(f"(damaged): 2-a.json, 3-a.json, 4-a.json and {len(damaged) - 3} more")


@pytest.mark.parametrize("letter", ["x", "\x00", "\U0001f600"])
def test_a_huge_incident_keeps_both_ends_of_each_field(tmp_path, folder, letter):
    huge = f"start{letter * 300_000}end"
    add(folder, incident(huge, stack=huge, log_tail=["first", huge, "last"], evidence=[letter] * 100_000, pid=7))
    (path,) = folder.iterdir()
    assert path.stat().st_size <= format.MAX_FILE_BYTES
    (found,) = read(tmp_path)
    assert (found["stack"][:5], found["stack"][-3:], found["pid"]) == ("start", "end", 7)
    assert "characters left out" in found["stack"]
    assert (found["log_tail"][0], found["log_tail"][-1]) == ("first", "last")


@pytest.mark.parametrize(
    ("stack", "count"), [("x" * 120_000, 72), pytest.param("", 1010, marks=pytest.mark.long)], ids=["bytes", "count"]
)
def test_a_crash_loop_stays_in_the_bound_and_spares_a_neighbour(tmp_path, folder, stack, count):
    add(folder, incident("neighbour"), run=Run(id="other", http_port=9000))
    add(folder, *(incident(number, stack=stack) for number in range(count)))
    paths = list(folder.iterdir())
    assert len(paths) <= 1000
    assert sum(path.stat().st_size for path in paths) <= 8 << 20
    neighbour, *kept = summaries(tmp_path)
    assert neighbour == "neighbour"
    assert kept == [str(number) for number in range(count - len(kept), count)]
    assert len(kept) == (68 if stack else 999)


def test_a_clock_that_was_set_back_does_not_cost_the_newest(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_INCIDENTS", 2)
    add(folder, incident("first"), incident("second"), incident("third", time="1970-01-01T00:00:00Z"))
    assert set(summaries(tmp_path)) == {"second", "third"}


def test_it_is_private_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        add(tmp_path / "state/history", incident())
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o600]


def test_a_file_reaches_the_disk_before_its_name_does(folder, monkeypatch):
    """That order is all that stands between a loss of power and an empty file."""
    folder.mkdir()
    calls = []
    rename = os.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(stat.S_IFMT(os.fstat(descriptor).st_mode)))
    monkeypatch.setattr(os, "rename", lambda *paths: (calls.append("rename"), rename(*paths)))
    add(folder, incident())
    assert calls == [stat.S_IFREG, "rename", stat.S_IFDIR]


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/a:/var/lib/b")
    monkeypatch.setenv("XDG_STATE_HOME", "/xdg")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate("/named") == (Path("/named/history"), False)
    assert locate(None) == (Path("/var/lib/a/history"), False)
    monkeypatch.setenv("STATE_DIRECTORY", "")
    assert locate(None) == (Path("/xdg/shardkeeper/history"), True)
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert locate(None) == (tmp_path / ".local/state/shardkeeper/history", True)
    for home in (tmp_path / "absent", "", "/"):
        monkeypatch.setenv("HOME", str(home))
        with pytest.raises(NoFolder, match="no home folder"):
            locate(None)


@pytest.mark.parametrize("written", ["state", " ../state ", "~/state", "/var/state"])
@pytest.mark.parametrize("source", ["file", "variable", "flag"])
def test_the_commands_look_where_the_server_writes(tmp_path, monkeypatch, written, source):
    path = tmp_path / "config.toml"
    path.write_text(f'model.id = "a/b"\nsupervisor.state_dir = "{written if source == "file" else "/overridden"}"')
    if source != "file":
        monkeypatch.setenv("LAUNCHER_SUPERVISOR__STATE_DIR", written if source == "variable" else "/overridden")
    overrides = [("supervisor.state_dir", written, "--set")] if source == "flag" else []
    state_dir = load_config(path, overrides).supervisor.state_dir
    assert LooseSettings(path, overrides, []).state_dir == state_dir
    if written == "state":
        assert Path(state_dir).parent == (tmp_path if source == "file" else Path.cwd())
