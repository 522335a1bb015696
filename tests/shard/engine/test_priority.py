"""More urgent requests go first, and nobody's tokens change for it."""

from types import SimpleNamespace

import pytest

from shard.architecture.cache import CacheSize
from shard.engine.adapter_slots import AdapterSlots
from shard.engine.sequence import SequenceState
from shard.pooling.turns import Turns
from shard.runner.adapter_store import Outcome
from shard_proto.v1.engine_pb2 import Crop, Submit
from tests.shard.engine.simulation import Simulation, continuation


def simulation(pages=500, **options):
    return Simulation(CacheSize(pages=pages, window_pages=pages, states=0), **options)


def steps_until_answered(server, sequence):
    steps = 0
    while not server.tokens[sequence.request]:
        server.step()
        steps += 1
    return steps


def finish_and_check(server):
    server.finish()
    for each in server.sequences:
        assert server.tokens[each.request] == continuation(each.tokens[: each.prompt_length], each.sampling.max_tokens)


def test_waiting_requests_are_admitted_by_priority_and_then_by_arrival():
    server = simulation(seats=1)
    for priority in (3, 0, -2, 0, 3):
        server.add([1, 2], priority=priority)
    assert [token.request for _ in range(5) for token in server.step().tokens] == [3, 2, 4, 1, 5]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("room", [{"seats": 2}, {"pages": 24, "prefix_tokens": 0}])
def test_an_urgent_request_takes_the_place_of_the_least_urgent(room, overlaps):
    server = simulation(overlaps=overlaps, step_tokens=128, **room)
    least = server.add([1] * 36, 30, priority=9)
    other = server.add([2] * 36, 8, priority=5)
    steps_until_answered(server, other)
    urgent = server.add([3] * 30, 4)
    assert steps_until_answered(server, urgent) <= 3
    assert server.engine.scheduler.waiting == [least]
    assert server.totals["preemptions"] == 1
    finish_and_check(server)


def test_an_urgent_request_that_fits_takes_no_place():
    server = simulation(pages=24, step_tokens=128)
    running = server.add([1] * 40, 20, priority=9)
    server.add([2] * 80, 1, priority=9)
    steps_until_answered(server, running)
    assert steps_until_answered(server, server.add([3], 1)) == 1
    assert server.totals["preemptions"] == 0


def test_a_full_cache_costs_the_least_urgent_its_pages_however_old_it_is():
    server = simulation(pages=16, prefix_tokens=0)
    old = server.add([1] * 8, 50, priority=1)
    steps_until_answered(server, old)
    server.add([2] * 8, 50)
    while not server.totals["preemptions"]:
        server.step()
    assert server.engine.scheduler.waiting == [old]
    finish_and_check(server)


def test_an_urgent_prompt_is_read_before_one_that_has_begun_and_before_shorter_ones():
    server = simulation()
    server.add([1] * 900, priority=1)
    server.step()
    urgent = server.add([2] * 310)
    short = server.add([3] * 8, priority=1)
    assert steps_until_answered(server, urgent) == 10  # of 32 tokens, of which the begun prompt keeps one
    assert not server.tokens[short.request]
    finish_and_check(server)


def test_a_short_prompt_passes_a_long_one_while_a_more_urgent_answer_about_an_image_streams():
    server = simulation()
    steps_until_answered(server, server.add([1] * 8, 100, crops=[Crop(position=0, length=4)]))
    server.add([2] * 900, priority=1)
    server.step()
    assert steps_until_answered(server, server.add([3] * 8, priority=1)) == 1
    finish_and_check(server)


def test_a_call_with_many_choices_gives_no_place_to_a_less_urgent_one():
    server = simulation(seats=4)
    choices = [server.add([1], 10, call=100) for _ in range(4)]
    server.step()
    server.add([2], priority=1)
    server.step()
    assert server.engine.scheduler.running == choices


def test_the_most_urgent_request_has_its_adapter_loaded_first():
    slots = AdapterSlots(SimpleNamespace(outcome=Outcome.LOADED), run=lambda *_: None)
    for request, priority in enumerate((2, 2, 1)):
        adapter = {"digest": bytes([request])}
        slots.add(SequenceState(Submit(request=request, prompt=[1], priority=priority, sampling={"adapter": adapter})))
    assert [sequence.request for _ in range(3) for sequence, _ in slots.take_settled()] == [2, 0, 1]


def test_an_encoder_reads_urgent_inputs_first_and_shares_evenly_within_a_priority():
    turns = Turns()
    for call, priority in [(1, 5), (2, 5), (3, 0)]:
        for index in range(3):
            turns.add(SequenceState(Submit(request=10 * call + index, prompt=[1] * 4, call=call, priority=priority)))
    assert [each.call for each in turns.take(most_tokens=100, most_inputs=9)] == [3, 3, 3, 1, 2, 1, 2, 1, 2]
