"""The router finds out when a replica does not have a request that it was sent."""

from launcher.config import Config

STALL_TIMEOUT = int(Config().supervisor.stall_timeout)


async def test_a_request_that_is_missing_from_the_answer_is_reported(router):
    (shard,) = await router.serve()
    await router.call("x")
    router.service.sweep(1)
    await shard.answer_roll_call()
    assert router.reported("unattended") == []
    shard.running.clear()
    router.service.sweep(1)
    await shard.answer_roll_call()
    assert router.reported("unattended") == [router.view.routes[0].replica]


async def test_one_that_has_finished_or_came_after_the_question_is_not(router):
    (shard,) = await router.serve()
    await router.call("x")
    router.service.sweep(1)
    await shard.step(5)
    await router.call("y")
    shard.running.clear()
    await shard.answer_roll_call()
    assert router.reported("unattended") == []


async def test_silence_is_reported_only_after_a_stall_would_have_been_and_only_with_requests(router):
    (shard,) = await router.serve()
    router.service.sweep(1)
    assert shard.roll_calls == 0
    await router.call("x")
    for _ in range(STALL_TIMEOUT + 2):
        router.service.sweep(1)
    assert (shard.roll_calls, router.reported("silent")) == (1, [])
    for _ in range(2):
        router.service.sweep(1)
    assert router.reported("silent") == [router.view.routes[0].replica]
