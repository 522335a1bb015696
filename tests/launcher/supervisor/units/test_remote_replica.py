"""Replicas in a cluster whose nodes come and go."""

from shard_proto.causes import Cause
from shard_proto.v1.control_pb2 import ReplicaId
from tests.launcher.supervisor.fake_server import make_config

CLUSTER = {"cluster.ray_address": "auto", "cluster.node_timeout": 2, "supervisor.max_restarts": 0}


def nodes(server):
    return [replica.node for replica in server.status.replicas]


def test_a_replica_that_has_served_outwaits_any_outage_but_not_a_failure_of_its_own(serve):
    server = serve(CLUSTER, free_nodes=["a"])
    for cause in (Cause.NODE_LOST, Cause.UNPLACED, Cause.UNPLACED):
        server.run_until(lambda: server.living("placer"))
        server.living("placer")[0].lose_node(cause)
        assert server.run_until_incident()["action"].startswith("restarted")
    server.free_nodes.append("b")
    assert nodes(server.run_until_ready()) == ["b"]
    server.living("placer")[0].fail(Cause.EXCEPTION)
    assert server.run_until_stopped().exit_code == 75


def test_a_cluster_that_has_never_had_room_is_a_failure(start):
    server = start(CLUSTER)
    server.run_until(lambda: server.living("placer"))
    server.living("placer")[0].fail(Cause.UNPLACED)
    assert server.run_until_stopped().exit_code == 75


def test_a_replica_that_the_router_cannot_reach_is_placed_anew(serve):
    server = serve(CLUSTER, free_nodes=["a", "b"])
    server.router.report(unreachable=ReplicaId(generation=1, index=0))
    assert server.run_until_recovered()["summary"].endswith("no link to a")
    assert nodes(server) == ["b"]


def test_a_reload_in_a_full_cluster_takes_one_node_at_a_time(serve):
    def note_whether_one_serves(_router):
        serving.append(any(route.endpoint for route in server.view.routes))

    def one_device_each(plan):
        for index, replica in enumerate(plan.replicas):
            replica.devices[:] = [f"bundle {index}"]

    settings = {**CLUSTER, "shards.replicas": 2}
    server = serve(settings, free_nodes=["a", "b"], edit_plan=one_device_each, crowded=["bundle 0", "bundle 1"])
    serving = []
    server.faults["router"] = note_whether_one_serves
    server.reload(make_config(settings))
    server.run_until_event("reloaded")
    assert sorted(nodes(server.run_until_ready())) == ["a", "b"]
    assert set(serving) == {True}
