"""Models and workers that load at their first request, on a fake clock."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.supervisor.generations.residency_policy import Resident, Waiting, decide
from shard_proto.causes import Cause
from tests.launcher.supervisor.fake_server import ISAS, make_config, model, worker

A, B, C = (model(name, load="demand") for name in "abc")


def routed(name, **keys):
    return worker(name, url="http://127.0.0.1:9", serves=[f"{name}-model"], load="demand", **keys)


def begin_request(server, name):
    server.router.awaited.add(name)
    server.run_until(lambda: name in server.router.busy and server.states()[name] == "ready")


def request(server, name):
    begin_request(server, name)
    server.router.busy.remove(name)
    server.run_for(1)


@pytest.mark.parametrize("kind", ["model", "worker"])
def test_it_loads_at_its_first_request_and_unloads_after_its_idle_timeout_but_never_under_a_request(serve, kind):
    tables = [model("a", load="demand", idle_timeout=10) if kind == "model" else routed("a", idle_timeout=10)]
    server = serve(**{f"{kind}s": tables})
    role = "shard" if kind == "model" else "worker"
    server_states = set()
    server.faults["router"] = lambda _: server_states.add(server.status.state)

    for _ in range(2):
        server.run_for(20)
        assert (server.states(), server.living(role), list(server.view.generations)) == ({"a": "unloaded"}, [], [])
        begin_request(server, "a")
        server.run_for(30)
        assert len(server.living(role)) == 1
        server.router.busy.clear()
        assert 10 <= server.run_until(lambda: not server.living(role)) < 11
    assert (server_states, server.incidents()) == ({"ready"}, [])


def test_the_longest_idle_makes_room_and_one_that_loads_at_the_start_never_does(serve):
    server = serve(models=[model("fixed"), A, B, C], capacity={"cpu": 3})
    for name in "abac":
        request(server, name)
        assert len(server.shards()) <= 3
    assert server.states() == {"fixed": "ready", "a": "ready", "b": "unloaded", "c": "ready"}


@pytest.mark.parametrize("kind", ["models", "workers"])
def test_two_that_are_always_wanted_take_turns_and_are_never_there_together(serve, kind):
    tables = [A, B] if kind == "models" else [routed("a", gpus=[0]), routed("b", gpus=[0])]
    server = serve(**{kind: tables}, capacity={"cpu": 1})
    turns = []

    def clients(router):
        """Each always has a request, and the last one that got in ends as soon as its model is closed."""
        assert len(server.shards() + server.living("worker")) <= 1
        for name in "ab":
            if name in router.busy and server.states()[name] == "ready" and turns[-1:] != [name]:
                turns.append(name)
            if not server.destination(name).is_open:
                router.busy.discard(name)
                router.awaited.add(name)

    server.faults["router"] = clients
    server.run_for(20)
    assert 4 <= len(turns) <= 10


def test_a_live_request_keeps_its_model_although_new_ones_have_to_wait(serve):
    server = serve(models=[A, B], capacity={"cpu": 1})
    begin_request(server, "a")
    (shard,) = server.shards()
    server.router.awaited.add("b")
    server.run_for(50)
    assert (server.shards(), server.destination("a").is_open) == ([shard], False)
    assert server.states() == {"a": "draining", "b": "starting"}

    shard.die(signal.SIGKILL)  # its request still needs it
    server.run_until(lambda: server.shards_of("a"))
    server.router.busy.clear()
    server.run_until(lambda: server.states() == {"a": "unloaded", "b": "ready"})


def test_nothing_is_loaded_for_a_client_that_has_left(serve):
    server = serve(models=[A, B], capacity={"cpu": 1})
    begin_request(server, "a")
    server.router.awaited.add("b")
    server.run_for(1)
    server.router.awaited.clear()
    server.run_for(10)
    assert server.states() == {"a": "ready", "b": "unloaded"}


def test_a_reload_loads_nothing_and_keeps_what_is_loaded(serve):
    server = serve(models=[A, B])
    request(server, "a")
    before = server.shards()
    server.reload(make_config(models=[A, model("b", id="another/model", load="demand"), C]))
    server.run_until_event("reloaded")
    server.run_for(1)
    assert (server.shards(), server.states()) == (before, {"a": "ready", "b": "unloaded", "c": "unloaded"})
    request(server, "b")
    assert server.shards_of("b")[0].assignment.plan.model.folder == "another/model"


def test_one_that_has_given_up_leaves_its_room_to_others(serve):
    server = serve({"supervisor.max_restarts": 0}, models=[A, B], capacity={"cpu": 1})
    begin_request(server, "a")
    server.shard().die(signal.SIGKILL)
    request(server, "b")
    assert server.states() == {"a": "failed", "b": "ready"}


def test_a_remedy_outlasts_an_unloading(serve):
    server = serve(models=[model("a", load="demand", idle_timeout=1)])
    begin_request(server, "a")
    while not server.status.remedies:
        server.shard().crash_in("shard_kernels/cpu/native.py", signal.SIGILL)
        server.run_until_recovered()
    remedied = server.shard().assignment.cpu_isa
    server.router.busy.clear()
    server.run_until(lambda: server.states() == {"a": "unloaded"})
    begin_request(server, "a")
    assert server.shard().assignment.cpu_isa == remedied != ISAS[0]


def test_a_request_that_waits_when_the_server_is_told_to_stop_still_gets_its_model(serve):
    server = serve(models=[A, B], capacity={"cpu": 1})
    begin_request(server, "a")
    server.router.awaited.add("b")
    server.signal(signal.SIGTERM)
    server.run_for(1)
    server.router.busy.clear()
    server.run_until(lambda: server.states()["b"] == "ready")
    server.router.busy.clear()
    assert server.run_until_stopped() is None


def test_a_routed_worker_gets_sigterm_only_after_its_requests(serve):
    server = serve(workers=[routed("a")])
    begin_request(server, "a")
    (process,) = server.living("worker")
    server.signal(signal.SIGTERM)
    server.run_for(20)
    assert not process.gone
    server.router.busy.clear()
    assert server.run_until_stopped() is None
    assert process.exit.signal != signal.SIGKILL


def test_only_as_many_go_as_it_takes_and_only_from_the_devices_that_lack_room():
    residents = [
        Resident("elsewhere", {"GPU-1": 9}, idle_for=900),
        Resident("small", {"GPU-0": 1}, idle_for=800),
        Resident("large", {"GPU-0": 8}, idle_for=5),
    ]
    assert decide([Waiting("new", {"GPU-0": 5})], residents, [], {"GPU-0": 10, "GPU-1": 10}) == ([], ["large"])


def test_a_small_one_does_not_take_the_room_that_a_large_one_waits_for():
    waiting = [Waiting("large", {"cpu": 8}), Waiting("small", {"cpu": 3}), Waiting("tiny", {"GPU-0": 1})]
    assert decide(waiting, [], [{"cpu": 6}], {"cpu": 10}) == (["tiny"], [])


CLAIMS = st.dictionaries(st.sampled_from(["GPU-0", "GPU-1"]), st.integers(1, 10), min_size=1)


@given(st.lists(CLAIMS, min_size=1, max_size=6))
def test_all_that_wait_are_loaded_in_the_end_and_never_beyond_the_capacity(claims):
    capacity = {"GPU-0": 10, "GPU-1": 10}
    waiting = [Waiting(str(index), each) for index, each in enumerate(claims)]
    residents = []
    for _ in range(2 * len(claims)):
        load, unload = decide(waiting, residents, [], capacity)
        residents += [Resident(*each, served_for=100) for each in waiting if each.name in load]
        assert all(sum(each.claims.get(device, 0) for each in residents) <= 10 for device in capacity)
        residents = [each for each in residents if each.name not in unload]
        waiting = [each for each in waiting if each.name not in load]
    assert waiting == []


def test_a_lone_model_is_not_loaded_again_beside_its_dying_shards(serve):
    server = serve(models=[model("a", load="demand", idle_timeout=1)], gpus=1)
    begin_request(server, "a")
    old = server.shard()
    old.seconds_to_die = 3
    server.router.busy.clear()
    server.run_until(lambda: old.killed_at)
    begin_request(server, "a")
    assert old.gone


@pytest.mark.parametrize("kind", ["models", "workers"])
def test_a_reload_gives_one_that_had_given_up_no_room_that_another_has_taken(serve, kind):
    settings = {"supervisor.max_restarts": 0}
    tables = {kind: [A, B] if kind == "models" else [routed("a", gpus=[0]), routed("b", gpus=[0])]}
    server = serve(settings, **tables, capacity={"cpu": 1})
    begin_request(server, "a")
    (process,) = server.shards() + server.living("worker")
    process.die(signal.SIGKILL)
    server.router.busy.clear()
    server.run_until(lambda: server.states()["a"] == "failed")
    request(server, "b")
    server.reload(make_config(settings | {"server.max_queue": 7}, **tables))
    server.run_for(5)
    assert server.states() == {"a": "unloaded", "b": "ready"}


def test_a_worker_that_a_reload_moves_takes_turns_on_its_new_gpu(serve):
    server = serve(workers=[routed("a", gpus=[0]), routed("b", gpus=[1])])
    request(server, "a")
    request(server, "b")
    server.reload(make_config(workers=[routed("a", gpus=[1]), routed("b", gpus=[1])]))
    server.run_for(5)
    assert (server.status.reload.state, server.states()) == ("done", {"a": "unloaded", "b": "ready"})


def test_a_reload_allows_for_a_model_that_was_loaded_during_its_checks(serve):
    def count(_router):
        counts.add(len(server.shards()))

    server = serve(models=[model("a"), B], capacity={"cpu": 2})
    server.reload(make_config(models=[model("a", id="another/model"), B]))
    server.run_until(lambda: server.living("preflight"))
    (preflight,) = server.living("preflight")
    preflight.hung = True
    request(server, "b")
    preflight.hung = False
    counts = set()
    server.faults["router"] = count
    server.run_until_event("reloaded")
    assert max(counts) == 2


def test_a_model_whose_new_weights_never_load_fails_alone_and_leaves_its_room(serve):
    settings = {"supervisor.recovery_timeout": 10}
    server = serve(settings, models=[A, B], capacity={"cpu": 1})
    request(server, "a")
    server.model_problems = {"a": "it is truncated"}
    server.shard().fail(Cause.WEIGHTS_CHANGED, exit_code=75)
    begin_request(server, "b")
    server.run_until(lambda: server.states()["a"] == "failed")
    assert "it is truncated" in server.destination("a").error
    server.reload(make_config(settings, models=[A, B, C]))
    server.run_until(lambda: server.states() == {"a": "failed", "b": "ready", "c": "unloaded"})


def test_a_missing_router_does_not_make_a_busy_model_idle(serve):
    server = serve(models=[model("a", load="demand", idle_timeout=1)])
    begin_request(server, "a")
    server.can_spawn = False
    server.router.die(signal.SIGKILL)
    server.run_for(2)
    assert server.events("unloading") == []


def test_a_worker_that_is_unloaded_during_the_drain_delay_is_loaded_again(serve):
    server = serve({"supervisor.drain_delay": 20}, workers=[routed("a", idle_timeout=2)])
    request(server, "a")
    server.signal(signal.SIGTERM)
    server.run_until(lambda: not server.living("worker"))
    begin_request(server, "a")
    assert not server.view.refuse_requests
