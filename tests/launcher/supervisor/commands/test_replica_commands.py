"""Drain, resume and restart, on a fake clock."""

import signal

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import hang, in_phase, model

TWO = {"shards.replicas": 2}
BRITTLE = {**TWO, "supervisor.max_restarts": 0}


def begin_draining(server, action="drain", replica=1):
    """Gives a command that must wait for a request."""
    server.router.busy_replicas.add(replica)
    command = server.give(action, replica)
    server.run_until(lambda: server.replica_states()[replica] == "draining")
    return command


def test_a_drain_waits_for_the_requests_and_then_for_every_rank_to_be_gone(serve):
    server = serve({**TWO, "shards.tensor_parallel": 2})
    ranks = [server.shard(1, 0), server.shard(1, 1)]
    ranks[1].seconds_to_die = 1
    command = begin_draining(server)
    server.run_for(10)
    assert [route.is_closed for route in server.view.routes] == [False, True]
    assert [rank.killed_at for rank in ranks] == [None, None]

    server.router.busy_replicas.clear()
    assert server.run_until_ended(command).state == "done"
    assert all(rank.gone for rank in ranks)
    server.run_for(30)
    assert (server.replica_states(), len(server.shards())) == (["ready", "drained"], 2)
    assert (server.status.state, server.status.detail, server.states()) == ("ready", "", {"some/model": "ready"})

    assert server.run_command("resume", 1).state == "done"
    assert (server.replica_states(), server.status.replicas[1].restarts) == (["ready", "ready"], 0)
    assert server.incidents() == []


def test_requests_that_outlast_the_drain_timeout_move_and_are_not_suspected_of_an_earlier_crash(serve):
    server = serve({**TWO, "supervisor.drain_timeout": 5})
    server.shard(1).progress.busy = 1
    server.shard(1).die(signal.SIGSEGV)
    server.run_until_recovered()
    assert server.view.routes[1].requests_suspected
    began = server.now
    assert server.run_until_ended(begin_draining(server)).state == "done"
    assert 5 <= server.now - began < 6
    assert not server.view.routes[1].requests_suspected


def test_the_last_replica_that_serves_is_not_drained_even_by_two_commands_at_once(serve):
    server = serve(TWO)
    first, second = server.give("drain", 0), server.give("drain", 1)
    assert server.run_until_ended(first).state == "done"
    refusal = server.command(second)
    assert refusal.state == "refused"
    assert "launcher restart 1" in refusal.detail
    assert server.replica_states() == ["drained", "ready"]


def test_a_drain_is_taken_back_if_the_other_replica_fails_meanwhile(serve):
    server = serve(TWO)
    shard = server.shard(1)
    command = begin_draining(server)
    server.shard(0).die(signal.SIGKILL)
    assert server.run_until_ended(command).state == "failed"
    assert (server.replica_states()[1], server.view.routes[1].is_closed, shard.killed_at) == ("ready", False, None)


@pytest.mark.parametrize(("action", "state"), [("drain", "drained"), ("restart", "ready")])
def test_a_crash_of_a_draining_replica_only_ends_the_wait(serve, action, state):
    server = serve(BRITTLE)
    command = begin_draining(server, action)
    server.shard(1).die(signal.SIGKILL)
    assert server.run_until_ended(command).state == "done"
    assert (server.replica_states(), len(server.incidents())) == (["ready", state], 1)


def test_restarts_of_the_only_replica_cost_no_budget(serve):
    server = serve({"supervisor.max_restarts": 0})
    for count in range(1, 4):
        old = server.shard()
        assert server.run_command("restart", 0).state == "done"
        assert (old.gone, server.replica_states(), server.status.replicas[0].restarts) == (True, ["ready"], count)
    assert server.incidents() == []


def test_restarts_that_are_asked_together_take_turns(serve):
    server = serve(TWO)
    serving = set()
    server.faults["router"] = lambda _: serving.add("ready" in server.replica_states())
    commands = [server.give("restart", 0), server.give("restart", 1)]
    assert [server.run_until_ended(command).state for command in commands] == ["done", "done"]
    assert ([replica.restarts for replica in server.status.replicas], serving) == ([1, 1], {True})


