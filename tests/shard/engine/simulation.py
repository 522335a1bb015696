"""The real engine and runner, around a model that checks every page and state that it reads."""

import zlib
from collections import Counter, defaultdict
from types import SimpleNamespace

import torch

from shard import startup
from shard.architecture.cache import KvCacheSpec, StateSpec
from shard.engine.engine import Engine
from shard.engine.scheduler import Scheduler
from shard.engine.sequence import SequenceState
from shard.models.model import Model
from shard.models.step import ImageEmbeddings
from shard.parallel.group import RankGroup
from shard.runner.followers import _from_message, _to_message
from shard.runner.progress import ProgressReporter
from shard.runner.runner import Runner
from shard.sampling.sampler import QueuedTokens
from shard_kernels.interface import BackendSettings
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment, Plan, ReplicaPlan
from shard_proto.v1.engine_pb2 import Sampling, Submit

PAGE = 4


def next_token(tokens):
    """Mostly 0, so that drafts are made, and are sometimes wrong."""
    return int(zlib.crc32(bytes(tokens)) % 8 == 0)


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class CheckingModel(Model):
    """A slot of any kind holds all tokens up to the one that was last written there."""

    def __init__(self, window, has_states, keeps_own_cache, state_elements):
        self.caches = [KvCacheSpec(1, 1), KvCacheSpec(1, 1, window), *[StateSpec(state_elements)] * has_states]
        self.keeps_own_cache = keeps_own_cache
        self.window = window
        self.has_states = has_states
        self.computed = 0

    def allocate(self, size):
        self.full = [None] * (size.pages * PAGE)
        self.sliding = [None] * (size.window_pages * PAGE)
        self.states = [None] * size.states
        self.own = {}

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def release(self, seat):
        self.own.pop(seat, None)

    def forward(self, step):
        spans = step.spans
        assert len(set(spans.state_slots)) == len(spans)
        layers = [(self.full, spans, 0), (self.sliding, step.metadata_for(self.window), self.window)]
        histories = []
        for index, (seat, start) in enumerate(zip(spans.seats, spans.starts, strict=True)):
            history = self.full[slot_of(spans, seat, start - 1)] if start else b""
            tokens = step.tokens[spans.first_rows[index] : spans.first_rows[index + 1]].tolist()
            self.advance_states(seat, spans.state_slots[index], history, history + bytes(tokens))
            histories += [history + bytes(tokens[: count + 1]) for count in range(len(tokens))]
        for cache, metadata, window in layers:
            assert len(set(metadata.slots)) == len(histories)
            for slot, history in zip(metadata.slots, histories, strict=True):
                cache[slot] = history
            for seat, start, end_row in zip(spans.seats, spans.starts, spans.first_rows[1:], strict=True):
                history = histories[end_row - 1]
                for position in range(max(0, start + 1 - window) if window else 0, len(history)):
                    assert cache[slot_of(metadata, seat, position)] == history[: position + 1]
        self.computed += len(histories)
        rows = range(len(histories)) if step.logit_rows is None else step.logit_rows.tolist()
        return torch.tensor([[next_token(histories[row])] for row in rows]) if rows else None

    def advance_states(self, seat, slot, before, after):
        if self.has_states:
            assert not before or self.states[slot] == before
            self.states[slot] = after
        if self.keeps_own_cache:
            assert self.own.get(seat, b"") == before
            self.own[seat] = after


def slot_of(spans, seat, position):
    return spans.table.host[seat, position // PAGE] * PAGE + position % PAGE


class LateMasks:
    """Each mask comes when `is_ready` says so."""

    def __init__(self, is_ready):
        self._is_ready = is_ready
        self._waiting = []

    @property
    def outstanding(self):
        return len(self._waiting)

    are_working = outstanding

    def request(self, constraint):
        self._waiting.append(constraint)

    def take_finished(self, *, is_idle):
        finished = [each for each in self._waiting if self._is_ready()]
        self._waiting = [each for each in self._waiting if each not in finished]
        return [each for each in finished if not each.is_abandoned]


class Simulation:
    def __init__(
        self,
        size,
        *,
        window=0,
        keeps_own_cache=False,
        state_elements=1,
        seats=8,
        step_tokens=32,
        prefix_tokens=10**6,
        max_draft=0,
        overlaps=False,
        mask_is_ready=lambda: True,
    ):
        self.model = CheckingModel(window, size.states > 0, keeps_own_cache, state_elements)
        settings = BackendSettings(torch.device("cpu"), torch.float32, torch.float32, PAGE)
        backend = SimpleNamespace(settings=settings, begin=lambda spans: spans)
        tower = SimpleNamespace(embed=lambda *_: ImageEmbeddings(None, None))
        replica = ReplicaPlan(prefix_cache_tokens=prefix_tokens)
        limits = {"max_batch_size": seats, "max_step_tokens": step_tokens, "max_context": size.pages * PAGE}
        plan = Plan(device="cpu", replicas=[replica], **limits)
        progress = Progress()
        loaded = SimpleNamespace(model=self.model, backend=backend, tower=tower)
        runner = Runner(loaded, plan, RankGroup(), ProgressReporter(progress), progress)
        runner.allocate(size)
        self.cache = startup._cache_manager(Assignment(plan=plan), runner)

        def run_as_a_follower_would(batch, last_sampled):
            return runner.run(_from_message(_to_message(batch, step=0)), last_sampled)

        sampler = SimpleNamespace(sample=lambda logits, rows: QueuedTokens(logits[:, 0], logits[:, 0]))
        scheduler = Scheduler(self.cache, seats, step_tokens, max_draft)
        masks = LateMasks(mask_is_ready)
        self.engine = Engine(scheduler, run_as_a_follower_would, sampler, runner.reporter, masks, overlaps=overlaps)
        self.sequences = []
        self.tokens = defaultdict(list)
        self.errors = {}
        self.totals = Counter()

    def add(self, prompt, max_tokens=1, grammar="", score_prompt=False, **submitted):
        sampling = Sampling(max_tokens=max_tokens, grammar=grammar, score_prompt=score_prompt)
        submit = Submit(request=len(self.sequences) + 1, prompt=prompt, sampling=sampling, **submitted)
        self.sequences.append(SequenceState(submit))
        self.engine.add(self.sequences[-1])
        return self.sequences[-1]

    def step(self):
        output = self.engine.step()
        assert not self.engine.is_stuck
        self.totals.update(steps=1, preemptions=output.preemptions, drafted=output.drafted_tokens)
        for token in output.tokens:
            if token.error:
                self.errors[token.request] = token.error
            else:
                self.tokens[token.request].append(token.id)
        return output

    def finish(self):
        for _ in range(20_000):
            if not self.engine.is_busy:
                assert self.cache.usage == 0
                assert not self.model.own
                return
            self.step()
        raise AssertionError("it makes no progress")

    def serve(self, prompt, max_tokens=1):
        """Runs one request to its end, and checks its tokens."""
        sequence = self.add(prompt, max_tokens)
        self.finish()
        assert self.tokens[sequence.request] == continuation(prompt, max_tokens)
        return sequence
