"""One call's stay in the router, whatever it asks for."""

import logging
from collections.abc import Callable, Mapping

from launcher.router.metrics import KeyMetrics, ModelMetrics
from launcher.router.requests.errors import ErrorKind, Limit, RequestError
from launcher.router.requests.key import Key

log = logging.getLogger(__name__)


class Visit:
    def __init__(
        self, asked: str | None, task: str | None, name: str, metrics: ModelMetrics, key: Key, key_metrics: KeyMetrics
    ) -> None:
        self.asked = asked  # the name that the request gives
        self.task = task
        self.name = name  # of its destination
        self.metrics = metrics
        self.key = key
        self.key_metrics = key_metrics
        self.places = 1  # in its destination's queue; `Gate.resize` changes them
        self.is_waiting = False  # for its destination to open

        # These are set when it is let in, and keep the destination and the generation from being ended. Whoever no
        # longer needs them, because only the client has yet to read the answer, may clear them.
        self.is_inside = False
        self.generation = 0

        # The call's handler sets these.
        self.has_begun = False  # after this, an error is a failure and not a refusal
        self.is_finished = False  # whether the client has got all of the answer
        self.on_view: Callable[[], None] = lambda: None  # called whenever the supervisor has sent a new view

    def count_prompt(self, tokens: int) -> None:
        self.metrics.prompt_tokens.add(tokens)
        self.key_metrics.prompt_tokens.add(tokens)

    def check_key_has_room(self) -> None:
        limit = self.key.max_requests
        if limit and self.key_metrics.live > limit:  # this one is counted already
            problem = f"key {self.key.name} has too many requests at once: {Limit.KEY_REQUESTS} is {limit}"
            raise RequestError(ErrorKind.OVERLOADED, f"{problem}; retry shortly", limit=Limit.KEY_REQUESTS)

    def outcome(self, error: RequestError | None) -> str:
        """As the metrics and the log name it."""
        if error:
            return error.kind.label
        return "finished" if self.is_finished else "cancelled"

    def note_end(self, error: RequestError | None, seconds: float, fields: Mapping[str, object]) -> None:
        """Gives a request its duration and its line in the log, which begins with these fields."""
        outcome = self.outcome(error)
        if outcome == "finished":
            self.metrics.duration.observe(seconds)
        fields = {**fields, "seconds": round(seconds, 3)}
        if error:
            log.warning("request failed", extra={**fields, "error": str(error)})
        else:
            log.info(f"request {outcome}", extra=fields)
