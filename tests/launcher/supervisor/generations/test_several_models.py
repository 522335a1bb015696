"""Several models under one supervisor: what befalls one, or what a reload does to it, leaves the others alone."""

import signal

import pytest

from shard_proto.progress import Phase
from tests.launcher.supervisor.fake_server import make_config, model, worker

A, B, C = model("a"), model("b"), model("c")
ROUTED = worker("speech", url="http://127.0.0.1:9", serves=["whisper"])


def crashing(name):
    def fault(shard):
        if shard.assignment and shard.assignment.plan.model.name == name and shard.phase == Phase.LOADING:
            shard.die(signal.SIGKILL)

    return {"shard": fault}


def reload(server, *models, settings=None, workers=()):
    """Returns its status once it is over."""
    before = sum(server.view.reloads.values())
    server.reload(make_config(settings, workers, models))
    server.run_until(lambda: sum(server.view.reloads.values()) > before)
    server.run_for(1)
    return server.status.reload


def test_each_model_has_replicas_of_its_own_with_ids_that_are_unique_and_last(serve):
    two = {"replicas": 2, "tensor_parallel": 1}
    server = serve(models=[model("a", shards=two), B, C])

    def ids():
        return [(replica.model, replica.id) for replica in server.status.replicas]

    assert ids() == [("a", 0), ("a", 1), ("b", 2), ("c", 3)]
    assert [(each.name, each.task, each.state) for each in server.status.models][1] == ("b", "generate", "ready")
    reload(server, C, B)
    assert ids() == [("b", 2), ("c", 3)]
    server.shards_of("c")[0].die(signal.SIGKILL)
    incident = server.run_until_recovered()
    assert (incident["model"], incident["replica"]) == ("c", 3)
    assert incident["summary"].startswith("replica 3 rank 0")
    assert [replica.restarts for replica in server.status.replicas] == [0, 1]


def test_a_model_that_keeps_crashing_gives_up_alone_and_a_reload_tries_only_it_again(start):
    server = start({"supervisor.max_restarts": 2}, models=[A, B], faults=crashing("a"))
    failure = server.run_until_event("model failed; a reload tries it again")
    server.run_for(5)
    assert (failure["model"], server.states(), server.status.state) == ("a", {"a": "failed", "b": "ready"}, "degraded")
    assert "gave up" in server.destination("a").error
    assert [event["model"] for event in server.events("ready")] == ["b"]
    untouched = server.shards_of("b")

    server.faults.clear()
    assert reload(server, A, B, settings={"supervisor.max_restarts": 2}).state == "done"
    assert (server.status.state, server.shards_of("b"), server.destination("a").error) == ("ready", untouched, "")


def test_a_model_that_preflight_refuses_harms_no_other_and_does_not_stand_in_the_way_of_reloads(start):
    server = start(models=[A, B], model_problems={"a": "no such model"})
    server.run_until_event("ready")
    assert (server.states(), server.status.detail) == ({"a": "failed", "b": "ready"}, "a: no such model")
    assert reload(server, A, B, C).state == "done"
    assert server.states() == {"a": "failed", "b": "ready", "c": "ready"}
    server.model_problems.clear()
    reload(server, A, B, C)
    assert server.status.state == "ready"


def test_a_model_that_crashes_preflight_is_left_out(start):
    server = start({"supervisor.max_restarts": 0}, models=[A, B], fatal_model="a")
    server.run_until_event("ready")
    assert server.incidents("action") == ["restarted", "restarted without a"]
    assert server.states() == {"a": "failed", "b": "ready"}
    assert "SIGSEGV" in server.status.detail


def test_the_server_ends_once_no_model_and_no_routed_worker_is_left(start):
    problems = {"a": "no such model", "b": "too large"}
    error = start(models=[A, B], model_problems=problems).run_until_stopped()
    assert (list(error.problems), error.exit_code) == (["a: no such model", "b: too large"], 78)

    server = start(models=[A, B], workers=[ROUTED], model_problems=problems)
    server.run_for(10)
    assert (server.status.state, server.destination("speech").is_open) == ("degraded", True)


def test_the_server_is_starting_until_each_model_has_been_ready_or_has_had_a_failure(start):
    def slow(shard):
        if shard.assignment and shard.assignment.plan.model.name == "b" and shard.phase == Phase.LOADING:
            shard.progress.enter(Phase.SELF_TEST)

    server = start(models=[A, B], faults={"shard": slow})
    server.run_for(10)
    assert (server.states()["a"], server.view.has_served, server.status.state) == ("ready", True, "starting")
    server.shards_of("b")[0].die(signal.SIGKILL)
    server.run_until(lambda: server.status.state == "degraded")


@pytest.mark.parametrize(
    ("models", "kept"),
    [
        ([A, B, C], "ab"),
        ([A], "a"),
        ([B, A], "ab"),
        ([A, model("b", id="another/model")], "a"),
        ([A, model("b", aliases=["x"], load="demand")], "ab"),
        ([A, B], ""),  # an unchanged config asks for a rolling restart
    ],
)
def test_a_reload_leaves_the_processes_of_other_models_alone(serve, models, kept):
    server = serve(models=[A, B])
    before = server.shards()
    assert reload(server, *models).state == "done"
    assert server.states() == {each["served_name"]: "ready" for each in models}
    assert "".join(shard.assignment.plan.model.name for shard in before if not shard.gone) == kept
    assert (len(server.shards()), server.incidents()) == (len(models), [])


