"""When spares are started, and which one a replica takes."""

import signal

import pytest

from tests.launcher.supervisor.fake_server import make_config

ONE_SPARE = {"supervisor.spares": 1}


def test_the_first_shards_start_before_preflight_and_are_the_ones_that_serve(start):
    server = start({"shards.replicas": 2, "shards.tensor_parallel": 2})
    early = server.spares()
    assert len(early) == 4
    assert server.run_until_ready().shards() == early


def test_a_spare_is_a_whole_replica_and_is_replaced_only_after_that_has_served_a_while(serve):
    server = serve({**ONE_SPARE, "shards.tensor_parallel": 2})
    server.run_for(1)
    spares = server.spares()
    assert len(spares) == 2
    server.shard(rank=1).die(signal.SIGKILL)
    server.run_until_recovered()
    assert server.shards() == spares
    assert server.run_until(server.spares) == pytest.approx(0.6, abs=0.25)


def test_a_spare_that_is_stopped_is_passed_over(serve):
    server = serve(ONE_SPARE)
    server.run_for(1)
    (spare,) = server.spares()
    spare.stopped = True
    server.shard().die(signal.SIGKILL)
    server.run_until_recovered()
    assert server.shard() is not spare
    assert server.incidents("process") == ["shard"]


def test_spares_that_die_never_end_the_server(serve):
    server = serve({**ONE_SPARE, "supervisor.max_restarts": 0})
    for _ in range(3):
        server.run_until(server.spares)
        server.spares()[0].die(signal.SIGKILL)
        assert server.run_until_incident()["process"] == "spare"
    assert server.status.state == "ready"


def test_spares_import_what_the_plan_will_need_and_a_reload_can_dismiss_them(serve):
    def need_a_module(plan):
        plan.preload = "slow.module"

    server = serve({"supervisor.spares": 2}, edit_plan=need_a_module)
    server.run_for(1)
    assert [spare.preloaded for spare in server.spares()] == [
        ("slow.module", "shard_kernels.cpu.backend:CpuBackend")
    ] * 2
    server.reload(make_config({"supervisor.spares": 0}))
    server.run_for(2)
    assert server.spares() == []
