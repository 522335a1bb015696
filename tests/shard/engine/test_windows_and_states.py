"""The books of window pages, recurrent states and a model's own cache."""

import random
from collections import Counter

import pytest

from shard.architecture.cache import CacheSize
from shard.batch import pages_for
from shard_proto.v1.engine_pb2 import Crop
from tests.shard.engine.simulation import PAGE, Simulation, continuation

LONGEST_CROP = 9
WINDOWS = {"size": CacheSize(400, 40, 0), "window": 10}
STATES = {"size": CacheSize(400, 400, 12)}
BOTH = {"size": CacheSize(400, 40, 12), "window": 10}
each_kind = pytest.mark.parametrize("kind", [WINDOWS, STATES, BOTH], ids=["windows", "states", "both"])


def text(length, seed):
    return random.Random(seed).choices(range(2, 200), k=length)


def random_simulation(rng):
    """Its pools may be as small as one sequence needs."""
    pages = rng.randint(6, 30)
    window = rng.choice([0, 1, 4, 5, 11, 200])
    fewest = pages_for(window + LONGEST_CROP, PAGE) + 1
    window_pages = min(pages, fewest + rng.choice([0, 2, 8])) if window else pages
    keeps_own_cache = rng.random() < 0.15
    overlaps = not keeps_own_cache and rng.random() < 0.5
    simulation = Simulation(
        CacheSize(pages, window_pages, rng.choice([0, 0, 1, 3, 9])),
        window=window,
        keeps_own_cache=keeps_own_cache,
        seats=rng.randint(1, 6),
        step_tokens=rng.randint(1, 30),
        prefix_tokens=rng.choice([0, 12, 1000, 1000]),
        max_draft=0 if overlaps else rng.choice([0, 5]),
        overlaps=overlaps,
        mask_is_ready=lambda: rng.random() < 0.5,
    )
    return simulation, pages * PAGE


def add_at_random(simulation, room, rng, priority=0):
    earlier = rng.choice(simulation.sequences).tokens if simulation.sequences else []
    prompt = [*earlier[: rng.choice([0, rng.randrange(room), room])], *rng.choices([0, 1], k=rng.randint(1, 25))]
    prompt = prompt[: room - 1]
    crops = []
    if len(prompt) > LONGEST_CROP and rng.random() < 0.3:
        position = rng.randint(0, len(prompt) - LONGEST_CROP)
        crops.append(Crop(position=position, length=rng.randint(2, LONGEST_CROP), is_bidirectional=True))
    max_tokens = rng.randint(1, min(40, room - len(prompt)))
    grammar = rng.choice(["", "", "any"])
    call = rng.choice([0, 1 + 100 * priority])  # the choices of a call have one priority
    simulation.add(prompt, max_tokens, grammar=grammar, crops=crops, call=call, priority=priority)


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 200), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_every_page_and_state_that_is_read_holds_the_right_tokens(seeds):
    totals = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        simulation, room = random_simulation(rng)
        cancelled = set()
        for _ in range(10):
            add_at_random(simulation, room, rng, priority=rng.randrange(3) if seed % 2 else 0)
            for _ in range(rng.choice([0, 1, 3, 15])):
                simulation.step()
            if rng.random() < 0.15:
                request = rng.choice(simulation.sequences).request
                simulation.engine.remove(request)
                cancelled.add(request)
        simulation.finish()
        for sequence in simulation.sequences:
            tokens = simulation.tokens[sequence.request]
            count = len(tokens) if sequence.request in cancelled else sequence.sampling.max_tokens
            assert tokens == continuation(sequence.tokens[: sequence.prompt_length], count), seed
            totals.update(reused=sequence.reused_tokens or 0)
        totals += simulation.totals
    assert totals["preemptions"] and totals["drafted"] and totals["reused"]


def test_a_long_prompt_passes_through_few_window_pages_in_full_steps():
    simulation = Simulation(CacheSize(400, 12, 0), window=10)
    simulation.serve(text(1280, seed=0))
    assert simulation.totals["steps"] == 1280 // 32


@each_kind
def test_the_next_turn_of_a_chat_is_found_after_a_long_prompt_has_come_between(kind):
    simulation = Simulation(**kind)
    first = simulation.serve(text(70, seed=0), max_tokens=30)
    simulation.serve(text(600, seed=1))
    assert simulation.serve(first.tokens + text(9, seed=2)).reused_tokens == 96
    # A template may leave the reasoning out of an earlier answer.
    assert simulation.serve(first.tokens[:70] + text(20, seed=3)).reused_tokens == 68


