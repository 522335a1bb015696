"""The restart policy on a fake clock."""

import random

import pytest

from launcher.supervisor.recovery import restart_policy

WALKS = 150  # for each limit
STEPS = 60
FAILURES = {
    "plain": restart_policy.Failed(),
    "suspected": restart_policy.Failed(requests_suspected=True),
    "remedied": restart_policy.Failed(remedied=True),
    "hopeless": restart_policy.Failed(exit_code=78),
}


class Supervision:
    """Keeps its own account of what runs, and of the failures that should count."""

    def __init__(self, limit):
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

    def tick(self, seconds):
        self.now += seconds
        if self.tell(restart_policy.Tick()) == restart_policy.Start():
            assert not self.running, "started twice"
            self.running = True
        elif not self.running and not self.gave_up:
            assert self.counted > 1, "the first restart is immediate"
            assert self.now - self.down_at < 30, "back-off is bounded"

    def become_ready(self):
        assert self.tell(restart_policy.BecameReady()) is None
        self.ready_at = self.now

    def finish_request(self):
        assert self.tell(restart_policy.FinishedRequest()) is None
        if self.ready_at is not None:  # word of an earlier start's request proves nothing about this one
            self.counted = 0

    def blame_request(self):
        assert self.tell(restart_policy.RequestAtFault()) is None
        self.counted = max(0, self.counted - 1)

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

    def check_stage(self):
        if self.gave_up:
            expected = "failed"
        elif not self.running:
            expected = "waiting"
        elif self.ready_at is None:
            expected = "starting"
        else:
            expected = "ready"
        assert self.state.stage == expected


def walk(limit, rng):
    """Each walk favours some events and lacks others, so that long runs of one kind of failure come about."""
    events = ["tick", "ready", "finish", "blame", *FAILURES]
    weights = [8] + [rng.choice([0, 1, 8]) for _ in events[1:]]
    supervision = Supervision(limit)
    for event in rng.choices(events, weights, k=STEPS):
        if event == "tick":
            supervision.tick(rng.choice([0, 0.1, 1, 29, 61]))
        elif event == "finish":
            supervision.finish_request()
        elif event == "blame":
            supervision.blame_request()
        elif event == "ready" and supervision.running and supervision.ready_at is None:
            supervision.become_ready()
        elif event in FAILURES and supervision.running:
            supervision.fail(event)
        supervision.check_stage()


@pytest.mark.parametrize("limit", [None, 0, 1, 2, 3, 4])
def test_any_order_of_events_agrees_with_a_separate_account(limit):
    for seed in range(WALKS):
        walk(limit, random.Random(f"{limit} {seed}"))


def test_back_off_doubles_up_to_its_limit():
    state = restart_policy.State("starting")
    delays = []
    for _ in range(10):
        state, _ = restart_policy.decide(state, restart_policy.Failed(), 0, None)
        delays.append(state.since)
        state, _ = restart_policy.decide(state, restart_policy.Tick(), 100, None)
    assert delays == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30, 30]
