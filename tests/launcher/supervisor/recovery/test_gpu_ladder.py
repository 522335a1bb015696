"""On a GPU: which failures turn graphs off and then change the back end, and what a restart takes over."""

import signal

import pytest

from shard_proto.causes import Cause
from shard_proto.progress import Phase
from shard_proto.v1.control_pb2 import Failure
from tests.launcher.supervisor.fake_server import hang, in_phase

FAILURES = {
    "a CUDA error": lambda shard: shard.fail(Cause.GPU_FAULT),
    "an abort": lambda shard: shard.die(signal.SIGABRT),
    "a stall": hang,
}


def like_an_h100(plan):
    plan.cuda_graphs = True
    for replica in plan.replicas:
        replica.backends[:] = ["triton", "flash", "sdpa"]
        replica.triton = True


@pytest.fixture
def serve_on_a_gpu(serve):
    return lambda settings=None, **options: serve(settings, **{"gpus": 1, "edit_plan": like_an_h100, **options})


def settings_of(server):
    assignment = server.shard().assignment
    return assignment.backend, assignment.plan.cuda_graphs, assignment.plan.replicas[0].triton


@pytest.mark.parametrize("failure", FAILURES)
def test_every_second_failure_in_service_steps_down_whatever_its_stack(serve_on_a_gpu, failure):
    server = serve_on_a_gpu({"supervisor.max_restarts": 9})
    rungs = []
    for _ in range(6):
        FAILURES[failure](server.shard())
        server.run_until_recovered()
        rungs.append(settings_of(server))
    assert rungs[::2] == [("triton", True, True), ("triton", False, True), ("flash", False, False)]
    assert server.incidents("action")[1::2] == [
        "restarted with shards.cuda_graphs = false",
        "restarted with shards.attention = flash",
        "restarted with shards.attention = sdpa",
    ]
    assert {(each.setting, each.value) for each in server.status.remedies} == {
        ("shards.cuda_graphs", "false"),
        ("shards.attention", "sdpa"),
    }


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    ("phase", "expected"), [(Phase.SELF_TEST, ("flash", True, False)), (Phase.WARMING_UP, ("triton", False, True))]
)
def test_one_failure_in_a_start_steps_down(serve_on_a_gpu, failure, phase, expected):
    server = serve_on_a_gpu(
        {"supervisor.max_restarts": 0}, faults={"shard": in_phase(phase, FAILURES[failure], times=1)}
    )
    assert settings_of(server) == expected


def test_a_slow_disk_and_a_kill_change_nothing(serve_on_a_gpu):
    server = serve_on_a_gpu(faults={"shard": in_phase(Phase.LOADING, hang, times=1)})
    for _ in range(2):
        server.shard().die(signal.SIGKILL)
        server.run_until_recovered()
    assert (settings_of(server), list(server.status.remedies)) == (("triton", True, True), [])


def test_a_graph_that_fails_while_requests_run_is_proof_at_once_and_no_request_is_suspected(serve_on_a_gpu):
    server = serve_on_a_gpu({"supervisor.max_restarts": 0})
    server.shard().progress.busy = True
    server.shard().fail(Cause.GRAPH_FAILED)
    assert server.run_until_recovered()["action"] == "restarted with shards.cuda_graphs = false"
    assert not server.view.routes[0].requests_suspected


def test_a_stall_never_leads_to_the_slowest_back_end(serve_on_a_gpu):
    def like_a_p40(plan):
        plan.replicas[0].backends[:] = ["sdpa", "reference"]

    server = serve_on_a_gpu(edit_plan=like_a_p40, faults={"shard": in_phase(Phase.WARMING_UP, hang, times=2)})
    assert server.shard().assignment.backend == "sdpa"


def test_a_capture_that_runs_out_of_memory_beside_a_fixed_cache_turns_graphs_off(serve_on_a_gpu):
    def with_a_fixed_cache(plan):
        like_an_h100(plan)
        plan.replicas[0].cache_is_fixed = True

    server = serve_on_a_gpu(edit_plan=with_a_fixed_cache)
    server.shard().report(failure=Failure(cause=Cause.GPU_OOM, traceback='File "shard/runner/cuda_graphs.py"'))
    assert server.run_until_recovered()["action"] == "restarted with shards.cuda_graphs = false"


def test_spares_import_the_back_end_that_the_next_start_will_use(serve_on_a_gpu):
    server = serve_on_a_gpu({"supervisor.spares": 1})
    server.run_for(1)
    assert {"shard_kernels.triton.backend:TritonBackend", "shard_kernels.triton.preload"} <= {
        *server.spares()[0].preloaded
    }

    fault = in_phase(Phase.SELF_TEST, FAILURES["an abort"], times=1)
    server.faults["shard"] = fault
    server.shard().die(signal.SIGKILL)
    server.run_until(lambda: server.status.remedies and server.status.state == "ready" and server.spares())
    server.run_for(1)
    assert server.spares()[0].preloaded == ("shard_kernels.flash:FlashBackend",)


def test_a_restart_takes_over_each_ranks_measurement_unless_it_may_be_wrong(serve_on_a_gpu):
    server = serve_on_a_gpu({"shards.tensor_parallel": 2, "supervisor.max_restarts": 9}, gpus=2)

    def taken_over():
        return [shard.assignment.step_memory.kept for shard in server.shards()]

    assert taken_over() == [0, 0]
    server.shard().die(signal.SIGKILL)
    server.run_until_recovered()
    assert taken_over() == [1, 2]

    server.shard().fail(Cause.GPU_OOM)
    server.run_until_recovered()
    assert taken_over() == [0, 0], "a remedy has changed the settings"

    server.faults["shard"] = in_phase(Phase.LOADING, lambda shard: shard.die(signal.SIGKILL), times=1)
    server.shard().die(signal.SIGKILL)
    server.run_until(lambda: len(server.incidents()) == 4 and server.status.state == "ready")
    assert taken_over() == [0, 0], "the last start failed"
