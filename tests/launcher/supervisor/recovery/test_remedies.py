"""Which setting gives way after which failure."""

import signal

import pytest

from launcher.supervisor.recovery.judge import CRASHES_COUNT_FOR
from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Blame, ReplicaId
from tests.launcher.supervisor.fake_server import hang, in_phase

NO_RESTARTS = {"supervisor.max_restarts": 0}


def sigill(shard):
    shard.die(signal.SIGILL)


def out_of_memory(shard):
    shard.fail(Cause.GPU_OOM)


def remedies(server):
    return {remedy.setting: remedy.value for remedy in server.status.remedies}


def test_sigill_at_start_walks_down_the_instruction_sets_at_no_cost_in_restarts(serve):
    server = serve(NO_RESTARTS, faults={"shard": in_phase(Phase.OPENING_DEVICE, sigill, times=2)})
    assert server.incidents("action") == [
        "restarted with shards.cpu_isa = avx2",
        "restarted with shards.cpu_isa = baseline",
    ]
    assert server.shard().assignment.cpu_isa == "baseline"
    assert server.shard().environment["ATEN_CPU_CAPABILITY"] == "default"


@pytest.mark.parametrize(("isa", "tries"), [("auto", 3), ("avx2", 1)])
def test_sigill_that_nothing_cures_exits_78(start, isa, tries):
    server = start({"shards.cpu_isa": isa}, faults={"shard": in_phase(Phase.OPENING_DEVICE, sigill)})
    assert server.run_until_stopped().exit_code == 78
    assert len(server.incidents()) == tries


def test_only_a_second_sigill_in_service_lowers_the_instruction_set_and_stale_spares_are_replaced(serve):
    server = serve({"supervisor.spares": 1})
    sigill(server.shard())
    server.run_until_recovered()
    assert server.shard().assignment.cpu_isa == "avx512"
    assert remedies(server) == {}

    server.run_until(server.spares)
    (stale,) = server.spares()
    sigill(server.shard())
    server.run_until_recovered()
    assert server.shard().assignment.cpu_isa == "avx2"
    assert stale.gone
    server.run_until(server.spares)
    assert server.spares()[0].environment["ATEN_CPU_CAPABILITY"] == "avx2"


def test_a_wrong_result_on_the_tile_unit_costs_only_that_unit(start):
    fault = in_phase(Phase.SELF_TEST, lambda shard: shard.fail(Cause.SELF_TEST_FAILED), times=1)
    server = start(faults={"shard": fault})
    server.edit_plan = lambda plan: plan.cpu_isas.insert(0, "amx")
    server.run_until_ready()
    assert server.incidents("action") == ["restarted with shards.cpu_isa = avx512"]
    assert server.shard().assignment.backend == "cpu"
    assert server.shard().environment["ONEDNN_MAX_CPU_ISA"] == "AVX512_CORE"


def test_replicas_that_crash_together_step_down_one_rung(serve):
    server = serve({"shards.replicas": 2}, faults={"shard": in_phase(Phase.SELF_TEST, sigill, times=2)})
    assert server.incidents("action") == ["restarted with shards.cpu_isa = avx2"] * 2
    assert [shard.assignment.cpu_isa for shard in server.shards()] == ["avx2"] * 2


@pytest.mark.parametrize(
    ("phase", "file", "backend"),
    [
        (Phase.SELF_TEST, "anywhere.py", "sdpa"),
        (Phase.WARMING_UP, "shard_kernels/cpu/backend.py", "sdpa"),
        (Phase.WARMING_UP, "shard/sampling/sampler.py", "cpu"),
        (Phase.OPENING_DEVICE, "shard_kernels/cpu/backend.py", "cpu"),
    ],
)
def test_a_back_end_gives_way_only_if_the_crash_was_its_own(serve, phase, file, backend):
    server = serve(faults={"shard": in_phase(phase, lambda shard: shard.crash_in(file), times=1)})
    assert server.shard().assignment.backend == backend


