"""The restart policy on a fake clock."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from launcher.supervisor.recovery import restart_policy

FAILURES = {
    "plain": restart_policy.Failed(),
    "suspected": restart_policy.Failed(requests_suspected=True),
    "remedied": restart_policy.Failed(remedied=True),
    "hopeless": restart_policy.Failed(exit_code=78),
}


class Supervision(RuleBasedStateMachine):
    """Keeps its own account of what runs, and of the failures that should count."""

    @initialize(limit=st.none() | st.integers(0, 4))
    def create(self, limit):
        self.limit = limit
        self.state = restart_policy.State()
        self.now = 0.0
        self.running = False
        self.gave_up = False
        self.ready_at = None
        self.down_at = 0.0
        self.counted = 0

    def tell(self, event):
        self.state, action = restart_policy.decide(self.state, event, self.now, self.limit)
        assert not (self.gave_up and action), "giving up is final"
        return action

    @rule(seconds=st.sampled_from([0, 0.1, 1, 29, 61]))
    def tick(self, seconds):
        self.now += seconds
        if self.tell(restart_policy.Tick()) == restart_policy.Start():
            assert not self.running, "started twice"
            self.running = True
        elif not self.running and not self.gave_up:
            assert self.counted > 1, "the first restart is immediate"
            assert self.now - self.down_at < 30, "back-off is bounded"

    @precondition(lambda self: self.running and self.ready_at is None)
    @rule()
    def become_ready(self):
        assert self.tell(restart_policy.BecameReady()) is None
        self.ready_at = self.now

    @rule()
    def finish_request(self):
        assert self.tell(restart_policy.FinishedRequest()) is None
        if self.ready_at is not None:  # word of an earlier start's request proves nothing about this one
            self.counted = 0

    @rule()
    def blame_request(self):
        assert self.tell(restart_policy.RequestAtFault()) is None
        self.counted = max(0, self.counted - 1)

    @precondition(lambda self: self.running)
    @rule(kind=st.sampled_from(["plain", "plain", "plain", "suspected", "remedied", "hopeless"]))
    def fail(self, kind):
        if self.ready_at is not None and self.now - self.ready_at >= 60:
            self.counted = 0
        if kind != "remedied":
            self.counted += 1
        action = self.tell(FAILURES[kind])
        if self.limit is None or kind == "remedied":
            expected = None
        elif kind == "hopeless":
            expected = restart_policy.GiveUp(78)
        else:
            grace = 4 if kind == "suspected" and self.limit else 0
            expected = restart_policy.GiveUp(75) if self.counted > self.limit + grace else None
        assert action == expected
        if not action and kind != "remedied" and self.counted > 1:
            assert self.tell(restart_policy.Tick()) is None, "repeated failures must back off"
        self.running = False
        self.ready_at = None
        self.down_at = self.now
        self.gave_up = bool(action)

    @invariant()
    def stage_matches(self):
        if self.gave_up:
            expected = "failed"
        elif not self.running:
            expected = "waiting"
        elif self.ready_at is None:
            expected = "starting"
        else:
            expected = "ready"
        assert self.state.stage == expected


TestSupervision = Supervision.TestCase
TestSupervision.settings = settings(max_examples=300, stateful_step_count=60)


def test_back_off_doubles_up_to_its_limit():
    state = restart_policy.State("starting")
    delays = []
    for _ in range(10):
        state, _ = restart_policy.decide(state, restart_policy.Failed(), 0, None)
        delays.append(state.since)
        state, _ = restart_policy.decide(state, restart_policy.Tick(), 100, None)
    assert delays == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
