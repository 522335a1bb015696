"""The scheduler, the cache manager and the batch builder, against a simulated cache that remembers every slot."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shard.engine.batch_builder import build_batch
from shard.engine.cache_manager import CacheManager
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import Crop, Sampling, Submit

PAGE = 4


def new_sequence(request, prompt, max_tokens=1, crops=(), score_prompt=False, call=0, priority=0):
    sampling = Sampling(max_tokens=max_tokens, score_prompt=score_prompt)
    submit = Submit(request=request, prompt=prompt, crops=crops, sampling=sampling, call=call, priority=priority)
    return SequenceState(submit)


def scheduler_with(*sequences, max_batch_size=8):
    scheduler = Scheduler(CacheManager(1000, PAGE), max_batch_size, max_step_tokens=32)
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def next_layout(scheduler):
    return build_batch(scheduler.schedule().chunks, scheduler.cache)


class Scheduling(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(1, 14),
        max_batch_size=st.integers(1, 6),
        max_step_tokens=st.integers(1, 24),
        prefix_pages=st.integers(0, 14),
        max_draft=st.integers(0, 6),
        priorities=st.sampled_from([1, 3]),
    )
    def create(self, pages, max_batch_size, max_step_tokens, prefix_pages, max_draft, priorities):
        self.priorities = priorities
        self.cache = CacheManager(pages, PAGE, prefix_pages * PAGE)
        self.scheduler = Scheduler(self.cache, max_batch_size, max_step_tokens, max_draft)
        self.pages = pages
        self.max_batch_size = max_batch_size
        self.max_step_tokens = max_step_tokens
        self.arrivals = 0
        self.live = {}  # by request, which counts up in order of arrival
        self.page_table = {}  # by seat and index, as a rank knows it from the batches alone
        self.slots = {}  # for each slot of the cache, the tokens up to the one that was last written there

    @rule(data=st.data())
    def arrive(self, data):
        room = self.pages * PAGE
        # There are only two token values, so that prompts often share a prefix.
        prompt = data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=room - 1))
        max_tokens = data.draw(st.integers(1, room - len(prompt)))
        self.arrivals += 1
        call = data.draw(st.integers(max(1, self.arrivals - 2), self.arrivals) | st.just(1))
        priority = -call % self.priorities
        self.live[self.arrivals] = new_sequence(self.arrivals, prompt, max_tokens, call=call, priority=priority)
        self.scheduler.add(self.live[self.arrivals])

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        self.remove(data.draw(st.sampled_from(sorted(self.live))))

    @precondition(lambda self: self.live)
    @rule()
    def step(self):
        running = self.scheduler.running
        waiting = self.scheduler.waiting
        oldest = (running or waiting)[0]
        may_be_overtaken = bool(waiting) and waiting[0].priority < oldest.priority
        cached_before = oldest.cached
        batch, sampled, _ = next_layout(self.scheduler)
        assert 0 < len(batch.tokens) <= self.max_step_tokens
        assert len(set(batch.seats)) == len(batch.seats)
        assert max(batch.seats) < self.max_batch_size
        assert oldest.cached > cached_before or may_be_overtaken, "the oldest request starves"
        self.run_model(batch, drafts={chunk.sequence: chunk.draft for chunk in sampled})
        for chunk in sampled:
            self.sample(chunk.sequence, chunk.draft)

    def slot_of(self, seat, position):
        return self.page_table[seat, position // PAGE], position % PAGE

    def run_model(self, batch, drafts):
        for entry in range(0, len(batch.new_pages), 3):
            seat, index, page = batch.new_pages[entry : entry + 3]
            self.page_table[seat, index] = page
        row = 0
        written = {}
        spans = zip(self.scheduler.running, batch.seats, batch.starts, batch.lengths, strict=True)
        for sequence, seat, start, length in spans:
            assert length > 0
            tokens = [*sequence.tokens, *drafts.get(sequence, [])]
            for position in range(start, start + length):
                assert batch.tokens[row] == tokens[position]
                slot = self.slot_of(seat, position)
                assert slot not in written
                written[slot] = tokens[: position + 1]
                row += 1
            is_complete = sequence.cached == len(sequence.tokens)
            assert (sequence in drafts) == is_complete
            assert (row - 1 in batch.logit_rows) == is_complete
        self.slots |= written
        assert len(batch.logit_rows) == sum(1 + len(draft) for draft in drafts.values())

    def sample(self, sequence, draft):
        for drafted in [*draft, None]:
            token = 1 if len(sequence.tokens) % 7 == 0 else 0  # regular enough for drafts, which are sometimes wrong
            if not sequence.extend(token, drafted):
                break
        if sequence.finish_reason:
            self.remove(sequence.request)

    def remove(self, request):
        del self.live[request]
        self.scheduler.remove(request)

    @invariant()
    def each_sequence_finds_its_own_history_in_its_pages(self):
        for sequence in self.scheduler.running:
            for position in range(sequence.cached):
                assert self.slots[self.slot_of(sequence.seat, position)] == sequence.tokens[: position + 1]

    @invariant()
    def no_page_and_no_request_leaks(self):
        scheduler = self.scheduler
        assert set(self.cache._tables) == set(scheduler.running)
        assert set(self.cache._hashes) <= set(self.live.values())
        held = {page for table in self.cache._tables.values() for page in table.pages}
        assert len(held) + self.cache._pool.available == self.pages
        running = [(each.priority, each.request) for each in scheduler.running]
        waiting = [(each.priority, each.request) for each in scheduler.waiting]
        assert (running, waiting) == (sorted(running), sorted(waiting))
        assert sorted(request for _, request in running + waiting) == sorted(self.live)

    def teardown(self):
        while getattr(self, "live", None):  # this ends, since the oldest always moves
            self.step()
            self.each_sequence_finds_its_own_history_in_its_pages()
            self.no_page_and_no_request_leaks()


def test_any_order_of_events(examples):
    run_state_machine_as_test(Scheduling, settings=settings(max_examples=examples, stateful_step_count=40))


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    stream = new_sequence(1, [1], max_tokens=500)
    long = new_sequence(2, [2] * 900)
    scheduler = scheduler_with(stream, long)
    while long.uncached:
        first = next_layout(scheduler).sampled[0]
        assert first.sequence is stream
        assert not first.draft
        stream.extend(0, None)
    assert stream.generated_count == 30  # 900 tokens, 31 at a time


def test_a_decode_step_tells_the_ranks_only_of_new_pages():
    sequence = new_sequence(1, [1] * 31, max_tokens=100)
    scheduler = scheduler_with(sequence)
    entries = []
    for _ in range(7):
        entries.append(len(next_layout(scheduler).batch.new_pages) // 3)
        sequence.extend(0, None)
    assert entries == [8, 0, 1, 0, 0, 0, 1]


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    long = new_sequence(1, [2] * 900)
    short = new_sequence(2, [1] * 40)
    scheduler = scheduler_with(long, short)
    assert [len(next_layout(scheduler).batch.tokens) for _ in range(4)] == [32] * 4
    assert (short.uncached, long.cached) == (0, 4 * 32 - 40)


def test_scored_rows_follow_the_sampled_ones_and_are_limited_by_the_batch_size():
    scoring = new_sequence(1, [1] * 20, score_prompt=True)
    plain = new_sequence(2, [2] * 3)
    layout = next_layout(scheduler_with(scoring, plain, max_batch_size=4))
    assert [chunk.sequence for chunk in layout.sampled] == [plain]
    assert layout.scored == [(scoring, range(1, 6))]
    assert layout.batch.logit_rows == [7, 0, 1, 2, 3, 4]


def test_a_step_ends_before_the_tile_that_it_has_no_time_for_and_known_crops_are_free():
    def crop(position, key):
        return Crop(position=position, length=4, tiles=1, key=key)

    sequence = new_sequence(1, [1] * 20, crops=[crop(2, b"a"), crop(6, b"a"), crop(11, b"b"), crop(15, b"a")])
    scheduler = scheduler_with(sequence)
    first = next_layout(scheduler).batch
    second = next_layout(scheduler).batch
    assert [len(batch.tokens) for batch in (first, second)] == [11, 9]
    assert [(image.row, image.crop.key) for image in first.images] == [(2, b"a"), (6, b"a")]
    assert [(image.row, image.crop.key) for image in second.images] == [(0, b"b"), (4, b"a")]


def run_until_sampled(scheduler, sequence):
    """Returns how many steps it took."""
    for steps in range(1, 1000):
        sampled = [chunk.sequence for chunk in next_layout(scheduler).sampled]
        for each in sampled:
            each.extend(0, None)
        if sequence in sampled:
            return steps
    raise AssertionError("it never ran")


@pytest.mark.parametrize(("pages", "max_batch_size"), [(1000, 8), (40, 64)], ids=["batch", "cache"])
def test_a_call_with_many_choices_makes_room_for_another(pages, max_batch_size):
    scheduler = Scheduler(CacheManager(pages, PAGE), max_batch_size, max_step_tokens=64)
    choices = [new_sequence(request, [1] * 9, max_tokens=100, call=1) for request in range(1, 65)]
    for choice in choices:
        scheduler.add(choice)
    for _ in range(3):
        run_until_sampled(scheduler, choices[0])
    small = new_sequence(100, [2] * 9, max_tokens=2)
    scheduler.add(small)
    assert run_until_sampled(scheduler, small) <= 3


def test_two_large_calls_come_to_share_the_batch_equally_and_then_stay_so():
    scheduler = scheduler_with(*(new_sequence(request, [1], 500, call=1) for request in range(1, 21)))
    first = scheduler.waiting[0]
    run_until_sampled(scheduler, first)
    for request in range(21, 41):
        scheduler.add(new_sequence(request, [2], 500, call=21))
    for _ in range(4):
        run_until_sampled(scheduler, first)
    running = list(scheduler.running)
    assert [each.call for each in running] == [1] * 4 + [21] * 4
    for _ in range(4):
        run_until_sampled(scheduler, first)
    assert scheduler.running == running


def test_what_a_scored_prompt_cannot_use_of_a_step_goes_to_others():
    scoring = new_sequence(1, [1] * 300, score_prompt=True)
    plain = new_sequence(2, [2] * 200)
    scheduler = scheduler_with(scoring, plain, max_batch_size=4)
    assert run_until_sampled(scheduler, plain) == 8  # 200 tokens, 27 at a time


def test_a_short_prompt_does_not_wait_behind_a_line_of_long_ones():
    long = [new_sequence(request, [request] * 500) for request in range(1, 5)]
    short = new_sequence(5, [9] * 10)
    assert run_until_sampled(scheduler_with(*long, short), short) == 2


@pytest.mark.parametrize(("max_batch_size", "tiles"), [(8, [1, 0, 0, 1, 0, 0]), (1, [1] * 6)], ids=["room", "no room"])
def test_text_gets_steps_without_tiles_between_those_of_an_image_if_it_can_run(max_batch_size, tiles):
    crops = [Crop(position=4 * index, length=4, tiles=1, key=bytes([index])) for index in range(10)]
    text = new_sequence(2, [2], max_tokens=100)
    scheduler = scheduler_with(new_sequence(1, [1] * 41, crops=crops), text, max_batch_size=max_batch_size)
    encoded = []
    for _ in tiles:
        layout = next_layout(scheduler)
        encoded.append(len(layout.batch.images))
        if layout.sampled:
            text.extend(0, None)
    assert encoded == tiles
