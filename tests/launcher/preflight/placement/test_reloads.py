"""A reload leaves the plans of the models that it does not concern, and places the others in what is left."""

import pytest

from launcher.supervisor.generations.unconcerned import unconcerned_replicas
from tests.launcher.preflight.placement.hosts import Placed, model
from tests.support.hardware import GIB, machine

CHAT = model("chat", "8B")
FIXED_CHAT = model("chat", "8B", cache_tokens=8192)
EMBED = model("embed", "embedder")
CPU = {"gpus": [], "host_memory_available": 6 * GIB}


def stays(name, before, after, old_name=None):
    """Whether the supervisor would keep all of the model's processes."""
    old = before.plans[old_name or name]
    new = after.plans[name]
    old_config, new_config = (
        each.config.only(next(table for table in each.config.models if table.name == wanted))
        for each, wanted in ((before, old_name or name), (after, name))
    )
    everyone = list(range(len(old.replicas)))
    kept = unconcerned_replicas(old_config, old, new_config, new, everyone, after.crowded)
    return kept == everyone and len(new.replicas) == len(everyone)


@pytest.mark.parametrize(("chat", "hardware"), [(model("chat", "1B"), CPU), (FIXED_CHAT, machine("L4", "L4"))])
def test_a_model_stays_from_alone_to_several_and_back(chat, hardware):
    alone = Placed([chat], hardware)
    several = alone.reload([EMBED, chat])
    assert (several.problems, several.crowded) == ({}, [])
    assert stays("chat", alone, several)

    alone_again = several.reload([chat])
    assert stays("chat", several, alone_again)
    renamed = alone_again.reload([chat | {"served_name": "talk"}])
    assert stays("talk", alone_again, renamed, old_name="chat")
    assert renamed.reload([chat | {"served_name": "talk"}]).plans["talk"].replicas == alone.plans["chat"].replicas


