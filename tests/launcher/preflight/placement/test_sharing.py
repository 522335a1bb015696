"""Where several models go at a start, and how they divide the memory. `Placed` checks the claims of every placement."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.launcher.preflight.placement.hosts import Placed, model
from tests.support.hardware import GIB, LLAMA_8B, machine, plan

CHAT = model("chat", "8B")
EMBED = model("embed", "embedder")
RERANK = model("rerank", "embedder")
EXCLUSIVE = ("A100", {"compute_mode": "exclusive_process"})
BUSY = ("A100", {"tenants": [{"pid": 7}], "memory_free": 60 * GIB})


def host(gib):
    return {"gpus": [], "host_memory_available": int(gib * GIB)}


@pytest.mark.parametrize(
    ("models", "cards", "expected"),
    [
        ([CHAT, EMBED, RERANK], ["L4"], {"chat": [[0]], "embed": [[0]], "rerank": [[0]]}),
        ([CHAT, EMBED], ["A100"] * 3, {"chat": [[0], [2], [1]], "embed": [[1]]}),
        ([CHAT, model("code", "8B")], ["L4"] * 4, {"chat": [[0], [2]], "code": [[1], [3]]}),
        ([model("big", "70B"), CHAT], ["A100"] * 3, {"big": [[0, 1]], "chat": [[2]]}),
        ([model("big", "70B"), EMBED], ["A100"] * 4, {"big": [[0, 1], [3, 2]], "embed": [[2]]}),
        ([model("chat", "8B", replicas=1), EMBED], ["L4"] * 3, {"chat": [[0]], "embed": [[1]]}),
        ([model("chat", "8B", tensor_parallel=2), EMBED], ["L4"] * 2, {"chat": [[0, 1]], "embed": [[0]]}),
        ([CHAT, model("embed", "embedder", gpus=[0, 2])], ["A100"] * 3, {"chat": [[1], [0], [2]], "embed": [[0], [2]]}),
        ([CHAT, model("code", "8B", gpus=[0])], ["L4"] * 2, {"chat": [[1]], "code": [[0]]}),
        ([CHAT, model("embed", "embedder", device="cpu")], ["L4"], {"chat": [[0]]}),
        ([CHAT, model("code", "8B", "demand")], ["L4"] * 3, {"chat": [[0], [2]], "code": [[1]]}),
        ([CHAT, EMBED], [BUSY, "A100"], {"chat": [[1]], "embed": [[1]]}),
        ([CHAT, EMBED], [EXCLUSIVE] * 2, {"chat": [[0]], "embed": [[1]]}),
        ([CHAT, EMBED, RERANK], ["L4"] * 3, {"chat": [[0], [2], [1]], "embed": [[1]], "rerank": [[1]]}),
    ],
)
def test_which_gpus_each_model_gets(models, cards, expected):
    placed = Placed(models, machine(*cards))
    assert (placed.gpus(), placed.problems) == (expected, {})


def test_a_lone_model_is_planned_as_ever():
    placed = Placed([CHAT], machine("L4", "L4"))
    assert placed.plans["chat"].replicas == plan(LLAMA_8B, machine("L4", "L4")).replicas
    assert (placed.capacity, placed.plans["chat"].replicas[0].claim_bytes) == ({}, 0)


def test_the_caches_divide_what_is_left_of_a_card():
    placed = Placed([CHAT, model("code", "3B"), EMBED], machine("A100"))
    chat, code, embed = (placed.plans[name].replicas[0] for name in ("chat", "code", "embed"))
    assert placed.claims("GPU-0").total() == pytest.approx(placed.capacity["GPU-0"], abs=10)
    assert chat.cache_bytes == pytest.approx(code.cache_bytes, rel=0.02)
    assert embed.cache_tokens == 2048
    assert all(each.shared and each.memory_budget == each.claim_bytes for each in (chat, code, embed))


def test_a_cache_grows_no_larger_than_a_full_batch_can_use():
    placed = Placed([model("a", "small"), model("b", "small", max_batch_size=4)], machine("H100"))
    assert [each.replicas[0].cache_tokens for each in placed.plans.values()] == [128 * 8192, 4 * 8192]


@pytest.mark.parametrize("hardware", [machine("A100"), host(64)], ids=["gpu", "cpu"])
def test_the_cache_of_an_embedder_grows_to_its_context_and_no_further(hardware):
    made = Placed([CHAT, model("embed", "long embedder")], hardware).plans["embed"]
    assert made.max_context == made.replicas[0].cache_tokens == 32768


def test_each_models_own_limits_hold():
    models = [model("a", "1B", gpu_memory_fraction=0.2), model("b", "1B", cache_tokens=4096), model("c", "1B")]
    placed = Placed(models, machine("A100"))
    claims = placed.claims("GPU-0")
    assert 0.19 * 80 * GIB < claims["a"] <= 0.2 * 80 * GIB
    assert placed.plans["b"].replicas[0].cache_tokens == 4096
    assert claims["c"] > 50 * GIB
    halved = Placed([model("a", "1B"), model("b", "1B")], machine("A100"), {"gpu_memory_fraction": 0.5})
    assert halved.claims("GPU-0").total() <= 40 * GIB


def test_adapters_are_counted_for_one_model_and_for_several():
    for others in ([], [EMBED]):
        plain, adapted = (Placed([model("chat", "8B", adapter_bytes=n), *others], machine("L4")) for n in (0, GIB))
        lost = plain.plans["chat"].replicas[0].cache_bytes - adapted.plans["chat"].replicas[0].cache_bytes
        assert lost == pytest.approx(GIB, rel=1e-3)
    assert "not enough host memory" in Placed([model("a", "small", adapter_bytes=4 * GIB)], host(4)).problems["a"]


def test_models_make_do_with_small_caches_rather_than_leave_one_out():
    placed = Placed([CHAT, model("code", "small"), EMBED], machine("L4"))
    assert not placed.problems
    assert placed.plans["chat"].max_context < 8192
    assert "the cache holds no more" in placed.plans["chat"].warnings[0]


def test_models_are_packed_tightly_if_they_do_not_fit_when_spread():
    def sized(name, gib):
        return model(name, "small", adapter_bytes=gib * GIB, tensor_parallel=1)

    placed = Placed([sized("a", 34), sized("b", 34), *(sized(name, 22) for name in "cde")], machine("A100", "A100"))
    assert placed.gpus() == {"a": [[0]], "b": [[0]], "c": [[1]], "d": [[1]], "e": [[1]]}


def test_a_standby_is_a_card_that_no_model_uses():
    placed = Placed([model("chat", "8B", replicas=1), EMBED], machine("L4", "L4", "L4", "T4"))
    assert [each.replicas[0].standby for each in placed.plans.values()] == [["GPU-2"], ["GPU-2"]]


def test_three_large_models_on_demand_take_turns_beside_one_that_stays():
    placed = Placed([*(model(name, "8B", "demand") for name in "abc"), EMBED], machine("L4"))
    assert not placed.problems
    assert not placed.fit_together("a", "b")
    assert {placed.plans[name].max_context for name in "abc"} == {8192}


def test_models_on_demand_that_fit_together_keep_doing_so():
    placed = Placed([model(name, "3B", "demand") for name in "abc"], machine("A100"))
    assert placed.fit_together("a", "b", "c")
    assert placed.claims("GPU-0").total() > 0.99 * placed.capacity["GPU-0"]

    placed = Placed([model("a", "8B", "demand"), model("b", "8B", "demand"), EMBED | {"load": "demand"}], machine("L4"))
    assert [placed.fit_together(*pair) for pair in (("a", "embed"), ("b", "embed"), "ab")] == [True, True, False]


def test_models_on_demand_spread_over_the_cards_before_they_take_turns():
    placed = Placed([model(name, "8B", "demand") for name in "abcd"], machine("L4", "L4"))
    assert placed.gpus() == {"a": [[0]], "b": [[1]], "c": [[0]], "d": [[1]]}


def test_a_card_for_one_process_is_never_shared():
    placed = Placed([CHAT, EMBED], machine(EXCLUSIVE))
    assert "Exclusive Process, and takes no process beside chat" in placed.problems["embed"]
    in_turns = Placed([each | {"load": "demand"} for each in (CHAT, EMBED, RERANK)], machine(EXCLUSIVE))
    assert not in_turns.problems
    assert not in_turns.fit_together("embed", "rerank")
    assert not Placed([CHAT, EMBED], machine(EXCLUSIVE, mps_daemon=True)).problems


@pytest.mark.parametrize(
    ("misfit", "message"),
    [
        (
            model("code", "8B"),
            "the model does not fit beside the others: on a GPU it needs 16.1 GB of weights + 2.1 GB of workspace + "
            "67 MB to cache 512 tokens = 18.2 GB, but L4 (GPU-0) has 3.7 GB of 22.0 GB left beside chat (18.2 GB). "
            'The models would take turns with load = "demand" for chat, code',
        ),
        (model("code", "70B"), "the model does not fit on 1 GPU"),
        (model("code", "small", backend="cpu"), "shards.backend is cpu"),
        (model("code", "small", replicas=2), "need 2 GPUs, but 1 are usable"),
    ],
    ids=["beside the others", "even alone", "found late", "too few cards"],
)
def test_a_model_that_cannot_be_placed_takes_nothing_from_the_others(misfit, message):
    placed = Placed([CHAT, misfit, EMBED], machine("L4"))
    assert message in placed.problems["code"]
    assert placed.plans == Placed([CHAT, EMBED], machine("L4")).plans


def test_where_room_is_short_a_model_that_loads_at_the_start_goes_first():
    assert list(Placed([model("rare", "8B", "demand"), CHAT], machine("L4")).problems) == ["rare"]


def test_on_the_cpu_models_divide_the_memory_but_not_the_cores():
    models = [model("a", "1B"), model("b", "1B", replicas=2), EMBED]
    placed = Placed(models, host(12))
    assert [each.threads for each in placed.plans.values()] == [32, 16, 32]
    assert 8192 < placed.plans["a"].max_context < Placed(models, host(64)).plans["a"].max_context
    assert placed.capacity["cpu"] - placed.claims("cpu").total() > GIB

    short = Placed(models, host(4))
    assert list(short.problems) == ["b"]
    assert "with 2.5 GB of weights and a cache of 512 tokens, but 1.3 GB of 4.0 GB is left" in short.problems["b"]
    assert not Placed([each | {"load": "demand"} for each in models], host(4)).problems


_SHARDS = st.fixed_dictionaries(
    {},
    optional={
        "device": st.sampled_from(["auto", "auto", "cpu"]),
        "replicas": st.integers(1, 2),
        "tensor_parallel": st.integers(1, 2),
        "cache_tokens": st.sampled_from([600, 30_000]),
        "gpu_memory_fraction": st.sampled_from([0.4, 0.98]),
    },
)
_MODELS = st.dictionaries(
    st.sampled_from("abcde"),
    st.tuples(
        st.sampled_from(["embedder", "small", "1B", "8B"]),
        st.sampled_from(["start", "demand"]),
        st.sampled_from([0, 0, GIB]),
        _SHARDS,
    ),
    min_size=1,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(_MODELS, _MODELS, st.lists(st.sampled_from(["T4", "L4", "A100", BUSY, EXCLUSIVE]), max_size=3), st.data())
def test_claims_never_exceed_capacity_at_a_start_or_after_a_reload(first, changes, cards, data):
    def tables(drawn):
        return [model(name, kind, load, size, **shards) for name, (kind, load, size, shards) in drawn.items()]

    before = Placed(tables(first), machine(*cards, host_memory_available=24 * GIB))
    removed = data.draw(st.sets(st.sampled_from("abcde"), max_size=2)) - set(changes)
    second = {name: each for name, each in (first | changes).items() if name not in removed}
    after = before.reload(tables(second))

    for name in set(before.plans) & set(second) - set(changes):
        old = before.plans[name]
        new = after.plans[name]
        assert [(each.devices, each.cache_tokens) for each in new.replicas] == [
            (each.devices, each.cache_tokens) for each in old.replicas
        ]
    for gpu in after.hardware.gpus:
        if gpu.compute_mode == "exclusive_process" and len(tenants := list(after.claims(gpu.uuid))) > 1:
            assert not after.fit_together(*tenants[:2])
