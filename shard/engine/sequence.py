"""A request as a shard knows it. All of this can be rebuilt from what the router keeps."""

from shard.engine.grammar import Constraint
from shard.engine.ngram_draft import NgramDrafter
from shard.engine.rotary import ImageGrids
from shard.sampling.state import SamplingState
from shard_kernels.interface import NO_ADAPTER
from shard_proto.v1.engine_pb2 import Submit
from shard_proto.v1.inference_pb2 import TokenLogprobs


class SequenceState:
    def __init__(self, submit: Submit) -> None:
        self.request = submit.request
        self.call = submit.call or submit.request
        self.attempt = submit.attempt
        self.arrival = 0  # its place in the order in which the scheduler got its sequences
        self.priority = submit.priority  # lower goes first
        self.sampling = submit.sampling
        self.pooling = submit.pooling if submit.HasField("pooling") else None
        self.prompt_length = len(submit.prompt)
        # Only ever appended to, except that it may end in a placeholder while the next step is being scheduled.
        self.tokens = [*submit.prompt, *submit.generated]
        self.generated_count = len(submit.generated)  # a placeholder is not counted
        self.finish_reason = ""  # why the latest token is the last one
        self.longest = self.prompt_length + self.sampling.max_tokens  # how many tokens it may come to have
        self.seat = 0  # its row in the tables on the device, while it runs
        self.has_adapter = self.sampling.HasField("adapter")
        self.adapter_slot = NO_ADAPTER  # until the ranks hold its adapter
        self.crops = list(submit.crops)  # in order of position
        self.grids = ImageGrids(self.crops)
        # How many of the tokens are in the cache, or will be once the launched step has run. It is 0 while the sequence
        # waits. Between steps it is less than all of them, unless the logits of the last one wait for a mask.
        self.cached = 0
        self.reused_tokens: int | None = None  # that it found in the prefix cache when it was first admitted
        self.drafter = NgramDrafter()
        self.sampling_state = SamplingState(self.sampling, self.tokens, self.prompt_length)
        self.constraint: Constraint | None = None
        if grammar := self.sampling.grammar:
            self.constraint = Constraint(self.request, self.call, submit.choices, grammar, submit.generated)
        self.prompt_logprobs: list[TokenLogprobs] = []  # from the prompt's second token on, as far as it is scored
        self.scores_prompt = self.sampling.score_prompt
        self._stop_tokens = frozenset(submit.sampling.stop_token_ids)

    def extend(self, token: int, drafted: int | None) -> bool:
        """Appends a sampled token, and returns whether it accepts the token that was drafted for its place.

        The step has cached an accepted token already, and has computed the logits for the token after it.
        """
        self.tokens.append(token)
        self.generated_count += 1
        if token in self._stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.longest:
            self.finish_reason = "length"
        if self.constraint:
            self.constraint.advance(token)
        if token != drafted or self.finish_reason:
            return False
        self.cached += 1
        return True

    def least_end(self, start: int) -> int:
        """Where the shortest chunk ends that begins at this position."""
        for crop in self.crops:
            if crop.is_bidirectional and crop.position <= start < crop.position + crop.length:
                return crop.position + crop.length
        return start + 1

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def waits_for_mask(self) -> bool:
        return self.constraint is not None and not self.constraint.is_ready

    @property
    def sits_out(self) -> bool:
        """Whether a step has nothing to do for it: its mask is late, or its last token is being sampled."""
        is_spent = self.tokens[-1] < 0 and len(self.tokens) >= self.longest
        return is_spent or (self.constraint is not None and not self.constraint.is_ready)

    @property
    def scoring(self) -> bool:
        """Whether the logits of its prompt's rows are needed, so that none of them may come from the prefix cache."""
        return self.scores_prompt and len(self.tokens) == self.prompt_length