def test_when_no_back_end_passes_its_self_test_the_exit_code_is_78(start):
    server = start(faults={"shard": in_phase(Phase.SELF_TEST, lambda shard: shard.fail(Cause.SELF_TEST_FAILED))})
    assert server.run_until_stopped().exit_code == 78
    assert server.incidents("action") == [
        "restarted with shards.attention = sdpa",
        "restarted with shards.attention = reference",
        "gave up: a restart cannot help",
    ]


def test_each_time_a_gpu_runs_out_of_memory_the_cache_shrinks_down_to_a_fifth(serve):
    server = serve(gpus=1)
    scales = []
    for _ in range(5):
        out_of_memory(server.shard())
        server.run_until_recovered()
        scales.append(server.shard().assignment.cache_scale)
    assert scales == [0.8, 0.6, 0.4, 0.2, 0.2]


def test_a_cache_that_the_operator_has_sized_does_not_shrink(serve):
    def fix_the_cache(plan):
        plan.replicas[0].cache_is_fixed = True

    server = serve(gpus=1, edit_plan=fix_the_cache)
    out_of_memory(server.shard())
    assert server.run_until_recovered()["action"] == "restarted"


def test_a_link_that_hangs_is_retried_without_p2p_then_without_shared_memory(serve):
    fault = in_phase(Phase.CONNECTING, hang, times=4)
    server = serve({**NO_RESTARTS, "shards.tensor_parallel": 2}, gpus=2, faults={"shard": fault})
    assert server.incidents("action") == ["restarted with NCCL_P2P_DISABLE = 1", "restarted with NCCL_SHM_DISABLE = 1"]
    assert server.shard(rank=1).assignment.environment == {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def test_a_link_is_not_blamed_for_a_rank_that_somebody_stopped(serve):
    def stop(shard):
        shard.stopped = True

    server = serve({"shards.tensor_parallel": 2}, gpus=2, faults={"shard": in_phase(Phase.CONNECTING, stop, times=1)})
    assert server.incidents("action") == ["restarted"]


def crash_in_kernels(server):
    """Returns the number by which the router knows the crash."""
    server.shard().progress.busy = True
    server.shard().crash_in("shard_kernels/cpu/backend.py")
    server.run_until_recovered()
    return server.view.routes[0].crash


def blame(server, crashes):
    replicas = [ReplicaId(generation=1, index=0)] * len(crashes)
    server.router.report(blame=Blame(fingerprint=7, replicas=replicas, crashes=crashes))
    server.run_for(1)


def test_a_requests_fault_leaves_no_remedy_behind_and_is_remembered_for_an_hour(serve):
    server = serve()
    crashes = [crash_in_kernels(server) for _ in range(4)]
    assert (remedies(server), server.view.routes[0].remedy_remains) == ({"shards.attention": "reference"}, True)
    crashes.append(crash_in_kernels(server))
    assert not server.view.routes[0].remedy_remains
    blame(server, crashes)
    assert (remedies(server), server.shard().assignment.backend, len(server.incidents())) == ({}, "cpu", 5)
    assert [each.fingerprint for each in server.view.blames] == [7]
    server.reactor.clock.now += 3600
    server.run_for(1)
    assert list(server.view.blames) == []


def test_a_remedy_that_other_crashes_earned_outlasts_a_blame(serve):
    server = serve()
    crashes = [crash_in_kernels(server) for _ in range(4)]
    blame(server, crashes[2:])
    assert (remedies(server), server.shard().assignment.backend) == ({"shards.attention": "sdpa"}, "sdpa")


def test_crashes_that_lie_far_apart_rule_nothing_out(serve):
    server = serve()
    for _ in range(3):
        crash_in_kernels(server)
        server.reactor.clock.now += CRASHES_COUNT_FOR
        server.run_for(1)
    assert remedies(server) == {}
