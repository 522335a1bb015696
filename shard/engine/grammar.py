"""Keeps a sequence inside its grammar. The state follows from the generated tokens, so any shard can rebuild it."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from shard.grammar_compiler import compiler_threads
from shard_proto.v1.control_pb2 import ModelPlan


class Constraint:
    """Where one sequence stands in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def failed(self) -> bool:
        return self._matcher.is_error()

    def forbidden(self) -> Tensor:
        """A flag for each token of the vocabulary, which is set if that token may not come next."""
        allowed = torch.frombuffer(self._matcher.compute_logit_bias(), dtype=torch.uint8)
        return allowed == 0

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Compiler:
    """Compiles in the background, so that a large grammar holds up no running stream.

    Its threads and its tokenizer are made for the first grammar, so a shard that sees none does not pay for them.
    """

    def __init__(self, model: ModelPlan) -> None:
        self._model = model
        self._tokenizer_lock = threading.Lock()  # so that only one thread builds the tokenizer

    def compile(self, grammar: str, generated: Sequence[int]) -> Future[Constraint]:
        """The constraint starts out advanced past the tokens that an earlier attempt has generated."""
        return self._pool.submit(self._compile, grammar, generated)

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return compiler_threads()

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        model = self._model
        definition = Path(model.tokenizer_file).read_text("utf-8")
        return LLTokenizer(definition, model.vocab_size, list(model.stop_token_ids))

    def _compile(self, grammar: str, generated: Sequence[int]) -> Constraint:
        with self._tokenizer_lock:
            tokenizer = self._tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.consume_tokens(list(generated))
        return Constraint(matcher)
