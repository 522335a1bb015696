"""A drain takes cards out of service, whichever replicas a reload gives them to. On a fake clock."""

import pytest

from shard_proto.v1.control_pb2 import Xid
from tests.launcher.supervisor.fake_server import make_config, model, worker


def on(*gpus, ranks=1):
    return {"shards.gpus": list(gpus), "shards.replicas": len(gpus) // ranks, "shards.tensor_parallel": ranks}


def model_on(name, *gpus, **keys):
    return model(name, shards={"gpus": list(gpus), "replicas": len(gpus), "tensor_parallel": 1}, **keys)


def used(processes):
    """The GPUs of these shards and monitors."""
    gpus = {gpu for each in processes if each.role == "monitor" for gpu in each.gpus}
    assignments = [each.assignment for each in processes if each.role == "shard"]
    return gpus | {gpu for each in assignments for gpu in each.plan.replicas[each.replica].devices}


def reload(server, *settings, **tables):
    server.write_config(make_config(*settings, **tables))
    command = server.run_command("reload")
    server.run_until_ready()
    return command


def device_states(server):
    return {device.id: device.state for device in server.status.devices}


def test_a_drain_is_done_only_once_the_monitor_has_let_go_of_the_card(serve):
    server = serve(on(0, 1), gpus=2)
    (monitor,) = server.living("monitor")
    monitor.seconds_to_die = 3
    assert (server.run_command("drain", 1).state, monitor.gone) == ("done", True)
    server.run_for(1)
    assert (used(server.living("monitor")), device_states(server)["GPU-1"]) == ({"GPU-0"}, "drained")
    server.run_command("resume", 1)
    assert (used(server.living("monitor")), device_states(server)["GPU-1"]) == ({"GPU-0", "GPU-1"}, "in_use")
    assert server.incidents() == []


@pytest.mark.parametrize("crowded", [[], ["GPU-0", "GPU-1", "GPU-2"]], ids=["room", "no room"])
@pytest.mark.parametrize(
    ("settings", "states"),
    [
        (on(1, 2, 0), ["ready", "ready", "drained"]),
        (on(1, 0), ["ready", "drained"]),
        (on(1, 2), ["ready", "ready"]),
        (on(1), ["ready"]),
        (on(1, 2, 3, 0, ranks=2), ["ready", "drained"]),
    ],
    ids=str,
)
def test_the_drain_follows_the_card_through_a_reload(serve, crowded, settings, states):
    server = serve(on(0, 1, 2), gpus=4, crowded=crowded)
    server.run_command("drain", 0)
    started = len(server.started)
    assert (reload(server, settings).state, server.replica_states()) == ("done", states)
    assert "GPU-0" not in used(server.started[started:])
    if "drained" in states:
        assert server.run_command("resume", states.index("drained")).state == "done"
        assert "GPU-0" in used(server.shards())


def test_the_old_configs_monitor_leaves_alone_a_card_that_the_new_config_has_dropped(serve):
    server = serve(on(0, 1), gpus=2)
    server.run_command("drain", 0)
    started = len(server.started)
    server.router.requests.add(1)
    server.reload(make_config(on(1)))
    server.run_for(5)
    assert (server.status.reload.state, used(server.started[started:])) == ("draining", {"GPU-1"})


def test_a_card_that_has_lost_its_replica_stands_in_for_no_other(serve):
    server = serve({"shards.replicas": 3}, gpus=3)
    server.run_command("drain", 2)
    started = len(server.started)
    reload(server, {"shards.replicas": 1})
    server.living("monitor")[0].report(xid=Xid(uuid="GPU-0", number=79))
    server.run_until_recovered()
    assert used(server.shards()) == {"GPU-1"}
    server.living("monitor")[0].report(xid=Xid(uuid="GPU-1", number=79))
    assert "no other is free" in str(server.run_until_stopped())
    assert "GPU-2" not in used(server.started[started:])


def test_a_card_stays_drained_while_it_is_idle_and_is_forgotten_once_the_config_leaves_it_out(serve):
    server = serve({"shards.replicas": 2}, gpus=2)
    server.run_command("drain", 1)
    reload(server, {"shards.replicas": 1})
    assert "a reload that leaves it out of shards.gpus" in reload(server, on(1)).detail
    reload(server, {"shards.replicas": 2})
    assert server.replica_states() == ["ready", "drained"]
    reload(server, on(0))
    reload(server, on(0, 1))
    assert server.replica_states() == ["ready", "ready"]


@pytest.mark.parametrize(
    "tables",
    [
        {"models": [model_on("a", 0, 1), model_on("b", 1)]},
        {"models": [model_on("a", 0, 1), model_on("b", 1, load="demand")]},
        {"models": [model_on("a", 0)], "workers": [worker("w", gpus=[1])]},
    ],
    ids=["a model", "a model on demand", "a worker"],
)
def test_a_reload_that_needs_the_drained_card_fails_with_advice(serve, tables):
    server = serve(models=[model_on("a", 0, 1)], gpus=2)
    server.run_command("drain", 1)
    started = len(server.started)
    failure = reload(server, **tables)
    assert failure.state == "failed"
    assert failure.detail.endswith("put GPU-1 back into service with `launcher resume 1`")
    assert ("GPU-1" in used(server.started[started:]), server.living("worker")) == (False, [])
    assert server.replica_states() == ["ready", "drained"]


def test_a_shared_card_is_out_of_service_once_all_its_replicas_are_drained(serve):
    models = [model_on("a", 0, 1), model_on("b", 0, 1, load="demand")]
    server = serve(models=models, gpus=2)
    assert server.run_command("drain", 1).detail == "its cards stay in service for replica 3 of b"
    reload(server, models=models)
    assert (server.replica_states(), device_states(server)["GPU-1"]) == (["ready", "drained"], "free")
    assert (server.run_command("drain", 3).detail, device_states(server)["GPU-1"]) == ("", "drained")


def test_the_card_that_took_the_place_of_a_retired_one_is_the_one_that_is_drained(serve):
    server = serve({"shards.replicas": 2}, gpus=3)
    server.living("monitor")[0].report(xid=Xid(uuid="GPU-0", number=79))
    server.run_until_recovered()
    server.run_command("drain", 0)
    assert device_states(server) == {"GPU-0": "retired", "GPU-1": "in_use", "GPU-2": "drained"}
    reload(server, on(1, 2))
    assert server.replica_states() == ["ready", "drained"]


def test_a_drain_ends_when_a_reload_gives_its_id_to_another_card(serve):
    server = serve(on(0, 1), gpus=2)
    server.shard(0).seconds_to_die = 4
    command = server.give("drain", 0)
    server.run_until(lambda: server.replica_states()[0] == "drained")
    reload(server, on(1, 0))
    assert server.run_until_ended(command).state == "done"
