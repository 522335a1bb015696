"""A request as a shard knows it. All of this can be rebuilt from what the router keeps."""

from shard.engine.grammar import Constraint
from shard.engine.ngram_draft import Lookup
from shard_proto.v1.engine_pb2 import Submit
from shard_proto.v1.inference_pb2 import TokenLogprobs


class Sequence:
    def __init__(self, submit: Submit) -> None:
        self.request, self.attempt, self.sampling = submit.request, submit.attempt, submit.sampling
        self.prompt_length = len(submit.prompt)
        self.tokens = [*submit.prompt, *submit.generated]
        self.crops = list(submit.crops)
        self.pages: list[int] = []
        self.cached = 0  # tokens whose keys and values are in the pages
        self.keys: list[bytes] = []  # of its full pages
        self.published = 0  # pages offered to other sequences
        self.lookup = Lookup()
        self.constraint: Constraint | None = None
        self.prompt_logprobs: list[TokenLogprobs] = []

    def extend(self, token: int, drafted: int | None) -> bool:
        """Appends a sampled token. If the step had guessed it, it is cached already and the next row is valid too."""
        self.tokens.append(token)
        if self.constraint:
            self.constraint.advance(token)
        goes_on = token == drafted and not self.finish_reason
        self.cached += goes_on
        return goes_on

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scoring(self) -> bool:
        """Whether the logits of its prompt's rows are needed, so that none of them may come from the prefix cache."""
        return self.sampling.score_prompt and not self.generated

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def finish_reason(self) -> str:
        if self.tokens[-1] in self.sampling.stop_token_ids:
            return "stop"
        return "length" if self.generated >= self.sampling.max_tokens else ""
