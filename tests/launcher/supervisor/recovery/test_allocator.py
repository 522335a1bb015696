"""What an Xid error does to a GPU and to the replica on it."""

import signal

import pytest

from shard_proto.v1.control_pb2 import Xid
from tests.launcher.supervisor.fake_server import make_config, model

PAGE_FAULT = 31
HARMLESS = 63
OFF_THE_BUS = 79


def report_xid(server, gpu, number):
    (monitor,) = server.living("monitor")
    monitor.report(xid=Xid(uuid=gpu, number=number))


def devices(server):
    return [replica.shards[0].device for replica in server.status.replicas]


@pytest.mark.parametrize(
    ("number", "shared", "restarts", "device"),
    [
        (HARMLESS, False, 0, "GPU-0"),
        (PAGE_FAULT, False, 1, "GPU-0"),
        (PAGE_FAULT, True, 0, "GPU-0"),
        (OFF_THE_BUS, False, 1, "GPU-1"),
        (OFF_THE_BUS, True, 1, "GPU-1"),
    ],
)
def test_an_xid_is_logged_or_restarts_the_shard_or_retires_the_card(serve, number, shared, restarts, device):
    def share(plan):
        plan.replicas[0].shared = shared

    server = serve(gpus=2, edit_plan=share)
    report_xid(server, "GPU-0", number)
    server.run_for(3)
    assert server.incidents("cause") == ["gpu_fault"] * restarts
    assert devices(server) == [device]


def test_the_models_that_shared_a_retired_card_all_move_to_its_standby(serve):
    server = serve(models=[model("a"), model("b")], gpus=2)
    report_xid(server, "GPU-0", OFF_THE_BUS)
    server.run_until_recovered()
    assert devices(server) == ["GPU-1", "GPU-1"]


def test_a_standby_gpu_goes_to_one_replica_only(serve):
    server = serve({"shards.replicas": 2}, gpus=3)
    report_xid(server, "GPU-0", OFF_THE_BUS)
    server.run_until_recovered()
    assert devices(server) == ["GPU-2", "GPU-1"]
    report_xid(server, "GPU-1", OFF_THE_BUS)
    incident = server.run_until_incident()
    assert incident["summary"].endswith("and no other is free")
    assert incident["action"] == "gave up: a restart cannot help"
    assert server.status.state == "degraded"


def test_a_retired_gpu_stays_retired_through_a_reload(serve):
    server = serve(gpus=2)
    report_xid(server, "GPU-0", OFF_THE_BUS)
    server.run_until_recovered()
    assert [remedy.value for remedy in server.status.remedies] == ["GPU-0"]
    server.reload(make_config())
    server.run_until_event("reloaded")
    assert devices(server) == ["GPU-1"]
    assert [remedy.value for remedy in server.status.remedies] == ["GPU-0"]
    assert dict(server.setups[-1].retired_gpus) == {"GPU-0": "Xid 79 (it fell off the bus)"}


def test_the_monitor_is_restarted_without_limit_and_the_shards_serve_meanwhile(serve):
    server = serve({"supervisor.max_restarts": 0}, gpus=1)
    for _ in range(3):
        server.run_until(lambda: server.living("monitor"))
        server.living("monitor")[0].die(signal.SIGSEGV)
        assert server.run_until_incident()["process"] == "monitor"
        assert server.status.state == "ready"
