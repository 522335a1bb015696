"""The reload command, and commands about replicas beside reloads, on a fake clock."""

import signal

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import in_phase, make_config, model

TWO = {"shards.replicas": 2}


def test_a_reload_shows_its_stages_and_ends_with_its_outcome(serve):
    server = serve()
    server.router.requests.add(1)
    details = []
    command = server.give("reload")
    server.faults["router"] = lambda _: details.extend(each.detail for each in server.status.commands)
    server.run_for(5)
    assert [detail.split()[0] for detail in dict.fromkeys(details)] == ["checking", "starting", "the"]
    server.router.requests.clear()
    assert server.run_until_ended(command).state == "done"

    server.write_config(ValueError("line 3 is wrong"))
    failure = server.run_command("reload")
    assert (failure.state, failure.detail, server.command(command).state) == ("failed", "line 3 is wrong", "done")


def test_reloads_that_are_asked_while_another_runs_share_the_next_one_and_its_outcome(serve):
    server = serve()
    server.router.requests.add(1)
    server.signal(signal.SIGHUP)
    server.run_until(lambda: server.status.reload.state == "draining")
    server.problems = ["no such model"]
    commands = [server.give("reload"), server.give("reload")]
    server.run_for(1)
    server.router.requests.clear()
    assert [server.run_until_ended(command).detail for command in commands] == ["no such model"] * 2
    assert dict(server.view.reloads) == {"done": 1, "failed": 1}


def test_a_reload_that_is_asked_during_the_start_follows_it(start):
    server = start()
    server.run_until(lambda: server.status.state == "starting")
    assert server.run_command("reload").state == "done"
    assert server.status.generation == 2


@pytest.mark.parametrize("crowded", [[], ["GPU-0", "GPU-1", "GPU-2"]], ids=["room", "no room"])
@pytest.mark.parametrize("change", [{}, {"server.max_queue": 9}, {"model.id": "other/model"}], ids=str)
@pytest.mark.parametrize("drained", [0, 2])
def test_a_drained_replica_gets_no_process_from_a_reload(serve, crowded, change, drained):
    settings = {"shards.replicas": 3}
    server = serve(settings, gpus=3, crowded=crowded)
    server.run_command("drain", drained)
    started = len(server.started)
    serving = set()
    server.faults["router"] = lambda _: serving.add(any(route.endpoint for route in server.view.routes))
    server.write_config(make_config(settings | change))
    assert server.run_command("reload").state == "done"
    server.run_until_ready()
    new = [each.assignment.replica for each in server.started[started:] if each.role == "shard"]
    assert sorted(new) == ([] if "server.max_queue" in change else sorted({0, 1, 2} - {drained}))
    assert (server.replica_states()[drained], serving) == ("drained", {True})

    assert server.run_command("resume", drained).state == "done"
    assert server.shard(drained).generation == 2


def test_a_drained_replica_is_no_reason_to_replace_another_that_shares_its_device(serve):
    server = serve(TWO, crowded=["cpu"])
    server.run_command("drain", 1)
    shard = server.shard(0)
    server.write_config(make_config(TWO | {"server.max_queue": 9}))
    assert (server.run_command("reload").state, server.shards()) == ("done", [shard])


def test_it_stays_drained_when_a_reload_fails_and_the_old_replicas_come_back(serve):
    server = serve(TWO | {"supervisor.max_restarts": 0}, crowded=["cpu"])
    server.run_command("drain", 0)
    server.faults["shard"] = in_phase(Phase.LOADING, lambda shard: shard.fail(Cause.EXCEPTION), generation=2)
    assert server.run_command("reload").state == "failed"
    assert server.run_until_ready().replica_states() == ["drained", "ready"]


def test_a_reload_that_would_leave_only_drained_replicas_fails_with_advice(serve):
    server = serve(TWO)
    server.run_command("drain", 0)
    server.write_config(make_config())
    failure = server.run_command("reload")
    assert (failure.state, "`launcher resume 0`" in failure.detail) == ("failed", True)
    assert server.run_until_ready().replica_states() == ["drained", "ready"]


def test_the_id_of_a_drained_replica_that_a_reload_removes_is_free_again(serve):
    server = serve(TWO)
    server.run_command("drain", 1)
    for config in (make_config(), make_config(TWO)):
        server.write_config(config)
        assert server.run_command("reload").state == "done"
    assert server.run_until_ready().replica_states() == ["ready", "ready"]


def test_it_stays_drained_through_a_reload_about_another_model(serve):
    models = [model("a", shards={"replicas": 2, "tensor_parallel": 1})]
    server = serve(models=[*models, model("b")])
    server.run_command("drain", 0)
    server.write_config(make_config(models=[model("c"), *models]))
    assert server.run_command("reload").state == "done"
    assert server.run_until_ready().replica_states() == ["drained", "ready", "ready"]


def test_a_reload_mends_a_model_that_has_only_a_drained_replica_left_and_spares_the_others(serve):
    models = [model("a", shards={"replicas": 2, "tensor_parallel": 1}), model("b")]
    server = serve({"supervisor.max_restarts": 0}, models=models)
    server.run_command("drain", 0)
    others = server.shards_of("b")
    server.shards_of("a")[0].die(signal.SIGKILL)
    server.run_until(lambda: server.states() == {"a": "failed", "b": "ready"})
    assert server.run_command("reload").state == "done"
    assert server.run_until_ready().replica_states() == ["drained", "ready", "ready"]
    assert server.shards_of("b") == others


def test_a_command_waits_for_a_reload_that_is_changing_replicas(serve):
    server = serve(TWO)
    server.router.requests.add(1)
    server.signal(signal.SIGHUP)
    server.run_until(lambda: server.status.reload.state == "starting")
    command = server.give("drain", 1)
    server.run_for(5)
    assert server.command(command).detail == "waiting for the reload that is under way"
    server.router.requests.clear()
    assert server.run_until_ended(command).state == "done"
    assert [(shard.generation, shard.assignment.replica) for shard in server.shards()] == [(2, 0)]


def test_a_reload_waits_for_a_replica_that_is_draining(serve):
    server = serve(TWO)
    server.router.busy_replicas.add(1)
    commands = [server.give("reload"), server.give("drain", 1)]
    server.run_for(5)
    assert (server.status.reload.state, server.replica_states()) == ("checking", ["ready", "draining"])
    assert server.command(commands[0]).detail.endswith("waiting for a replica that is draining")
    server.router.busy_replicas.clear()
    assert [server.run_until_ended(command).state for command in commands] == ["done", "done"]
    assert server.replica_states() == ["ready", "drained"]


@pytest.mark.parametrize("command", [("restart", 0), ("resume", 1)])
def test_a_start_that_finds_changed_weights_is_done_once_they_are_loaded(serve, command):
    server = serve(TWO)
    server.run_command("drain", 1)
    server.weights.checksum += 1
    server.faults["shard"] = in_phase(Phase.LOADING, lambda shard: shard.fail(Cause.WEIGHTS_CHANGED, 75), generation=1)
    assert server.run_command(*command).state == "done"
    server.run_until_ready()
    assert server.shard(command[1]).generation == 2
    assert len(server.shards(generation=2)) == (1 if command[0] == "restart" else 2)
