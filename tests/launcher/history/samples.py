"""Incidents to store, and ways to look at a history."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from launcher.history.format import Run
from launcher.history.reader import read_history
from launcher.history.store import Store
from launcher.records import as_dict
from shard_proto.v1.inference_pb2 import Incident

RUN = Run(id="abc", http_port=8000)


def incident(summary="it died", **fields):
    defaults = {"time": "2026-01-01T00:00:00Z", "cause": "killed", "process": "shard", "phase": "serving"}
    return as_dict(Incident(summary=str(summary), **defaults | fields))


def read_with_remarks(state_dir):
    store = Store(state_dir / "history")
    return [json.loads(entry.json) for entry in read_history(store)], store.remarks


def read(state_dir):
    incidents, remarks = read_with_remarks(state_dir)
    assert remarks == []
    return incidents


def summaries(state_dir):
    return [each["summary"] for each in read(state_dir)]


@contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "none", folder]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, leaving=0):
    room = os.statvfs(disk)
    (disk / "ballast").write_bytes(bytes(room.f_bavail * room.f_frsize - leaving))


@contextmanager
def hung_mount(folder):
    """A FUSE file system whose server never answers. Leaving the block fails all that waits for it."""
    folder.mkdir()
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        pytest.skip(f"a hung mount needs FUSE: {error}")
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    mount = ["mount", "--internal-only", "--no-canonicalize", "-t", "fuse", "-o", options, "none", folder]
    is_mounted = subprocess.run(mount, pass_fds=[device], capture_output=True, check=False).returncode == 0
    try:
        if not is_mounted:
            pytest.skip("a hung mount needs root")
        yield folder
    finally:
        os.close(device)
        if is_mounted:
            subprocess.run(["umount", "--lazy", "--no-canonicalize", folder], check=True)
