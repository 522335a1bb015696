"""Keeps a sequence inside its grammar. The state follows from the generated tokens, so any shard can rebuild it.

A client decides what a grammar costs, so no step ever computes one. That happens on threads, and a sequence whose mask
is late sits out a step.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shard.grammar_compiler import compiler_threads, first_line
from shard_proto.v1.control_pb2 import ModelPlan

_THREADS = 8  # a call has at most one, so a few costly calls leave some for the rest
_TURN_SECONDS = 0.01
_MAX_CPU_SECONDS_PER_MASK = 0.5
_STEP_WAITS_SECONDS = 0.005  # for a mask, which usually takes a tenth of this
_HUNG_AFTER_SECONDS = 120  # far longer than any grammar takes to compile that the router lets through
# A lexer state takes about a kilobyte. The first figure is llguidance's default.
_LEXER_STATES_PER_CHOICE = 250_000
_LEXER_STATES_PER_CALL = 1_000_000

_DEAD_END = "the grammar cannot go on: it is too complex, or no token of this model fits it"
_TOO_SLOW = f"the grammar is too complex: one token took more than {_MAX_CPU_SECONDS_PER_MASK} s of processor time"
_UNFIT_TOKENIZER = "this model's tokenizer does not work with grammars"


class Constraint:
    """Where one sequence stands in its grammar.

    From `MaskWorkers.request` until `take_finished` gives it back, only a worker may touch more than the two flags.
    """

    def __init__(self, request: int, call: int, choices: int, grammar: str, generated: Sequence[int]) -> None:
        self.request = request
        self.call = call
        self.is_ready = False  # whether `allowed` is the mask of the next token
        self.is_abandoned = False
        self.allowed: bytes | None = None  # a bit for each token of the vocabulary
        self.error = ""
        self._grammar = grammar
        self._lexer_states = min(_LEXER_STATES_PER_CHOICE, _LEXER_STATES_PER_CALL // max(1, choices))
        self._matcher: LLMatcher | None = None
        self._unconsumed = list(generated)

    def advance(self, token: int) -> None:
        self._unconsumed.append(token)
        self.is_ready = False

    def compute_mask(self, tokenizer: LLTokenizer) -> None:
        """Compiles the grammar the first time. llguidance lets go of the GIL for both."""
        if self._matcher is None:
            limits = LLParserLimits(max_lexer_states=self._lexer_states)
            self._matcher = LLMatcher(tokenizer, self._grammar, log_level=0, limits=limits)
        self._matcher.consume_tokens(self._unconsumed)
        self._unconsumed = []

        began = time.thread_time()  # not the wall clock, by which a busy machine would fail a harmless grammar
        allowed = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.error = _DEAD_END
        elif time.thread_time() - began > _MAX_CPU_SECONDS_PER_MASK:
            self.error = _TOO_SLOW
        else:
            self.allowed = allowed


class MaskWorkers:
    """Their threads and tokenizer are made for the first grammar, so a shard that sees none does not pay for them."""

    def __init__(self, model: ModelPlan) -> None:
        self._model = model
        # Read now, since the file ends with the plan's generation, which a shard may outlive.
        self._definition = Path(model.tokenizer_file).read_bytes()
        self._tokenizer_lock = threading.Lock()  # so that only one thread builds the tokenizer
        # By call, what has yet to be computed. A call is in here for as long as a thread is given to it.
        self._backlogs: dict[int, deque[Constraint]] = {}
        self._backlogs_lock = threading.Lock()
        self._finished: queue.SimpleQueue[Constraint] = queue.SimpleQueue()
        self._just_requested: set[Constraint] = set()  # since the last `take_finished`
        self.outstanding = 0  # requested, and not yet taken
        self._requested_at = 0.0  # of the latest

    @property
    def are_working(self) -> bool:
        return bool(self.outstanding) and time.monotonic() - self._requested_at < _HUNG_AFTER_SECONDS

    def request(self, constraint: Constraint) -> None:
        self._requested_at = time.monotonic()
        self.outstanding += 1
        self._just_requested.add(constraint)
        with self._backlogs_lock:
            has_thread = constraint.call in self._backlogs
            self._backlogs.setdefault(constraint.call, deque()).append(constraint)
        if not has_thread:
            self._pool.submit(self._take_turn, constraint.call)

    def take_finished(self, *, is_idle: bool) -> list[Constraint]:
        """Each has a mask or an error. It waits a moment for new masks, and for late ones if the engine is idle."""
        finished: list[Constraint] = []
        deadline = time.monotonic() + _STEP_WAITS_SECONDS
        with suppress(queue.Empty):
            while len(finished) < self.outstanding:
                is_worth_waiting = self._just_requested or (is_idle and not finished)
                timeout = max(0.0, deadline - time.monotonic()) if is_worth_waiting else 0.0
                finished.append(self._finished.get(timeout=timeout))
                self._just_requested.discard(finished[-1])
        self._just_requested.clear()
        self.outstanding -= len(finished)
        return [constraint for constraint in finished if not constraint.is_abandoned]

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return compiler_threads(_THREADS)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        model = self._model
        return LLTokenizer(self._definition.decode(), model.vocab_size, list(model.stop_token_ids))

    def _take_turn(self, call: int) -> None:
        """Computes a call's masks for a while, and then puts the call behind the others that wait for a thread."""
        turn_ends_at = time.monotonic() + _TURN_SECONDS
        while constraint := self._next_of(call):
            if not constraint.is_abandoned and not constraint.error:
                self._compute(constraint)
                if constraint.error and not constraint.is_abandoned:
                    self._fail_the_rest(call, constraint.error)
            self._finished.put(constraint)
            if time.monotonic() > turn_ends_at:
                self._pool.submit(self._take_turn, call)
                return

    def _fail_the_rest(self, call: int, error: str) -> None:
        """If one choice fails, the call fails, so the others need not be computed."""
        with self._backlogs_lock:
            for constraint in self._backlogs[call]:
                constraint.error = error

    def _next_of(self, call: int) -> Constraint | None:
        with self._backlogs_lock:
            if self._backlogs[call]:
                return self._backlogs[call].popleft()
            del self._backlogs[call]
            return None

    def _compute(self, constraint: Constraint) -> None:
        try:
            with self._tokenizer_lock:
                tokenizer = self._tokenizer
            constraint.compute_mask(tokenizer)
        except BaseException as error:  # a panic in Rust is no Exception
            constraint.error = f"{_UNFIT_TOKENIZER}: {first_line(str(error))}"