def test_a_lone_model_keeps_its_processes_when_it_gets_company(serve):
    server = serve(models=[A])
    before = server.shards()
    reload(server, B, A)
    assert (server.shards_of("a"), server.states()) == (before, {"a": "ready", "b": "ready"})


def test_a_reload_neither_waits_for_nor_restarts_another_model_that_is_recovering(serve):
    settings = {"supervisor.max_restarts": 100}
    server = serve(settings, models=[A, B])
    server.faults = crashing("a")
    server.shards_of("a")[0].die(signal.SIGKILL)
    server.run_for(5)
    restarts = server.status.replicas[0].restarts
    assert reload(server, A, B, C, settings=settings).state == "done"
    assert server.states() == {"a": "recovering", "b": "ready", "c": "ready"}
    assert server.status.replicas[0].restarts >= restarts > 1


@pytest.mark.parametrize("how", ["preflight", "shards"])
def test_a_new_model_that_cannot_start_fails_its_reload_and_nothing_else(serve, how):
    settings = {"supervisor.max_restarts": 1}
    server = serve(settings, models=[A, B])
    before = server.shards()
    if how == "preflight":
        server.model_problems = {"c": "no such model"}
    else:
        server.faults = crashing("c")
    outcome = reload(server, A, C, settings=settings)
    assert (outcome.state, outcome.detail[:3]) == ("failed", "c: ")
    assert (server.shards(), server.states(), server.status.state) == (before, {"a": "ready", "b": "ready"}, "ready")


def test_a_removed_model_finishes_its_requests_before_another_takes_its_room(serve):
    server = serve(models=[A, B], capacity={"cpu": 2})
    (removed,) = server.shards_of("b")
    server.router.requests.add(removed.generation)
    server.reload(make_config(models=[A, C]))
    server.run_for(10)
    assert (server.status.reload.state, removed.gone, server.shards_of("c")) == ("draining", False, [])
    assert [each.name for each in server.view.intake.destinations] == ["a", "c"]
    server.router.requests.clear()
    server.run_until(lambda: server.shards_of("c"))
    assert removed.gone
    server.run_until_ready()


def test_a_remedy_is_for_its_own_model_and_outlasts_a_reload_of_others(serve):
    server = serve({"supervisor.spares": 1}, models=[A, B, C])
    while not server.status.remedies:
        server.shards_of("b")[0].crash_in("shard_kernels/cpu/native.py", signal.SIGILL)
        server.run_until_recovered()
    remedied = server.shards_of("b")
    reload(server, A, B, settings={"supervisor.spares": 1})
    assert ([remedy.model for remedy in server.status.remedies], server.shards_of("b")) == (["b"], remedied)
    assert server.shards_of("a")[0].assignment.cpu_isa != remedied[0].assignment.cpu_isa


def test_spares_are_shared_and_one_model_that_keeps_crashing_does_not_keep_them_from_the_others(serve):
    server = serve({"supervisor.spares": 1, "supervisor.max_restarts": 100}, models=[A, B])
    server.run_for(2)
    assert len(server.spares()) == 1
    server.faults = crashing("a")
    server.shards_of("a")[0].die(signal.SIGKILL)
    server.run_until(lambda: len(server.incidents()) >= 4)
    server.run_until(server.spares)
    (spare,) = server.spares()
    server.shards_of("b")[0].die(signal.SIGKILL)
    server.run_until(lambda: server.shards_of("b"))
    assert server.shards_of("b") == [spare]


def test_a_template_that_the_router_cannot_load_fails_the_reload_and_not_the_model(serve):
    server = serve(models=[A, B])
    before = server.shards()
    server.router.unloadable[server.view.latest_generation + 1] = "a bad template"
    outcome = reload(server, model("a", chat_template="new.jinja"), B)
    assert (outcome.state, outcome.detail) == ("failed", "a: a bad template")
    assert (server.shards(), server.states()) == (before, {"a": "ready", "b": "ready"})


def test_in_a_full_cluster_a_new_model_gets_the_node_of_a_removed_one(serve):
    def from_the_hub(plan):
        plan.model.commit = "abc"

    cluster = {"cluster.ray_address": "auto"}
    server = serve(cluster, models=[A, B], free_nodes=["x", "y"], edit_plan=from_the_hub)
    assert reload(server, A, C, settings=cluster).state == "done"
    server.run_until(lambda: server.states() == {"a": "ready", "c": "ready"})


def test_a_reload_does_not_wait_for_another_model_that_gives_up_meanwhile(serve):
    settings = {"supervisor.max_restarts": 0}
    server = serve(settings, models=[A, B])
    server.reload(make_config(settings, models=[A, B, C]))
    server.run_until(lambda: server.status.reload.state == "starting")
    server.shards_of("a")[0].die(signal.SIGKILL)
    server.router.loaded.remove(server.view.latest_generation - 2)  # as the router does with one that has ended
    server.run_until_event("reloaded")
    server.run_until(lambda: server.states() == {"a": "failed", "b": "ready", "c": "ready"})
