"""A request as a shard knows it. All of this can be rebuilt from what the router keeps."""

from shard.engine.grammar import Constraint
from shard.engine.ngram_draft import NgramDrafter
from shard.sampling.counts import TokenCounts, counts_tokens
from shard_proto.v1.engine_pb2 import Submit
from shard_proto.v1.inference_pb2 import TokenLogprobs


class SequenceState:
    def __init__(self, submit: Submit) -> None:
        self.request = submit.request
        self.call = submit.call or submit.request
        self.attempt = submit.attempt
        self.arrival = 0  # its place in the order in which the scheduler got its sequences
        self.sampling = submit.sampling
        self.prompt_length = len(submit.prompt)
        self.tokens = [*submit.prompt, *submit.generated]  # only ever appended to
        self.crops = list(submit.crops)  # in order of position
        # How many of the tokens are in the cache, or will be once the launched step has run. It is 0 while the sequence
        # waits. Between steps it is less than all of them, since the next token comes from computing the last.
        self.cached = 0
        self.drafter = NgramDrafter()
        self.counts = TokenCounts(submit.prompt, submit.generated) if counts_tokens(self.sampling) else None
        self.constraint: Constraint | None = None
        if grammar := self.sampling.grammar:
            self.constraint = Constraint(self.request, self.call, submit.choices, grammar, submit.generated)
        self.prompt_logprobs: list[TokenLogprobs] = []  # from the prompt's second token on, as far as it is scored
        self._stop_tokens = frozenset(submit.sampling.stop_token_ids)

    def extend(self, token: int, drafted: int | None) -> bool:
        """Appends a sampled token, and returns whether it accepts the token that was drafted for its place.

        The step has cached an accepted token already, and has computed the logits for the token after it.
        """
        self.tokens.append(token)
        if self.counts:
            self.counts.add(token)
        if self.constraint:
            self.constraint.advance(token)
        if token != drafted or self.finish_reason:
            return False
        self.cached += 1
        return True

    @property
    def generated_count(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def waits_for_mask(self) -> bool:
        return self.constraint is not None and not self.constraint.is_ready

    @property
    def scoring(self) -> bool:
        """Whether the logits of its prompt's rows are needed, so that none of them may come from the prefix cache."""
        return self.sampling.score_prompt and not self.generated_count

    @property
    def finish_reason(self) -> str:
        """Why the token that was just appended is the last one, or "" if it is not."""
        if self.tokens[-1] in self._stop_tokens:
            return "stop"
        if self.generated_count >= self.sampling.max_tokens:
            return "length"
        return ""
