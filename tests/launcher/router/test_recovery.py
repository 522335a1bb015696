"""A request outlives its replica: attempts, positions, holding, and supervisor.recovery_timeout."""

import asyncio

import pytest

from launcher.router.requests.errors import ErrorKind
from tests.launcher.router.fakes import RECOVERY_TIMEOUT, settle


async def test_a_request_goes_on_from_its_journal_with_the_same_seed(router):
    first, second = await router.serve(replicas=2)
    call = await router.call("z")
    await first.step(2)
    await router.lose_replica(0)
    (original,) = first.submits
    (resumed,) = second.submits
    assert (resumed.attempt, resumed.generated, resumed.sampling) == (2, [0, 1], original.sampling)
    await second.step(3)
    assert (call.text, call.is_waiting, first.is_open) == ("abcde", False, False)
    assert router.metric("launcher_migrated_requests_total") == 1


async def test_a_repeated_token_is_dropped(router):
    (shard,) = await router.serve()
    call = await router.call("z")
    tokens = shard.next_tokens()
    await shard.deliver(tokens)
    await shard.deliver(tokens)
    assert (call.text, len(shard.submits)) == ("a", 1)


async def test_a_gap_starts_one_new_attempt_and_the_old_one_counts_no_more(router):
    (shard,) = await router.serve()
    call = await router.call("z")
    await shard.step()
    late = shard.next_tokens()
    after_the_gap = shard.next_tokens() + shard.next_tokens()
    await shard.deliver(after_the_gap)
    await shard.deliver(late)
    assert call.text == "a"
    assert [(submit.attempt, submit.generated) for submit in shard.submits] == [(1, []), (2, [0])]
    await shard.step(4)
    assert call.text == "abcde"


async def test_a_link_that_breaks_and_returns_gets_its_requests_again(router):
    (shard,) = await router.serve()
    call = await router.call("z")
    await shard.step()
    shard.callbacks.on_down()
    assert not router.service.health.is_good
    shard.callbacks.on_up()
    await settle()
    await shard.step(4)
    assert (call.text, len(shard.submits), router.service.health.is_good) == ("abcde", 2, True)


async def test_requests_are_held_until_a_replica_returns_and_then_keep_their_order(router):
    await router.serve()
    running = await router.call("x")
    await router.lose_replica()
    arriving = await router.call("y")
    await asyncio.sleep(RECOVERY_TIMEOUT - 1)
    assert router.metric("launcher_requests_held") == 2
    shard = await router.start_replica()
    assert shard.prompts == ["x", "y"]
    await asyncio.sleep(2 * RECOVERY_TIMEOUT)
    await shard.step(5)
    assert (running.text, arriving.text, router.metric("launcher_requests_held")) == ("abcde", "abcde", 0)


async def test_each_held_request_waits_for_the_timeout_and_is_told_why_it_failed(router):
    (shard,) = await router.serve()
    early = await router.call("x")
    await shard.step(2)
    await router.lose_replica()
    await asyncio.sleep(RECOVERY_TIMEOUT / 2)
    late = await router.call("y")
    router.view.status.detail = "out of memory"
    await router.send_view()
    await asyncio.sleep(RECOVERY_TIMEOUT / 2)
    assert (early.text, early.error.kind, late.is_waiting) == ("ab", ErrorKind.UNAVAILABLE, True)
    assert str(early.error) == "no replica returned within supervisor.recovery_timeout (60 s): out of memory"
    shard = await router.start_replica()
    assert shard.prompts == ["y"]


async def test_the_timeout_starts_anew_with_each_outage(router):
    await router.serve()
    call = await router.call("x")
    for _ in range(3):
        await router.lose_replica()
        await asyncio.sleep(RECOVERY_TIMEOUT - 1)
        await router.start_replica()
    assert call.is_waiting


async def test_a_client_that_leaves_is_forgotten_wherever_its_request_is(router):
    (shard,) = await router.serve()
    running = await router.call("x")
    held = await router.call("y")
    await running.leave()
    assert shard.prompts == ["y"]
    await router.lose_replica()
    await held.leave()
    shard = await router.start_replica()
    assert shard.submits == []
    assert router.metric("launcher_requests_total", outcome="cancelled") == 2


async def test_a_stop_string_frees_the_request_in_the_shard(router):
    (shard,) = await router.serve()
    call = await router.call("z", stop=["bc"])
    await shard.step(3)
    assert (call.text, call.is_waiting, shard.prompts) == ("a", False, [])


@pytest.mark.parametrize(("is_the_requests", "kind"), [(True, ErrorKind.INVALID), (False, ErrorKind.FAILED)])
async def test_a_shards_error_comes_after_the_tokens_before_it(router, is_the_requests, kind):
    (shard,) = await router.serve()
    call = await router.call("z")
    good, bad = shard.next_tokens() + shard.next_tokens()
    bad.error = "no token is allowed"
    bad.is_client_error = is_the_requests
    await shard.deliver([good, bad])
    assert (call.text, call.error.kind, str(call.error)) == ("a", kind, "no token is allowed")


async def test_the_supervisor_hears_once_that_a_replica_has_finished_a_request(router):
    (shard,) = await router.serve()
    await router.call("x")
    await router.call("y")
    await shard.step(4)
    assert router.reported("request_finished") == []
    await shard.step()
    assert router.reported("request_finished") == [router.view.routes[0].replica]