@pytest.mark.parametrize(
    "change",
    [
        {"aliases": ["gpt-4o"]},
        {"load": "demand", "idle_timeout": 60},
        {"template_kwargs": {"enable_thinking": False}},
        {"adapters": {"sql": str(100 << 20)}},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.parametrize("others", [[], [EMBED]], ids=["alone", "several"])
def test_what_no_shard_reads_changes_no_plan(change, others):
    chat = model("chat", "3B")  # Its context is what the cache holds.
    before = Placed([chat, *others], machine("T4"))
    after = before.reload([chat | change, *others])
    assert all(stays(name, before, after) for name in before.plans)
    assert after.plans["chat"].warnings == before.plans["chat"].warnings != []


def test_added_adapters_are_claimed_where_there_is_room_and_else_named_if_they_are_large():
    roomy = Placed([FIXED_CHAT, EMBED], machine("A100"))
    after = roomy.reload([FIXED_CHAT | {"adapters": {"sql": str(GIB)}}, EMBED])
    assert after.claims("GPU-0")["chat"] == roomy.claims("GPU-0")["chat"] + GIB
    assert stays("chat", roomy, after)

    after = Placed([CHAT, EMBED], machine("L4")).reload([model("chat", "8B", adapter_bytes=GIB), EMBED])
    assert (
        "the added adapters take 1.1 GB, which the running caches have not left free" in after.plans["chat"].warnings[0]
    )


def test_without_room_the_problem_says_how_to_make_some_and_that_works():
    alone = Placed([CHAT], machine("L4"))
    refused = alone.reload([CHAT, EMBED])
    assert stays("chat", alone, refused)
    assert "has 0 kB of 22.0 GB left beside chat (22.0 GB)" in refused.problems["embed"]
    assert "lower shards.cache_tokens or shards.replicas for chat in the same reload" in refused.problems["embed"]

    mended = refused.reload([FIXED_CHAT, EMBED])
    assert (mended.problems, mended.crowded) == ({}, ["GPU-0"])


def test_a_model_takes_the_room_of_one_that_is_removed_once_that_has_gone():
    before = Placed([CHAT, model("code", "8B")], machine("L4", "L4"))
    after = before.reload([CHAT, model("math", "8B")])
    assert (after.gpus(), after.crowded) == ({"chat": [[0]], "math": [[1]]}, ["GPU-1"])
    assert stays("chat", before, after)


def test_a_changed_model_starts_beside_its_old_shards_where_both_fit():
    before = Placed([FIXED_CHAT, EMBED], machine("A100"))
    after = before.reload([model("chat", "8B", cache_tokens=9000), EMBED])
    assert after.crowded == []
    assert (stays("chat", before, after), stays("embed", before, after)) == (False, True)
    assert before.reload([CHAT, EMBED]).crowded == ["GPU-0"]


def test_a_shard_whose_claim_changes_does_not_stay():
    before = Placed([model("chat", "8B", replicas=2)], machine("A100", "A100"))
    after = before.reload([model("chat", "8B", replicas=1), model("code", "8B", replicas=2)])
    assert after.gpus()["chat"] == [[0]]
    old_config, new_config = (each.config.only(each.config.model) for each in (before, after))
    assert unconcerned_replicas(old_config, before.plans["chat"], new_config, after.plans["chat"], [0, 1], []) == []


def test_models_on_demand_give_their_room_to_one_that_is_added():
    first = model("a", "8B", "demand")
    alone = Placed([first], machine("L4"))
    after = alone.reload([first, model("b", "8B", "demand")])
    assert stays("a", alone, after)
    assert not after.problems
    assert not after.fit_together("a", "b")


def test_only_what_is_loaded_crowds_a_device():
    on_demand = [model(name, "8B", "demand", cache_tokens=16384) for name in "ab"]
    before = Placed([*on_demand, EMBED], machine("L4"))
    changed = [*on_demand, model("embed", "embedder", cache_tokens=4096)]
    assert [before.reload(changed, loaded).crowded for loaded in (["embed"], ["embed", "a"])] == [[], ["GPU-0"]]


def test_a_model_cannot_stop_taking_turns_at_the_cost_of_another():
    before = Placed([model(name, "8B", "demand") for name in "ab"], machine("L4"))
    after = before.reload([model("a", "8B"), model("b", "8B", "demand")])
    assert list(after.problems) == ["a"]
    assert stays("b", before, after)


def test_a_model_whose_change_is_refused_keeps_its_room():
    before = Placed([CHAT, EMBED], machine("L4"))
    after = before.reload([model("chat", "70B"), EMBED, model("code", "1B")])
    assert "left beside chat" in after.problems["code"]


def test_an_unchanged_config_restarts_every_model_in_its_place():
    models = [model("chat", "8B", gpus=[0]), model("code", "8B", gpus=[1], cache_tokens=8192)]
    before = Placed(models, machine("L4", "A100"))
    after = before.reload(models)
    assert after.plans == before.plans
    assert after.crowded == ["GPU-0"]


def test_a_standby_that_a_new_model_gets_is_one_no_more():
    chat = model("chat", "8B", replicas=1)
    before = Placed([chat], machine("L4", "L4"))
    after = before.reload([chat, EMBED])
    assert [each.plans["chat"].replicas[0].standby for each in (before, after)] == [["GPU-1"], []]
    assert stays("chat", before, after)


def test_a_model_leaves_a_retired_card_and_the_others_stay():
    models = [model("chat", "8B", replicas=1), model("code", "8B", replicas=1)]
    before = Placed(models, machine("L4", "L4", "L4"))
    before.machine = machine(("L4", {"retired_after": "Xid 79"}), "L4", "L4")
    after = before.reload([*models, EMBED | {"shards": {"device": "cpu"}}])
    assert (after.gpus(), after.crowded) == ({"chat": [[2]], "code": [[1]]}, ["GPU-2"])
    assert stays("code", before, after)
