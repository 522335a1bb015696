"""Which generation a request gets, when a generation may end, and when requests are refused."""

import asyncio

from launcher.router.preparer import Preparer
from launcher.router.requests.errors import ErrorKind
from tests.launcher.router.fakes import MAX_QUEUE, RECOVERY_TIMEOUT


def latest_report(router):
    router.service.report_use()
    return router.reported("router_generations")[-1]


async def test_a_request_stays_on_its_generation_and_keeps_it_in_use(router):
    (old,) = await router.serve()
    before = await router.call("x")
    (new,) = await router.start_generation(2, replicas=1)
    await router.call("y")
    await router.set_intake(2)
    await router.call("z")
    assert (old.prompts, new.prompts) == (["x", "y"], ["z"])
    assert (latest_report(router).serial, latest_report(router).in_use) == (router.view.intake.serial, [1, 2])

    await router.lose_replica(generation=1)
    assert (new.prompts, latest_report(router).in_use) == (["z"], [1, 2])
    old = await router.start_replica(generation=1)
    await old.step(5)
    assert (before.text, latest_report(router).in_use) == ("abcde", [2])

    router.view.generations.remove(1)
    await router.lose_replica(generation=1)
    assert (latest_report(router).loaded, old.is_open) == ([2], False)


async def test_a_request_that_is_still_being_tokenized_keeps_its_generation_in_use(router, monkeypatch):
    run = Preparer.run

    async def run_slowly(*arguments, **options):
        await asyncio.sleep(1)
        return await run(*arguments, **options)

    monkeypatch.setattr(Preparer, "run", run_slowly)
    (old,) = await router.serve()
    await router.call("x")
    await router.start_generation(2, replicas=1)
    await router.set_intake(2)
    assert (old.prompts, latest_report(router).in_use) == ([], [1, 2])
    await asyncio.sleep(1)
    assert old.prompts == ["x"]


async def test_a_plan_is_kept_until_a_view_lists_its_generation(router):
    await router.serve()
    router.send_plan(2)
    await router.send_view()
    assert latest_report(router).loaded == [1, 2]
    router.view.latest_generation = 2  # the reload has been given up
    await router.send_view()
    assert latest_report(router).loaded == [1]


async def test_requests_wait_while_the_intake_is_closed(router):
    (old,) = await router.serve()
    await router.set_intake(0)
    await router.call("x")
    await asyncio.sleep(RECOVERY_TIMEOUT - 1)
    assert router.metric("launcher_requests_held") == 1
    (new,) = await router.start_generation(2, replicas=1)
    await router.set_intake(2)
    assert (old.prompts, new.prompts) == ([], ["x"])


async def test_an_intake_that_stays_closed_refuses_after_the_timeout(router):
    await router.serve()
    await router.set_intake(0)
    call = await router.call("x")
    await asyncio.sleep(RECOVERY_TIMEOUT)
    assert (call.error.kind, router.metric("launcher_requests_held")) == (ErrorKind.UNAVAILABLE, 0)


async def test_a_generation_that_fails_takes_only_its_own_requests_along(router):
    (old,) = await router.serve()
    doomed = await router.call("x")
    await old.step()
    await router.start_generation(2, replicas=1)
    await router.set_intake(2)
    safe = await router.call("y")
    router.view.generations.remove(1)
    await router.lose_replica(generation=1)
    assert "has failed and cannot return" in str(doomed.error)
    assert safe.is_waiting


async def test_nothing_is_held_before_the_first_replica_has_served(router):
    router.view.has_served = False
    router.view.status.state = "starting"
    await router.send_view()
    call = await router.call("x")
    assert (call.error.kind, str(call.error)) == (ErrorKind.UNAVAILABLE, "not accepting requests (starting)")


async def test_a_call_that_does_not_fit_the_queue_starts_none_of_its_choices(router):
    (shard,) = await router.serve()
    await router.call("x", choices=MAX_QUEUE - 1)
    too_many_now = await router.call("y", choices=2)
    too_many_ever = await router.call("y", choices=MAX_QUEUE + 1)
    await router.call("z")
    assert (too_many_now.error.kind, too_many_ever.error.kind) == (ErrorKind.OVERLOADED, ErrorKind.INVALID)
    assert shard.prompts == ["x"] * (MAX_QUEUE - 1) + ["z"]


async def test_a_drain_refuses_new_requests_and_ends_with_the_last_live_one(router):
    (shard,) = await router.serve()
    live = await router.call("x")
    router.view.refuse_requests = True
    await router.send_view()
    refused = await router.call("y")
    assert (refused.error.kind, router.service.drained.is_set()) == (ErrorKind.UNAVAILABLE, False)
    await shard.step(5)
    assert (live.text, router.service.drained.is_set()) == ("abcde", True)


async def test_an_abort_fails_running_and_waiting_requests_at_once(router):
    await router.serve()
    running = await router.call("x")
    await router.set_intake(0)
    waiting = await router.call("y")
    router.view.abort_reason = "the server is stopping"
    await router.send_view()
    assert (str(running.error), waiting.error.kind) == ("the server is stopping", ErrorKind.UNAVAILABLE)
    assert router.service.drained.is_set()


async def test_a_request_with_no_token_yet_goes_from_a_failed_generation_to_the_next(router):
    await router.serve()
    call = await router.call("x")
    (new,) = await router.start_generation(2, replicas=1)
    await router.set_intake(2)
    router.view.generations.remove(1)
    await router.lose_replica(generation=1)
    await new.step(5)
    assert (call.text, call.error) == ("abcde", None)


async def test_a_replica_that_a_reload_keeps_serves_both_generations_over_one_link(router):
    (shard,) = await router.serve()
    before = await router.call("x")
    await router.start_generation(2, replicas=0)
    router.view.routes.add(replica={"generation": 2}, endpoint=router.view.routes[0].endpoint)
    await router.set_intake(2)
    after = await router.call("y")
    await shard.step(5)
    del router.view.routes[0]
    router.view.generations.remove(1)
    await router.send_view()
    assert (before.text, after.text, len(shard.submits), shard.is_open) == ("abcde", "abcde", 2, True)
