"""Replicas on a Ray cluster of a head and two nodes: make test-cluster."""

import signal
from pathlib import Path

import pytest

from tests.support import server as servers
from tests.support.cluster import Cluster, can_make_machines
from tests.support.streams import Stream, held_stream, release

pytestmark = pytest.mark.skipif(not can_make_machines(), reason="needs root, iproute2 and namespaces with veth")
GATE_BY_NODE = """
@around("shard.engine.engine:Engine.step")
def gate(step, engine):
    while (folder / "closed").exists() and not (folder / os.uname().nodename).exists():
        if not any(each.generated_count >= 5 for each in engine.scheduler.running):
            break
        progress().advance()
        time.sleep(0.005)
    return step(engine)
"""
ASKED = [{"prompt": "one", "temperature": 1, "seed": 1}, {"prompt": "two"}]


def test_streams_outlive_shards_nodes_and_partitions(tiny, tmp_path):
    def nodes():
        return [each["node"] for each in server.status()["replicas"] if each["state"] == "ready"]

    def hold_a_stream_on_each_node():
        streams = [held_stream(server, protocol="http", **each).wait_tokens(5) for each in ASKED]
        assert [server.metric("launcher_requests_running", replica=index) for index in "01"] == [1, 1]
        return streams

    def assert_undisturbed(streams):
        release(server)
        assert [stream.result() for stream in streams] == expected

    def wait_until_whole(*names):
        server.wait(lambda: sorted(nodes()) == list(names), "the replicas to be placed")
        server.wait(lambda: server.metric("launcher_recovery_seconds_count") == len(server.status()["incidents"]))

    def serves_until(event):
        assert Stream(server, protocol="http", **ASKED[0]).result() == expected[0]
        assert server.metric("launcher_replica_ready") >= 1
        return server.events(event)

    (tmp_path / "fault.py").write_text(GATE_BY_NODE)
    site = Path(servers.__file__).with_name("site")
    with Cluster({"FAULT_DIR": str(tmp_path), "PYTHONPATH": str(site)}) as cluster:
        cluster.start_head()
        cluster.start_nodes("node-a", "node-b")
        settings = {"cluster.ray_address": cluster.address, "cluster.node_timeout": 5, "supervisor.spares": 1}
        (file := tmp_path / "config.toml").touch()
        options = {"env": cluster.credentials, "arguments": [file]}
        server = cluster.enter_context(servers.Server(tiny, tmp_path, settings | {"shards.threads": None}, **options))
        server.wait_ready()
        assert sorted(nodes()) == ["node-a", "node-b"]
        expected = [Stream(server, protocol="http", **each).result() for each in ASKED]
        assert [len(each.tokens) for each in expected] == [60, 60]

        # A shard's crash is its node's business, which has a spare for it.
        replica = nodes().index("node-a")
        before = server.wait(lambda: len(found := cluster.shards("node-a")) == 2 and found, "a spare")
        streams = hold_a_stream_on_each_node()
        before.pop(server.shard(replica)["pid"]).send_signal(signal.SIGSEGV)
        server.wait_restarts(1, replica)
        assert_undisturbed(streams)
        (incident,) = server.status()["incidents"]
        assert (incident["cause"], incident["node"], incident["replica"]) == ("segfault", "node-a", replica)
        assert [server.shard(replica)["pid"]] == list(before)
        wait_until_whole("node-a", "node-b")

        # A drain frees a node, once the stream there has finished.
        replica = nodes().index("node-b")
        streams = hold_a_stream_on_each_node()
        assert server.post(f"/admin/replicas/{replica}/drain").json()["state"] == "running"
        assert_undisturbed(streams)
        cluster.wait_for_no_shards("node-b")
        assert server.post(f"/admin/replicas/{replica}/resume").status_code == 202
        wait_until_whole("node-a", "node-b")
        server.wait(lambda: [each["state"] for each in server.status()["commands"]] == ["done", "done"])

        # Behind a partition, node-b goes on generating until it gives up the head. Then the partition heals.
        streams = hold_a_stream_on_each_node()
        cluster.connect("node-b", "down")
        server.trigger("node-b")
        server.wait(lambda: nodes() == ["node-a"])
        cluster.wait_for_no_shards("node-b")
        (tmp_path / "node-b").unlink()
        cluster.connect("node-b", "up")
        wait_until_whole("node-a", "node-b")
        assert_undisturbed(streams)

        streams = hold_a_stream_on_each_node()
        cluster.kill("node-a")
        assert_undisturbed(streams)
        cluster.start_nodes("node-c")
        wait_until_whole("node-b", "node-c")
        lost = [(each["cause"], each["node"]) for each in server.status()["incidents"][1:]]
        assert lost == [("node_lost", "node-b"), ("node_lost", "node-a")]

        # Ray may still count node-a, and then one of the new replicas never finds room.
        server.process.send_signal(signal.SIGHUP)
        server.wait(lambda: serves_until("reloaded") and sorted(nodes()) == ["node-b", "node-c"])

        # A replica that fits no node costs one old replica a while, and no request.
        file.write_text("[shards]\nreplicas = 2\nthreads = 2\n[supervisor]\nstartup_stall_timeout = 8")
        server.process.send_signal(signal.SIGHUP)
        assert "no node had" in server.wait(lambda: serves_until("reload failed; the old config stays"))[0]["reason"]
        server.wait(lambda: sorted(nodes()) == ["node-b", "node-c"])

        server.process.kill()
        cluster.wait_for_no_shards("node-b", "node-c")
