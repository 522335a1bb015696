"""Which shards get the same file of packed matrices, and when the supervisor lets go of one."""

import os
import signal
from contextlib import suppress

import pytest

from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import in_phase, make_config


def file_of(shard):
    return os.stat(shard.assignment.repack_file).st_ino


def is_held(inode):
    for descriptor in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{descriptor}"
        with suppress(FileNotFoundError):
            if "packed weights" in os.readlink(path) and os.stat(path).st_ino == inode:
                return True
    return False


def reload(server, settings):
    server.reload(make_config(settings))
    server.run_until_event("reloaded")
    server.run_for(1)


def test_each_rank_has_one_file_for_all_replicas_and_restarts(serve):
    server = serve({"shards.replicas": 2, "shards.tensor_parallel": 2})
    files = [file_of(server.shard(0, rank)) for rank in (0, 1)]
    assert files[0] != files[1]
    for _ in range(3):
        server.shard().die(signal.SIGKILL)
        server.run_until_recovered()
    for replica in (0, 1):
        assert [file_of(server.shard(replica, rank)) for rank in (0, 1)] == files


def test_a_gpu_has_none(serve):
    assert serve(gpus=1).shard().assignment.repack_file == ""


@pytest.mark.parametrize("crowded", [[], ["cpu"]])
@pytest.mark.parametrize("settings", [{}, {"shards.threads": 3}, {"server.max_queue": 7}])
def test_a_reload_that_packs_the_same_keeps_it(serve, settings, crowded):
    server = serve(crowded=crowded)
    file = file_of(server.shard())
    reload(server, settings)
    server.shard().die(signal.SIGKILL)
    server.run_until_recovered()
    assert file_of(server.shard()) == file


CHANGES = {
    "bytes": lambda plan: setattr(plan.model.weights[0], "checksum", 2),
    "config.json": lambda plan: setattr(plan.model, "config_json", "{}"),
    "quantize": lambda plan: setattr(plan, "quantize", "int4"),
    "weight type": lambda plan: setattr(plan.replicas[0], "weight_dtype", "bfloat16"),
    "ranks": lambda plan: plan.replicas[0].devices.append("cpu"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_reload_that_packs_otherwise_frees_it(serve, change):
    server = serve()
    file = file_of(server.shard())
    assert is_held(file)
    server.edit_plan = CHANGES[change]
    reload(server, {})
    assert not is_held(file)


def test_without_room_for_two_it_is_freed_before_the_new_shard_loads(serve):
    server = serve(crowded=["cpu"])
    file = file_of(server.shard())
    held = []
    server.faults["shard"] = in_phase(Phase.LOADING, lambda _: held.append(is_held(file)))
    server.edit_plan = CHANGES["quantize"]
    reload(server, {})
    assert held == [False]


def test_a_reload_that_fails_frees_its_own_and_keeps_the_old(serve):
    server = serve()
    old = file_of(server.shard())
    new = []
    server.faults["shard"] = in_phase(
        Phase.LOADING, lambda shard: (new.append(file_of(shard)), shard.die(signal.SIGKILL)), generation=2
    )
    server.edit_plan = CHANGES["quantize"]
    server.reload(make_config())
    server.run_until_event("reload failed; the old config stays")
    server.run_for(1)
    assert (is_held(old), is_held(new[0])) == (True, False)


@pytest.mark.parametrize(("number", "is_kept"), [(signal.SIGKILL, True), (signal.SIGBUS, False)])
def test_a_crash_at_the_first_use_of_the_matrices_discards_it(serve, number, is_kept):
    server = serve()
    file = file_of(server.shard())
    server.faults["shard"] = in_phase(Phase.WARMING_UP, lambda shard: shard.die(number), times=1)
    server.shard().die(signal.SIGKILL)
    server.run_until_incident()
    server.run_until_recovered()
    assert (file_of(server.shard()) == file, is_held(file)) == (is_kept, is_kept)


def test_a_shard_that_keeps_crashing_while_it_serves_discards_it(serve):
    server = serve()
    file = file_of(server.shard())
    kept = []
    for _ in range(3):
        server.shard().die(signal.SIGBUS)
        server.run_until_recovered()
        kept.append(is_held(file))
    assert kept == [True, True, False]
