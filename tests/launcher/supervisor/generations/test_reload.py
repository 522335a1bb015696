"""The order of a reload's steps, and the way back from each of them."""

import signal

import pytest

from launcher.errors import StartError
from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import hang, in_phase, make_config, worker

FAILED = "reload failed; the old config stays"
NEW = {"model.id": "new/model"}
PAUSED = 0  # as the generation of the intake


def segfault(shard):
    shard.die(signal.SIGSEGV)


def record_stages(server):
    """Returns a list that grows by each new triple of the intake and the counts of old and new replicas that serve."""
    stages = []

    def note(_router):
        serving = [route.replica.generation for route in server.view.routes if route.endpoint]
        stage = (server.open_generation, serving.count(1), serving.count(2))
        if stages[-1:] != [stage]:
            stages.append(stage)

    server.faults["router"] = note
    return stages


def test_with_room_the_new_replica_serves_first_and_the_old_one_stays_for_its_requests(serve):
    server = serve()
    old = server.shard()
    server.router.requests.add(1)
    stages = record_stages(server)
    server.reload(make_config(NEW))
    server.run_for(3)
    assert server.status.reload.state == "draining"
    assert server.router.config.model.id == "new/model"
    assert old.killed_at is None
    server.router.requests.clear()
    server.run_until_event("reloaded")
    assert stages == [(1, 1, 0), (2, 1, 1), (2, 0, 1)]
    assert server.view.reloads == {"done": 1}


def test_without_room_new_requests_wait_and_the_old_replica_finishes_and_is_gone_first(serve):
    server = serve(crowded=["cpu"])
    old = server.shard()
    old.seconds_to_die = 2
    server.router.requests.add(1)
    stages = record_stages(server)
    server.reload(make_config(NEW))
    server.run_for(3)
    assert old.killed_at is None
    server.router.requests.clear()
    server.run_until_event("reloaded")
    assert stages == [(1, 1, 0), (PAUSED, 1, 0), (PAUSED, 0, 0), (2, 0, 1)]
    assert server.shard().started_at >= old.killed_at + 2


def test_full_gpus_are_taken_one_at_a_time_and_the_switch_comes_at_half(serve):
    four = {"shards.replicas": 4}
    server = serve(four, gpus=4, crowded=[f"GPU-{index}" for index in range(4)])
    stages = record_stages(server)
    server.reload(make_config(four))
    server.run_until_event("reloaded")
    server.run_until_ready()
    before_the_switch = [stage for stage in stages if stage[0] != 2]
    assert before_the_switch == [(1, 4, 0), (1, 3, 0), (1, 2, 1)]
    assert stages[len(before_the_switch)] == (2, 2, 2)
    assert stages[-1] == (2, 0, 4)


def test_the_switch_waits_until_the_router_has_the_new_model(serve):
    server = serve()
    server.router.hung = True
    server.reload(make_config(NEW))
    server.run_for(1.5)
    assert [shard.phase for shard in server.shards(generation=2)] == [Phase.SERVING]
    server.router.hung = False
    server.run_for(0.02)
    assert server.open_generation == 1
    server.run_until_event("reloaded")


@pytest.mark.parametrize("crowded", [[], ["cpu"]], ids=["room", "no room"])
def test_a_start_that_fails_restores_the_old_model_at_no_cost_in_restarts(serve, crowded):
    no_restarts = {"supervisor.max_restarts": 0}
    fault = in_phase(Phase.LOADING, segfault, generation=2)
    server = serve(no_restarts, crowded=crowded, faults={"shard": fault})
    server.reload(make_config({**NEW, **no_restarts}))
    assert "SIGSEGV" in server.run_until_event(FAILED)["reason"]
    server.run_until_ready()
    assert server.shard().generation == 1
    assert server.open_generation == 1
    assert server.router.config.model.id == "some/model"

    server.signal(signal.SIGHUP)
    assert server.run_until_event("reloaded")["generation"] == 3
    assert server.view.reloads == {"failed": 1, "done": 1}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (StartError("line 1: not TOML"), "line 1: not TOML"),
        (make_config({"server.host": "127.0.0.2"}), "only a restart can change server.host"),
        (make_config({"log.format": "json"}), "only a restart can change log.format"),
        (make_config(workers=[worker("w")]), "only a restart can change whether there is a model"),
        (make_config(NEW), "no such model"),
    ],
    ids=["unreadable", "host", "log format", "no model", "refused by preflight"],
)
def test_a_bad_config_changes_nothing(serve, config, reason):
    server = serve(crowded=["cpu"])
    server.problems = ["no such model"]
    stages = record_stages(server)
    server.reload(config)
    assert server.run_until_event(FAILED)["reason"] == reason
    server.run_for(1)
    assert stages == [(1, 1, 0)]


def test_a_config_on_a_mount_that_hangs_fails_the_reload_only(serve):
    server = serve()
    server.reactor.threads_hang = True
    server.signal(signal.SIGHUP)
    assert "reading the config did not finish" in server.run_until_event(FAILED)["reason"]
    assert server.status.state == "ready"


def test_signals_during_a_start_or_a_reload_become_one_more_reload_after_it(start):
    server = start()
    server.signal(signal.SIGHUP)
    server.run_until_event("reloading")
    assert server.events("replica ready")
    server.signal(signal.SIGHUP)
    server.signal(signal.SIGHUP)
    server.run_for(3)
    assert [event["generation"] for event in server.events("reloaded")] == [2, 3]


def test_a_reload_under_way_saves_a_server_whose_last_replica_gives_up(serve):
    server = serve({"supervisor.max_restarts": 0})
    old = server.shard()
    server.reload(make_config(NEW))
    server.run_until_event("reloading")
    segfault(old)
    server.run_until_event("reloaded")
    assert server.run_until_ready().shard().generation == 2


def test_a_stop_gives_up_the_new_generation_and_drains_the_old_one(serve):
    server = serve(faults={"shard": in_phase(Phase.LOADING, hang, generation=2)})
    server.router.requests.add(1)
    server.reload(make_config(NEW))
    server.run_for(1)
    server.signal(signal.SIGTERM)
    assert server.run_until_event(FAILED)["reason"] == "the server is stopping"
    server.run_for(1)
    assert [shard.generation for shard in server.shards()] == [1]
    server.router.requests.clear()
    assert server.run_until_stopped() is None
