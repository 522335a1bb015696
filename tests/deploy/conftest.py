"""Containers get a store, mounts and a network of their own, so that the machine's are never touched."""

import ctypes
import fcntl
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.deploy.service")

from tests.deploy import images  # noqa: E402
from tests.deploy.tools import attempt, run  # noqa: E402

_NEW_MOUNTS = 0x00020000
_NEW_NETWORK = 0x40000000
_DEBIAN_PACKAGES = {
    "buildah": "buildah",
    "catatonit": "catatonit",
    "debootstrap": "debootstrap",
    "ip": "iproute2",
    "iptables": "iptables",
    "podman": "podman",
    "runc": "runc",
    "systemd-nspawn": "systemd-container",
}
_STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{cache}/storage"
runroot = "{cache}/run/storage"
"""
_CONTAINERS_CONF = """
[containers]
# Podman would raise the limits, which not every root may do.
default_ulimits = ["nofile={open_files}:{open_files}", "nproc=4096:4096"]
log_driver = "k8s-file"

[network]
network_config_dir = "{cache}/run/networks"

[engine]
runtime = "runc"  # crun refuses a machine that has both versions of cgroups
cgroup_manager = "cgroupfs"
events_logger = "file"
tmp_dir = "{cache}/run/podman"
lock_type = "file"
"""

_libc = ctypes.CDLL(None)


def pytest_collection_modifyitems(items):
    """A build has a time limit of its own."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(func_only=True))


def _skip_unless_containers_can_run():
    if os.geteuid() != 0:
        pytest.skip("building and running containers needs root")
    if not images.debian_release():
        pytest.skip("the base image is made from this machine's own release, which must be one of Debian")
    missing = [package for program, package in _DEBIAN_PACKAGES.items() if not shutil.which(program)]
    if missing:
        pytest.skip(f"needs Debian's packages: apt-get install {' '.join(missing)}")
    refusal = attempt("unshare", "--mount", "--net", "true").stderr
    if refusal:
        pytest.skip(f"this root may not make namespaces: {refusal}")


@pytest.fixture(scope="session")
def store():
    """Has buildah and podman keep their images in a cache, from which the next run takes the base and the layers."""
    _skip_unless_containers_can_run()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardkeeper-test-deploy"
    (cache / "run").mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # From here on, whatever is mounted goes away with this process.
        assert _libc.unshare(_NEW_MOUNTS) == 0
        run("mount", "--make-rslave", "/")
        run("mount", "--types=tmpfs", "none", cache / "run")
        open_files = run("sh", "-c", "ulimit -H -n")
        for variable, text in (("CONTAINERS_STORAGE_CONF", _STORAGE_CONF), ("CONTAINERS_CONF", _CONTAINERS_CONF)):
            file = cache / "run" / variable.lower()
            file.write_text(text.format(cache=cache, open_files=open_files))
            patch.setenv(variable, str(file))
        run("buildah", "rm", "--all")  # of a build that was killed
        yield
        run("podman", "image", "prune", "--force", "--filter=until=24h")


@pytest.fixture(scope="session")
def image(store):
    return images.build_image()


@pytest.fixture(scope="session")
def systemd_image(store, tmp_path_factory):
    return images.build_systemd_image(tmp_path_factory.mktemp("systemd"))


@pytest.fixture(scope="session")
def model(tiny, tmp_path_factory):
    """The tiny model, where any user can read it."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("readable") / "model")
    run("chmod", "--recursive", "a+rX", folder)
    return folder


@pytest.fixture(scope="module")
def sandbox(image):
    """Puts the calling thread on a network that leads nowhere, with an empty /run, and removes all containers after."""
    with ExitStack() as stack:
        home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        stack.callback(os.close, home)
        assert _libc.unshare(_NEW_NETWORK) == 0
        stack.callback(_libc.setns, home, _NEW_NETWORK)
        run("ip", "link", "set", "lo", "up")
        run("mount", "--types=tmpfs", "--options=mode=755", "none", "/run")
        stack.callback(run, "umount", "--lazy", "/run")
        stack.callback(_remove_containers)
        _remove_containers()  # of a run that was killed
        yield


def _remove_containers():
    for container in run("podman", "ps", "--all", "--format={{.Names}}").split():
        logs = attempt("podman", "logs", "--tail=40", container)
        print(container, logs.stdout, logs.stderr, sep="\n")  # shown if a test failed
    run("podman", "pod", "rm", "--all", "--force", "--time=0")
    run("podman", "rm", "--all", "--force", "--time=0")
    run("podman", "volume", "rm", "--all", "--force")
