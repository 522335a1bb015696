"""The scheduler and the page pool, against a simulated cache that remembers what each slot holds."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from shard.engine.pages import PagePool
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import Sequence
from shard_proto.v1.engine_pb2 import Sampling, Submit

PAGE = 4


def new_sequence(request, prompt, max_tokens):
    return Sequence(Submit(request=request, prompt=prompt, sampling=Sampling(max_tokens=max_tokens)))


class Scheduling(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(1, 14),
        batch=st.integers(1, 6),
        budget=st.integers(1, 24),
        idle=st.integers(0, 14),
        draft=st.integers(0, 6),
    )
    def create(self, pages, batch, budget, idle, draft):
        self.scheduler = Scheduler(PagePool(pages, PAGE, idle), batch, budget, draft)
        self.batch, self.budget = batch, budget
        self.live, self.slots, self.count = {}, {}, 0

    @rule(data=st.data())
    def arrive(self, data):
        room = self.scheduler.pool.count * PAGE
        # Two token values, so that prompts often share a prefix.
        prompt = data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=room - 1))
        self.count += 1
        self.live[self.count] = new_sequence(self.count, prompt, data.draw(st.integers(1, room - len(prompt))))
        self.scheduler.add(self.live[self.count])

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(self.live.pop(data.draw(st.sampled_from(sorted(self.live)))).request)

    @precondition(lambda self: self.live)
    @rule()
    def step(self):
        oldest = self.live[min(self.live)]
        before = oldest.cached
        batch, sampled, *_ = self.scheduler.schedule()
        drafts = dict(sampled)
        assert 0 < len(batch.tokens) <= self.budget
        assert len(batch.spans) <= self.batch
        assert oldest.cached > before, "the oldest request starves"
        row, written = 0, {}
        for sequence, span in zip(self.scheduler.running, batch.spans, strict=True):
            assert span.length > 0
            tokens = sequence.tokens + drafts.get(sequence, [])
            for at in range(span.start, span.start + span.length):
                assert batch.tokens[row] == tokens[at]
                slot = span.pages[at // PAGE], at % PAGE
                assert slot not in written
                written[slot], row = tokens[: at + 1], row + 1
            assert (row - 1 in batch.logit_rows) == (sequence in drafts) == (sequence.cached == len(sequence.tokens))
        self.slots |= written
        assert len(batch.logit_rows) == sum(1 + len(draft) for draft in drafts.values())
        for sequence, draft in sampled:
            for drafted in [*draft, None]:
                if not sequence.extend(int(len(sequence.tokens) % 7 == 0), drafted):
                    break
            if sequence.finish_reason:
                self.scheduler.remove(self.live.pop(sequence.request).request)

    @invariant()
    def each_sequence_finds_its_own_history_in_its_pages(self):
        for sequence in self.scheduler.running:
            for at in range(sequence.cached):
                assert self.slots[sequence.pages[at // PAGE], at % PAGE] == sequence.tokens[: at + 1]

    @invariant()
    def no_page_and_no_request_leaks(self):
        scheduler = self.scheduler
        held = {page for sequence in scheduler.running for page in sequence.pages}
        assert len(held) + scheduler.pool.available == scheduler.pool.count
        assert [each.request for each in (*scheduler.running, *scheduler.waiting)] == sorted(self.live)

    def teardown(self):
        while getattr(self, "live", None):  # ends, since the oldest always moves
            self.step()
            self.each_sequence_finds_its_own_history_in_its_pages()
            self.no_page_and_no_request_leaks()


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=200, stateful_step_count=40)


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    scheduler = Scheduler(PagePool(1000, PAGE), 8, 32)
    scheduler.add(stream := new_sequence(1, [1], 500))
    scheduler.add(long := new_sequence(2, [2] * 900, 1))
    while long.uncached:
        assert (stream, []) in scheduler.schedule().sampled
        stream.tokens.append(0)
    assert stream.generated == 30  # 900 tokens, 31 at a time


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    scheduler = Scheduler(PagePool(1000, PAGE), 8, 32)
    scheduler.add(long := new_sequence(1, [2] * 900, 1))
    scheduler.add(short := new_sequence(2, [1] * 40, 1))
    assert [len(scheduler.schedule().batch.tokens) for _ in range(4)] == [32] * 4
    assert (short.uncached, long.cached) == (0, 4 * 32 - 40)