@pytest.mark.parametrize(
    ("first", "second", "outcomes", "state", "restarts"),
    [
        ("drain", "drain", ["done", "done"], "drained", 0),
        ("drain", "resume", ["failed", "done"], "ready", 0),
        ("drain", "restart", ["done", "refused"], "drained", 0),
        ("restart", "drain", ["failed", "done"], "drained", 0),
        ("restart", "resume", ["done", "done"], "ready", 1),
        ("restart", "restart", ["done", "done"], "ready", 1),
    ],
)
def test_a_command_while_another_is_at_work_on_the_replica(serve, first, second, outcomes, state, restarts):
    server = serve(TWO)
    commands = [begin_draining(server, first), server.give(second, 1)]
    server.run_for(1)
    server.router.busy_replicas.clear()
    assert [server.run_until_ended(command).state for command in commands] == outcomes
    assert (server.replica_states()[1], server.status.replicas[1].restarts) == (state, restarts)


def test_a_command_that_has_nothing_to_do_changes_nothing(serve):
    server = serve(TWO)
    server.run_command("drain", 1)
    started = len(server.started)
    outcomes = [server.run_command(*each).state for each in [("drain", 1), ("resume", 0), ("restart", 1), ("drain", 7)]]
    assert outcomes == ["done", "done", "refused", "refused"]
    assert (len(server.started), server.replica_states()) == (started, ["ready", "drained"])


@pytest.mark.parametrize("action", ["resume", "restart"])
def test_a_replica_that_has_given_up_is_tried_again_and_the_command_says_how_that_went(serve, action):
    server = serve(BRITTLE)
    server.shard(1).die(signal.SIGKILL)
    server.run_until(lambda: server.replica_states()[1] == "failed")
    server.faults["shard"] = in_phase(Phase.LOADING, lambda shard: shard.fail(Cause.EXCEPTION), times=1)
    failure = server.run_command(action, 1)
    assert (failure.state, "it went wrong; gave up" in failure.detail) == ("failed", True)
    assert server.run_command(action, 1).state == "done"
    assert server.status.state == "ready"


def test_a_replica_that_keeps_failing_can_be_drained_which_ends_the_degraded_state(serve):
    server = serve(BRITTLE)
    server.shard(1).die(signal.SIGKILL)
    server.run_until(lambda: server.status.state == "degraded")
    assert server.run_command("drain", 1).state == "done"
    assert (server.status.state, server.replica_states()) == ("ready", ["ready", "drained"])


@pytest.mark.parametrize("way_out", [("resume", 1), ("restart", 0), ("reload", None)])
@pytest.mark.parametrize("crowded", [[], ["cpu"]], ids=["room", "no room"])
def test_if_the_remaining_replica_gives_up_the_server_stays_and_says_what_to_do(serve, way_out, crowded):
    server = serve(BRITTLE, crowded=crowded)
    server.run_command("drain", 1)
    server.router.requests.add(1)
    server.shard(0).die(signal.SIGKILL)
    server.run_for(30)
    assert (server.states(), server.shards(), server.open_generation) == ({"some/model": "failed"}, [], 0)
    assert "`launcher resume 1`" in server.status.detail
    assert server.destination("some/model").error
    assert len(server.events("no replica is left in service")) == 1

    assert server.run_command(*way_out).state == "done"
    assert (len(server.shards()), server.destination("some/model").error) == (1, "")
    assert server.open_generation


def test_a_replica_that_hangs_in_the_first_start_can_be_restarted_but_not_drained(start):
    server = start()
    server.faults["shard"] = in_phase(Phase.LOADING, hang, times=1)
    server.run_until(lambda: server.shards() and server.shard().hung)
    assert server.run_command("drain", 0).state == "refused"
    assert server.run_command("restart", 0).state == "done"
    assert server.incidents() == []


def test_a_stop_ends_the_commands_and_reopens_the_replica_for_the_requests_that_are_held(serve):
    server = serve()
    server.router.requests.add(1)
    command = begin_draining(server, "restart", 0)
    server.signal(signal.SIGTERM)
    assert server.run_until_ended(command).state == "failed"
    assert not server.view.routes[0].is_closed
    for refused in (server.run_command("restart", 0), server.run_command("reload")):
        assert (refused.state, refused.detail) == ("refused", "the server is stopping")


