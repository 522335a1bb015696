"""A reload leaves alone the replicas that its change does not concern."""

import signal

import pytest

from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import in_phase, make_config

FOR_THE_ROUTER = {"server.max_queue": 7}
FAILED = "reload failed; the old config stays"


def reload(server, settings):
    server.reload(make_config(settings))
    server.run_until_event("reloaded")
    server.run_for(1)


@pytest.mark.parametrize("settings", [FOR_THE_ROUTER, {"supervisor.max_restarts": 1}, {"log.level": "debug"}])
def test_a_change_that_no_shard_reads_replaces_none_and_still_advances_the_generation(serve, settings):
    server = serve()
    shard = server.shard()
    server.reload(make_config(settings))
    server.run_until(lambda: server.status.reload.state == "done")
    assert (server.shards(), server.status.generation, server.status.state) == ([shard], 2, "ready")
    shard.die(signal.SIGKILL)
    server.run_until(lambda: server.shards(generation=2))


@pytest.mark.parametrize("settings", [{}, {"model.id": "other/model"}, {"shards.threads": 3}])
def test_no_change_or_one_for_the_shards_replaces_them(serve, settings):
    server = serve()
    reload(server, settings)
    assert server.shard().generation == 2


@pytest.mark.parametrize(
    ("before", "after", "generation"),
    [
        ({}, {"checksum": 2}, 2),
        ({}, {"mtime_ns": 5}, 1),
        ({"stride": 9}, {"mtime_ns": 5}, 2),
    ],
    ids=["new bytes", "touched", "touched, and too large to be read whole"],
)
def test_new_weights_are_picked_up_whatever_else_has_changed(start, before, after, generation):
    server = start()
    server.weights.MergeFrom(type(server.weights)(**before))
    server.run_until_ready()
    server.weights.MergeFrom(type(server.weights)(**after))
    reload(server, FOR_THE_ROUTER)
    assert server.shard().generation == generation


def test_a_replica_under_a_remedy_is_replaced(serve):
    server = serve(faults={"shard": in_phase(Phase.OPENING_DEVICE, lambda shard: shard.die(signal.SIGILL), times=1)})
    assert server.status.remedies
    reload(server, FOR_THE_ROUTER)
    assert (server.shard().assignment.cpu_isa, list(server.status.remedies)) == ("avx512", [])


def test_adding_and_removing_a_gpu_leaves_the_other_replica_running(serve):
    server = serve(gpus=2, crowded=["GPU-0"])
    first = server.shard()
    reload(server, {"shards.replicas": 2})
    assert [shard.generation for shard in server.shards()] == [1, 2]
    reload(server, {"shards.replicas": 1})
    assert server.shards() == [first]


def test_a_reload_that_fails_takes_no_kept_replica_along(serve):
    server = serve(gpus=2)
    first = server.shard()
    server.faults["shard"] = in_phase(Phase.LOADING, lambda shard: shard.die(signal.SIGSEGV), generation=2)
    server.reload(make_config({"shards.replicas": 2}))
    server.run_until_event(FAILED)
    server.run_for(1)
    assert (server.shards(), server.status.state) == ([first], "ready")


def test_a_plan_that_the_router_cannot_load_fails_only_the_reload(serve):
    server = serve()
    server.router.unloadable[2] = "no tokenizer"
    server.reload(make_config({"model.id": "other/model"}))
    assert server.run_until_event(FAILED)["reason"] == "no tokenizer"
    assert server.incidents() == []
