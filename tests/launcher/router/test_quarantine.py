"""The request that crashes shards is found and refused, and those beside it are not."""

import asyncio

from launcher.router.requests.errors import ErrorKind
from tests.launcher.router.fakes import RECOVERY_TIMEOUT


async def test_the_culprit_is_blamed_after_two_crashes_alone_and_its_neighbour_finishes(router):
    await router.serve()
    innocent = await router.call("i")
    culprit = await router.call("c")
    shard = await router.crash_and_restart()
    assert shard.prompts == ["i", "c"]

    shard = await router.crash_and_restart()
    assert shard.prompts == ["i"]
    await shard.step()
    assert shard.prompts == ["i"], "a prefill alone clears nobody"
    await shard.step()
    assert shard.prompts == ["c"]

    shard = await router.crash_and_restart()
    assert (shard.prompts, router.reported("blame")) == (["c"], [])
    shard = await router.crash_and_restart()
    await shard.step(3)
    assert (innocent.text, innocent.error, culprit.error.kind) == ("abcde", None, ErrorKind.FAILED)
    assert "crashed 4 shards" in str(culprit.error)
    (blame,) = router.reported("blame")
    assert list(blame.replicas) == [router.view.routes[0].replica] * 4


async def test_a_failure_that_no_request_can_have_caused_counts_against_none(router):
    await router.serve()
    await router.call("x")
    await router.call("y")
    for _ in range(5):
        await router.lose_replica(requests_suspected=False)
        shard = await router.start_replica()
    assert shard.prompts == ["x", "y"]


async def test_headway_between_crashes_clears_a_request(router):
    await router.serve()
    await router.call("x", max_tokens=20)
    await router.call("y", max_tokens=20)
    for _ in range(5):
        shard = await router.crash_and_restart()
        assert shard.prompts == ["x", "y"]
        await shard.step(2)


async def test_suspects_take_turns_on_one_replica_while_the_other_serves(router):
    await router.serve()
    await router.call("s")
    await router.call("t")
    await router.crash_and_restart()
    isolated = await router.crash_and_restart()
    other = await router.start_replica(1)
    await router.call("x")
    await router.call("y")
    assert (isolated.prompts, other.prompts) == (["s"], ["x", "y"])
    await isolated.step(2)
    assert (isolated.prompts, other.prompts) == (["t"], ["x", "y", "s"])


async def test_waiting_behind_a_suspect_has_no_timeout(router):
    await router.serve()
    await router.call("s")
    await router.crash_and_restart()
    shard = await router.crash_and_restart()
    behind = await router.call("x")
    await asyncio.sleep(2 * RECOVERY_TIMEOUT)
    await shard.step(7)
    assert behind.text == "abcde"


async def test_a_suspect_that_leaves_frees_its_replica(router):
    await router.serve()
    suspect = await router.call("s")
    await router.crash_and_restart()
    shard = await router.crash_and_restart()
    await router.call("x")
    await suspect.leave()
    await shard.step()
    assert shard.prompts == ["x"]


async def test_the_count_goes_on_when_a_client_gives_up_on_a_hang_and_sends_the_request_again(router):
    await router.serve()
    for _ in range(3):
        call = await router.call("c")
        await call.leave()
        await router.crash_and_restart()
    call = await router.call("c")
    await router.crash_and_restart()
    assert call.error.kind is ErrorKind.FAILED


async def test_a_request_that_left_before_the_last_step_is_no_suspect(router):
    (shard,) = await router.serve()
    for _ in range(2):
        call = await router.call("x")
        await call.leave()
        await shard.step()
        shard = await router.crash_and_restart()
    await router.call("y")
    await router.call("x")
    assert shard.prompts == ["y", "x"]


async def test_a_request_is_not_blamed_while_a_remedy_remains_and_is_then_refused_until_the_next_generation(router):
    await router.serve()
    culprit = await router.call("c")
    router.view.routes[0].remedy_remains = True
    for _ in range(6):
        await router.crash_and_restart()
    assert culprit.is_waiting
    router.view.routes[0].remedy_remains = False
    shard = await router.crash_and_restart()
    again = await router.call("c")
    assert ("crashed 7 shards" in str(again.error), shard.prompts) == (True, [])

    router.view.blames.extend(router.reported("blame"))
    (new,) = await router.start_generation(2, replicas=1)
    assert (await router.call("c")).error.kind is ErrorKind.FAILED
    await router.set_intake(2)
    await router.call("c")
    assert new.prompts == ["c"]