@each_kind
def test_the_choices_of_a_call_compute_a_long_prompt_about_once(kind):
    simulation = Simulation(**kind)
    choices = [simulation.add(text(203, seed=0), max_tokens=3, call=1) for _ in range(4)]
    simulation.finish()
    assert all(choice.reused_tokens >= 192 for choice in choices[1:])


@each_kind
def test_a_long_system_prompt_is_found_from_its_third_use_at_the_latest(kind):
    simulation = Simulation(**kind)
    system = text(202, seed=0)
    reused = [simulation.serve(system + text(250, seed), max_tokens=9).reused_tokens for seed in range(1, 7)]
    assert reused[2:] == [200] * 4


def test_snapshots_cost_a_prompt_at_most_two_more_steps():
    simulation = Simulation(**STATES, step_tokens=1000)
    steps = []
    for seed in (1, 2, 3):
        simulation.totals.clear()
        simulation.serve(text(100, seed=0) + text(50, seed))
        steps.append(simulation.totals["steps"])
    assert steps == [2, 3, 2]


def test_a_long_answer_keeps_one_snapshot_and_pushes_out_no_other():
    simulation = Simulation(CacheSize(400, 400, 4))
    simulation.serve(text(30, seed=0))
    simulation.serve(text(30, seed=1), max_tokens=200)
    assert simulation.serve(text(30, seed=0)).reused_tokens == 28


@each_kind
def test_a_preempted_sequence_goes_on_from_near_where_it_was(kind):
    simulation = Simulation(**kind)
    sequence = simulation.add(text(50, seed=0), max_tokens=100)
    while sequence.generated_count < 70:
        simulation.step()
    simulation.engine.scheduler._preempt_one()
    simulation.finish()
    assert simulation.tokens[1] == continuation(text(50, seed=0), 100)
    assert simulation.model.computed < 150 + 16


def test_no_more_sequences_run_than_there_are_states_and_the_usage_says_so():
    simulation = Simulation(CacheSize(400, 400, 3))
    for seed in range(5):
        simulation.add(text(3, seed), max_tokens=5)
    output = simulation.step()
    assert (output.running, output.waiting, output.cache_usage) == (3, 2, 1)


def test_a_late_mask_computes_no_token_twice():
    turns = iter(range(1000))
    simulation = Simulation(**STATES, overlaps=True, mask_is_ready=lambda: next(turns) % 3 == 0)
    simulation.add(text(10, seed=0), max_tokens=20, grammar="any")
    simulation.finish()
    assert simulation.tokens[1] == continuation(text(10, seed=0), 20)
    assert simulation.model.computed == 29


def test_a_model_with_its_own_cache_hears_of_a_cancelled_request_at_once():
    simulation = Simulation(CacheSize(40, 40, 0), keeps_own_cache=True)
    simulation.add(text(10, seed=0), max_tokens=20)
    simulation.step()
    assert simulation.model.own
    simulation.engine.remove(1)
    assert simulation.engine.is_busy
    simulation.step()
    assert not simulation.model.own


def test_an_image_that_the_window_pages_could_never_hold_fails_its_request():
    simulation = Simulation(**WINDOWS)
    simulation.add(text(300, seed=0), crops=[Crop(position=20, length=200, is_bidirectional=True)])
    simulation.serve(text(10, seed=1))
    assert simulation.errors == {1: "an image of 200 tokens does not fit in the sliding layers' cache"}


def test_a_whole_image_is_not_scored_beyond_the_rows_that_have_memory():
    simulation = Simulation(**WINDOWS, seats=8)
    crop = Crop(position=2, length=9, is_bidirectional=True)
    sequence = simulation.add(text(20, 1), crops=[crop], score_prompt=True)
    simulation.finish()
    assert "the prompt cannot be scored" in simulation.errors[sequence.request]


@pytest.mark.parametrize("clients", [2, 4, 8])
def test_a_small_prefix_cache_keeps_the_snapshot_that_concurrent_clients_share(clients):
    simulation = Simulation(CacheSize(800, 800, 40), prefix_tokens=400, state_elements=10**6)
    system = text(96, 0)
    rng = random.Random(0)
    while len(simulation.sequences) < 40:
        if len(simulation.engine.sequences) < clients:
            simulation.add(system + text(9, rng.random()), max_tokens=rng.randint(20, 40))
        simulation.step()
    simulation.finish()
    assert all(sequence.reused_tokens == 96 for sequence in simulation.sequences[10:])


def test_a_window_as_long_as_the_prefix_cache_still_finds_a_shared_beginning():
    simulation = Simulation(CacheSize(400, 200, 0), window=128, prefix_tokens=128)
    sequences = [simulation.serve(text(96, 0) + text(64, seed), max_tokens=8) for seed in range(1, 6)]
    assert [sequence.reused_tokens for sequence in sequences[2:]] == [96] * 3
