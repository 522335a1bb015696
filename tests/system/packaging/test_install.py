"""The package installs outside the checkout, and serves from there."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.support import server as harness
from tests.support.streams import Stream

ROOT = Path(__file__).parents[3]
PAGE = ROOT / "launcher/router/api/page/static"
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*arguments, **options):
    return subprocess.run(list(map(str, arguments)), check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A repository with this working tree's files."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"],
    ):
        run("git", *step, cwd=tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def into_new_environment(requirement, **options):
        run(sys.executable, "-m", "venv", "--without-pip", home := tmp_path / "venv")
        run(
            sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", requirement, **options
        )
        # The dependencies are borrowed. The editable install among them is not: .pth files do not nest.
        (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        monkeypatch.setattr(harness, "LAUNCHER", [str(home / "bin/launcher")])
        return home

    return into_new_environment


def assert_serves_the_page(server):
    assert server.get("/ui").content == (PAGE / "index.html").read_bytes()
    for file in PAGE.rglob("*.*"):
        if file.name != "index.html":
            assert server.get(f"/ui/{file.relative_to(PAGE)}").content == file.read_bytes()


@pytest.mark.long
def test_from_a_wheel_built_from_the_source_distribution(source, install, launch, tmp_path):
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\nexec c++ "$@" -O0')  # optimising takes most of a minute
    compiler.chmod(0o755)
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source, env={**os.environ, "CXX": str(compiler)})
    home = install(f"{next((tmp_path / 'dist').glob('*.whl'))}[all]")
    server = launch(cwd=tmp_path)
    assert Stream(server, "a").result().usage == (1, 60)
    libraries = [
        each.path for each in psutil.Process(server.shard()["pid"]).memory_maps() if "shard_kernels" in each.path
    ]
    assert [Path(path).is_relative_to(home) for path in libraries] == [True]
    assert_serves_the_page(server)


def test_from_git_without_a_compiler_it_serves_on_pytorch_and_says_so(source, install, launch, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "/nonexistent")
    monkeypatch.setenv("CXX", "/nonexistent")
    install(f"git+file://{source}")
    server = launch(cwd=tmp_path)
    assert Stream(server, "a").result().usage == (1, 60)
    assert server.shard()["attention"] == "sdpa"
    assert_serves_the_page(server)
    assert any("install a C++ compiler" in each["event"] for each in server.events() if each["level"] == "warning")
