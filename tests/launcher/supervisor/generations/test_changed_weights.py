"""Weights that change underneath the server are loaded as by a reload."""

import signal

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import hang, in_phase, make_config


def overwrite(server, replica=0):
    server.weights.checksum += 1
    server.shard(replica).fail(Cause.WEIGHTS_CHANGED, exit_code=75)


@pytest.mark.parametrize("crowded", [[], ["cpu"]], ids=["room", "no room"])
def test_they_are_loaded_under_the_config_in_force_although_old_requests_remain(serve, crowded):
    server = serve({"supervisor.max_restarts": 0}, crowded=crowded)
    server._config = make_config({"model.id": "half/edited"})
    server.router.requests.add(1)
    overwrite(server)
    server.run_until_event("reloaded")
    server.run_until_ready()
    assert (server.shard().assignment.plan.model.name, list(server.view.generations)) == ("some/model", [2])


def test_a_replica_that_still_has_the_old_ones_finishes_the_old_requests(serve):
    server = serve({"shards.replicas": 2})
    survivor = server.shard(replica=1)
    server.router.requests.add(1)
    overwrite(server)
    server.run_for(5)
    assert (server.status.reload.state, survivor.killed_at, server.open_generation) == ("draining", None, 2)


def test_a_file_that_is_still_being_written_is_waited_for_while_new_requests_wait(serve):
    server = serve()
    server.problems = ["it is truncated"]
    overwrite(server)
    server.run_for(20)
    assert (server.open_generation, server.status.state) == (0, "recovering")
    server.problems = []
    server.run_until_event("reloaded")


def test_if_the_old_bytes_come_back_the_old_generation_goes_on(serve):
    server = serve()
    server.shard().fail(Cause.WEIGHTS_CHANGED, exit_code=75)
    server.run_until_recovered()
    assert (server.shard().generation, server.open_generation, list(server.view.generations)) == (1, 1, [1])


def test_the_server_gives_up_after_the_recovery_timeout_or_in_a_drain(serve):
    server = serve({"supervisor.recovery_timeout": 10})
    server.problems = ["it is truncated"]
    overwrite(server)
    assert "recovery_timeout: it is truncated" in str(server.run_until_stopped())

    server = serve()
    server.router.requests.add(1)
    server.signal(signal.SIGTERM)
    server.run_for(1)
    overwrite(server)
    assert server.run_until_stopped().exit_code == 75


def test_a_change_in_the_middle_of_a_reload_fails_that_reload_and_is_then_loaded(serve):
    server = serve({"shards.replicas": 2})
    server.faults["shard"] = in_phase(Phase.LOADING, hang, times=1, generation=2)
    server.reload(make_config({"shards.replicas": 2}))
    server.run_until(lambda: any(shard.phase == Phase.SERVING for shard in server.shards(generation=2)))
    server.run_for(0.1)
    server.weights.checksum += 1
    for shard in server.shards():
        shard.fail(Cause.WEIGHTS_CHANGED, exit_code=75)
    server.run_until_event("reloaded")
    assert server.status.generation == 3


def test_a_change_while_a_kept_replica_finishes_old_requests_is_loaded_at_once(serve):
    server = serve()
    server.router.requests.add(1)
    server.reload(make_config({"server.max_queue": 7}))
    server.run_until(lambda: server.status.reload.state == "draining")
    overwrite(server)
    server.run_until(lambda: (server.status.generation, server.status.state) == (3, "ready"))
