"""A replica that an operator drains or restarts."""

import asyncio

from tests.launcher.router.fakes import RECOVERY_TIMEOUT


async def close(router, index, *, is_closed=True):
    router.view.routes[index].is_closed = is_closed
    await router.send_view()


async def test_it_gets_no_new_request_and_is_reported_once_its_last_is_over(router):
    first, second = await router.serve(replicas=2)
    await router.call("a")
    await close(router, 0)
    for prompt in "bcd":
        await router.call(prompt)
    await first.step(4)
    assert (first.prompts, second.prompts, router.reported("emptied")) == (["a"], ["b", "c", "d"], [])
    await first.step()
    router.service.sweep(1)
    assert [replica.index for replica in router.reported("emptied")] == [0]


async def test_it_is_also_reported_if_its_last_client_leaves(router):
    await router.serve(replicas=2)
    call = await router.call("a")
    await close(router, 0)
    await call.leave()
    router.service.sweep(1)
    assert len(router.reported("emptied")) == 1


async def test_requests_that_are_left_move_and_its_absence_is_no_recovery(router):
    first, second = await router.serve(replicas=2)
    call = await router.call("a")
    await first.step(2)
    await close(router, 0)
    await router.lose_replica(0)
    await second.step(3)
    await close(router, 0, is_closed=False)
    await router.start_replica(0)
    assert (call.text, call.error) == ("abcde", None)
    assert router.metric("launcher_recovery_seconds_count") == 0


async def test_requests_wait_for_the_only_replica_until_it_is_open_again(router):
    (shard,) = await router.serve()
    await close(router, 0)
    call = await router.call("a")
    await asyncio.sleep(2 * RECOVERY_TIMEOUT)
    assert (shard.prompts, call.is_waiting) == ([], True)
    await close(router, 0, is_closed=False)
    await shard.step(5)
    assert call.text == "abcde"
