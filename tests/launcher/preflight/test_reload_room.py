"""Whether a reload's new shards fit beside the old ones. A wrong answer runs a GPU out of memory."""

import pytest

from launcher.host.hardware import Hardware
from launcher.preflight.plan import reload_room
from shard_proto.v1.control_pb2 import PlannedModel, PreflightResult
from tests.support.hardware import GIB, LLAMA_1B, LLAMA_8B, machine, plan

HOST = {"cpu_cores": 8, "host_memory": 64 * GIB, "host_memory_available": 64 * GIB}
FIXED_CACHE = {"shards.cache_tokens": 8192}  # 1 GiB, beside 15 GiB of weights


def crowded_gpus(settings, *cards_now):
    """Plans as a reload does: for the cards as they were before the running shards took them."""
    before = machine(*["A100"] * len(cards_now))
    old_plan = plan(LLAMA_8B, before)
    hardware_json = Hardware(**HOST, **before).model_dump_json()
    running = PreflightResult(models=[PlannedModel(plan=old_plan)], hardware_json=hardware_json)
    now = Hardware(**HOST, **machine(*[("A100", changes) for changes in cards_now]))
    new_plan = plan(LLAMA_8B, reload_room.without_running(now, running).model_dump(), settings)
    assert len(new_plan.replicas) == len(cards_now)
    return reload_room.crowded(now, [old_plan], new_plan)


def test_a_fixed_cache_starts_beside_the_old_shard_only_where_weights_cache_and_workspace_fit():
    assert crowded_gpus(FIXED_CACHE, {"memory_free": 19 * GIB}, {"memory_free": 17 * GIB}) == ["GPU-1"]


def test_a_cache_that_takes_what_is_free_waits_for_the_old_shard():
    assert crowded_gpus({}, {"memory_free": 60 * GIB}) == ["GPU-0"]


def test_a_card_that_allows_one_process_never_has_room():
    assert crowded_gpus(FIXED_CACHE, {"memory_free": 60 * GIB, "compute_mode": "exclusive_process"}) == ["GPU-0"]


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ({}, []),
        ({"host_memory_available": 2 * GIB}, ["cpu"]),
        ({"cgroup_memory_limit": 5 * GIB}, ["cpu"]),
        ({"cgroup_memory_limit": 16 * GIB}, []),
    ],
)
def test_on_the_cpu_the_hosts_memory_and_the_cgroups_limit_decide(memory, expected):
    made = plan(LLAMA_1B, {"gpus": []}, FIXED_CACHE)
    assert reload_room.crowded(Hardware(**HOST | memory, gpus=[]), [made], made) == expected
