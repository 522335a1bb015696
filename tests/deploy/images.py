"""Builds images without a registry. The base comes from debootstrap, and packages come as they do on this machine."""

import ast
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from tests.deploy.tools import DEPLOY, ROOT, attempt, repeated, run

IMAGE = "localhost/shardkeeper:cpu"
SYSTEMD_IMAGE = "localhost/shardkeeper-systemd"
_LONGEST_BUILD = 3600
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_WITH_SYSTEMD = """
ARG BASE
FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends systemd libgomp1 && rm -rf /var/lib/apt/lists/*
RUN useradd --system --user-group --home-dir /var/lib/shardkeeper --shell /usr/sbin/nologin shardkeeper \\
    && mkdir /opt/shardkeeper /etc/shardkeeper /srv/model
"""


def debian_release():
    release = platform.freedesktop_os_release()
    return release.get("VERSION_CODENAME") if release["ID"] == "debian" else None


def debian_mirror():
    """Where apt gets this machine's own release."""
    wanted = [f"Codename: {debian_release()}", "Origin: Debian", "Component: main"]
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted).split()
    assert mirrors, "apt knows no mirror of Debian: run apt-get update"
    return mirrors[0]


def pip_settings():
    """What pip's files and variables say about an install, the variables last."""
    lines = [line.partition("=") for line in run(sys.executable, "-m", "pip", "config", "list").splitlines()]
    settings = {}
    for section in ("global.", "install.", ":env:."):
        for name, _, value in lines:
            if name.startswith(section):
                settings[name.removeprefix(section)] = " ".join(ast.literal_eval(value).split())
    return settings


def _local_paths(settings):
    """The files and folders that pip would read. An index on disk links to files beside its own folder."""
    paths = set()
    for name, value in settings.items():
        for word in value.split():
            path = Path(word.removeprefix("file://"))
            if path.is_absolute() and path.exists() and name != "cache-dir":
                paths.add(path.parent if name.endswith("index-url") else path)
    return paths


def _lend_settings(folder):
    """Mounts that give a build this machine's mirrors and certificates, so that none of them enters a layer."""
    settings = pip_settings()
    apt_settings = run("apt-config", "dump", "Acquire").splitlines()
    files = {
        "/etc/apt/sources.list": [f"deb {debian_mirror()} {debian_release()} main"],
        "/etc/apt/apt.conf": [line for line in apt_settings if re.match(r"Acquire::(https?::|Check-)", line)],
        "/etc/pip.conf": ["[global]", *(f"{name} = {value}" for name, value in settings.items())],
    }
    mounts = [f"{path}:{path}:ro" for path in sorted({Path(_CERTIFICATES), *_local_paths(settings)})]
    for target, lines in files.items():
        source = folder / Path(target).name
        source.write_text("\n".join(lines) + "\n")
        mounts.append(f"{source}:{target}:ro")
    return repeated("--volume", mounts)


def _make_base():
    name = f"localhost/debian-python:{debian_release()}"
    if attempt("podman", "image", "exists", name).returncode == 0:
        return name
    container = run("buildah", "from", "scratch")
    try:
        tree = Path(run("buildah", "mount", container))
        options = ["--variant=minbase", "--include=python3,python3-venv,ca-certificates"]
        run("debootstrap", *options, debian_release(), tree, debian_mirror(), timeout=_LONGEST_BUILD)
        # These name the mirror, or this machine.
        for name_of_file in ("etc/apt/sources.list", "etc/resolv.conf", "etc/hostname", "var/log/bootstrap.log"):
            (tree / name_of_file).write_text("")
        for path in (*tree.glob("var/lib/apt/lists/*_*"), *tree.glob("var/cache/apt/**/*.*")):
            path.unlink()
        run("buildah", "config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        run("buildah", "commit", "--format=docker", container, name)
    finally:
        run("buildah", "rm", container)
    return name


def _build(tag, file, context, *arguments):
    # The default format, OCI, has no place for a health check.
    options = ["--format=docker", "--layers", "--force-rm", "--pull-never", "--network=host", f"--file={file}"]
    options.append("--jobs=2")  # one stage compiles while the other downloads
    options += repeated("--build-arg", [f"BASE={_make_base()}", *arguments])
    with tempfile.TemporaryDirectory() as folder:
        options += _lend_settings(Path(folder))
        print(run("buildah", "build", *options, f"--tag={tag}", context, timeout=_LONGEST_BUILD))
    return tag


def build_image():
    torch_index = os.environ.get("TORCH_INDEX_URL", "")
    return _build(IMAGE, DEPLOY / "Dockerfile", ROOT, "TORCH_BUILD=cpu", f"TORCH_INDEX_URL={torch_index}")


def build_systemd_image(folder):
    """A Debian that boots, with the user that docs/deployment.md has an operator add."""
    (folder / "Dockerfile").write_text(_WITH_SYSTEMD)
    return _build(SYSTEMD_IMAGE, folder / "Dockerfile", folder)