def test_a_command_outlives_the_router_and_is_not_run_again_when_it_is_replayed(serve):
    server = serve(TWO)
    command = begin_draining(server, "restart")
    server.router.die(signal.SIGKILL)
    assert server.run_until_ended(command).state == "done"
    server.give("restart", 1, id=command)
    server.run_for(5)
    assert (server.status.replicas[1].restarts, len(server.status.commands)) == (1, 1)


def test_the_log_says_who_asked(serve):
    server = serve(TWO)
    server.run_until_ended(server.give("drain", 1, key_name="ops", client="127.0.0.1"))
    for name in ("command received", "command done"):
        (event,) = server.events(name)
        assert (event["action"], event["replica"], event["key"], event["client"]) == ("drain", 1, "ops", "127.0.0.1")


def test_a_flood_of_commands_is_bounded_and_a_running_one_is_never_forgotten(serve):
    server = serve(TWO)
    first = begin_draining(server)
    last = [server.give("drain", 1) for _ in range(200)][-1]
    assert server.run_until_ended(last).state == "refused"
    assert (len(server.status.commands), server.command(first).state) == (100, "running")


def test_a_model_on_demand_keeps_its_drained_replica_through_unloading_and_loading(serve):
    server = serve(TWO, models=[model("a", load="demand", idle_timeout=1)])
    assert [server.run_command("drain", replica).state for replica in (1, 0)] == ["done", "refused"]
    assert "not loaded" in server.run_command("restart", 0).detail
    for _ in range(2):
        assert [(replica.id, replica.state) for replica in server.status.replicas] == [(1, "drained")]
        server.router.awaited.add("a")
        server.run_until(lambda: server.states() == {"a": "ready"})
        assert (server.replica_states(), len(server.shards())) == (["ready", "drained"], 1)
        server.router.busy.clear()
        server.run_until(lambda: server.states() == {"a": "unloaded"})
    assert server.run_command("resume", 1).state == "done"
    assert server.replica_states() == []


def test_a_model_that_is_unloaded_under_a_restart_first_serves_what_was_held(serve):
    server = serve(models=[model("a", load="demand"), model("b", load="demand")], capacity={"cpu": 1})
    server.router.awaited.add("a")
    server.run_until(lambda: server.states()["a"] == "ready")
    command = begin_draining(server, "restart", 0)
    server.router.awaited.add("b")
    assert server.run_until_ended(command).state == "done"
    (route,) = server.view.routes
    assert (route.model, bool(route.endpoint), route.is_closed) == ("a", True, False)


def test_another_model_does_not_count_as_a_replica_that_serves(serve):
    server = serve(models=[model("a"), model("b")])
    assert "no other replica of b" in server.run_command("drain", 1).detail


def test_a_failed_model_among_several_gets_its_room_back_before_it_starts(serve):
    models = [model("a"), model("b", load="demand"), model("c", load="demand")]
    server = serve({"supervisor.max_restarts": 0}, models=models, capacity={"cpu": 2})
    server.shards_of("a")[0].die(signal.SIGKILL)
    server.router.awaited.update("bc")
    server.run_until(lambda: server.states() == {"a": "failed", "b": "ready", "c": "ready"})
    server.router.busy.clear()
    counts = set()
    server.faults["shard"] = lambda _: counts.add(len(server.shards()))
    assert server.run_command("restart", 0).state == "done"
    assert (server.states()["a"], max(counts)) == ("ready", 2)


def test_a_drain_in_a_cluster_gives_the_node_back_and_a_resume_does_not_wait_for_one_for_ever(serve):
    settings = {**TWO, "cluster.ray_address": "auto", "cluster.node_timeout": 2, "supervisor.recovery_timeout": 10}
    server = serve(settings, free_nodes=["a", "b"])
    assert server.run_command("drain", 1).state == "done"
    assert server.free_nodes.pop() == "b"
    failure = server.run_command("resume", 1)
    assert (failure.state, "a node with room" in failure.detail) == ("failed", True)
    server.free_nodes.append("c")
    server.run_until_ready()
    assert ([replica.node for replica in server.status.replicas], server.incidents()) == (["a", "c"], [])
