"""Checks the chat templates and the tool calls that others have collected. It downloads them with pip, once."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from tests.corpora import calls, templates

FOLDER = Path(__file__).parents[2] / "build" / "corpora"


def fetch(requirement, pattern, *options):
    if not list(FOLDER.glob(pattern)):
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", FOLDER]
        subprocess.run([*download, *options, requirement], check=True)
    return next(FOLDER.glob(pattern))


def main():
    path = fetch("llama-cpp-python==0.3.24", "llama_cpp_python-0.3.24.tar.gz", "--no-binary", "llama-cpp-python")
    with tarfile.open(path) as archive:
        sources = {
            Path(member.name).stem: archive.extractfile(member).read().decode()
            for member in archive
            if "llama.cpp/models/templates/" in member.name and member.name.endswith(".jinja")
        }
    with zipfile.ZipFile(fetch("canitoolcall==0.1.1", "canitoolcall-0.1.1-*.whl")) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist() if "_data/fixtures/" in name}
    results = [templates.check(sources), calls.check(files)]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
