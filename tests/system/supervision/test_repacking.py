"""Packed weights are made once, and live in the supervisor's memory for as long as a generation needs them."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.streams import GATE, Stream, held_stream, release

COUNT_PACKING = """
@around("shard.models.conversion:Conversion.to_packed")
def count(to_packed, *arguments):
    with open(folder / "packed", "a") as file:
        print(os.getpid(), file=file)
    return to_packed(*arguments)
"""
SIGNAL_IN_THE_THIRD_MATRIX = """
writes = []

@around("shard.models.record_file:RecordFile._write")
def write(write, *arguments):
    write(*arguments)
    writes.append(1)
    if len(writes) == 9 and once():
        crash(signal.{})
"""
SAMPLED = {"temperature": 1, "seed": 1}
INT8 = {"model.quantize": "int8"}


def times_packed(server):
    return len((server.folder / "packed").read_text().split())


def files_held_by(pid):
    """The inode of each descriptor."""
    inodes = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "packed weights" in os.readlink(path):
                inodes.append(path.stat().st_ino)
    return inodes


def files_mapped_by(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if "packed weights" in line and line.split()[1] == "r--s"}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_restarted_shard_maps_what_the_first_has_packed(launch, ranks):
    server = launch({**INT8, "shards.tensor_parallel": ranks}, fault=GATE + COUNT_PACKING)
    expected = Stream(server, "a", **SAMPLED).result()
    packed = times_packed(server)
    stream = held_stream(server, "a", **SAMPLED)
    server.kill_shard()
    release(server)
    assert stream.result() == expected
    server.wait_restarts(1)
    assert times_packed(server) == packed


@pytest.mark.parametrize(
    ("name", "cause"), [("SIGKILL", "killed"), pytest.param("SIGSTOP", "stalled", marks=pytest.mark.long)]
)
def test_two_replicas_share_one_copy_although_one_of_them_fails_while_it_writes(launch, name, cause):
    settings = {**INT8, "shards.replicas": 2, "supervisor.startup_stall_timeout": 10}
    server = launch(settings, fault=SIGNAL_IN_THE_THIRD_MATRIX.format(name))
    server.wait(lambda: [each["state"] for each in server.status()["replicas"]] == ["ready"] * 2, "both replicas")
    assert server.incidents("cause") == [(cause,)]
    (file,) = set(files_held_by(server.process.pid))
    assert [files_mapped_by(server.shard(replica)["pid"]) for replica in (0, 1)] == [{file}] * 2
    streams = [Stream(server, "a", **SAMPLED) for _ in range(4)]
    expected = Stream(launch(INT8), "a", **SAMPLED).result()
    assert [stream.result() for stream in streams] == [expected] * 4


def test_a_reload_packs_again_only_if_it_must_and_leaves_nothing_behind(launch, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('[model]\nquantize = "int8"')
    server = launch(arguments=[config], fault=COUNT_PACKING)
    before = files_held_by(server.process.pid)
    packed = times_packed(server)
    expected = Stream(server, "a", **SAMPLED).result()

    def reload(text, count):
        config.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        server.wait_event("reloaded", count)
        server.wait(lambda: len(files_held_by(server.process.pid)) == len(before), "the old descriptors to be closed")
        return files_held_by(server.process.pid)

    assert reload('[model]\nquantize = "int8"\n[shards]\nmax_batch_size = 3', 1) == before
    assert (times_packed(server), Stream(server, "a", **SAMPLED).result()) == (packed, expected)
    assert set(reload('[model]\nquantize = "int4"', 2)).isdisjoint(before)
    assert times_packed(server) == 2 * packed
