"""A key's priority, its limit and its counts, through crashes, reloads and takeovers."""

import pytest

from launcher.config import Config
from launcher.router.answers.record import Record
from launcher.router.requests.errors import ErrorKind
from launcher.router.requests.key import ANYONE, Key
from tests.launcher.router.fakes import MAX_QUEUE

TEAM = Key("team", priority=5, max_requests=2)


class KeptRecord(Record):
    def add_begun(self, begun):
        self.kept = begun


def of_team(router, name, **labels):
    return router.service.metrics.registry.get_sample_value(f"launcher_key_{name}", {"key": "team", **labels})


def configure(router, **team):
    keys = [{"name": "team", "key": "sk-team", **team}]
    settings = {"model": {"id": "letters"}, "server": {"max_queue": MAX_QUEUE}, "key": keys}
    router.service.configure(Config.model_validate(settings))
    return router.service.keys.identify({"x-api-key": "sk-team"})


@pytest.mark.parametrize(
    ("key", "asked", "given"),
    [(TEAM, None, 5), (TEAM, 9, 9), (TEAM, -3, 5), (Key(priority=-5), 0, 0), (ANYONE, None, 0), (ANYONE, -3, -3)],
)
async def test_the_priority_reaches_the_shard_also_after_a_crash(router, key, asked, given):
    (shard,) = await router.serve()
    await router.call("a", key=key, priority=asked)
    await shard.step()
    successor = await router.crash_and_restart()
    assert [submit.priority for submit in shard.submits + successor.submits] == [given, given]


async def test_held_requests_go_to_a_new_replica_by_priority(router):
    await router.serve()
    await router.lose_replica()
    for prompt, priority in [("a", 1), ("b", 0), ("c", -1), ("d", 0)]:
        await router.call(prompt, priority=priority)
    shard = await router.start_replica()
    assert shard.prompts == ["c", "b", "d", "a"]


async def test_a_key_at_its_limit_is_refused_until_a_request_ends_in_any_way(router):
    (shard,) = await router.serve()
    key = configure(router, max_requests=2)
    leaving = await router.call("a", key=key, choices=3)
    await router.call("b", key=key)
    refused = await router.call("c", key=key)
    assert refused.error.kind is ErrorKind.OVERLOADED
    assert "key team has too many requests at once: key.max_requests is 2" in str(refused.error)
    assert (await router.call("d")).is_waiting

    await leaving.leave()
    assert (await router.call("e", key=key, max_tokens=10**6)).error.kind is ErrorKind.INVALID
    assert (await router.call("f", key=key)).is_waiting
    assert of_team(router, "requests_live") == 2
    await shard.step(5)
    assert of_team(router, "requests_live") == 0
    counts = {"finished": 2, "cancelled": 1, "invalid": 1, "overloaded": 1}
    assert {outcome: of_team(router, "requests_total", outcome=outcome) for outcome in counts} == counts
    assert (of_team(router, "prompt_tokens_total"), of_team(router, "generated_tokens_total")) == (5, 10)


async def test_a_reload_keeps_the_count_and_a_lower_limit_ends_nothing(router):
    (shard,) = await router.serve()
    key = configure(router, max_requests=3)
    calls = [await router.call(prompt, key=key) for prompt in "ab"]
    key = configure(router, max_requests=1)
    assert (await router.call("c", key=key)).error.kind is ErrorKind.OVERLOADED
    await shard.step(5)
    assert [call.text for call in calls] == ["abcde", "abcde"]


async def test_an_inherited_request_keeps_its_priority_and_is_counted_but_never_refused(router):
    (shard,) = await router.serve()
    key = configure(router, max_requests=1, priority=5)
    record = KeptRecord()
    await (await router.call("a", key=key, priority=7, record=record)).leave()
    await router.call("b", key=key)
    record.begun = record.kept
    record.takeovers = 1
    assert (await router.call("a", key=record.begun.key, record=record)).is_waiting
    assert shard.submits[-1].priority == 7
    assert of_team(router, "requests_live") == 2
