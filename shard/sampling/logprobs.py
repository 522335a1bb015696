"""The log-probabilities of drawn tokens and of a prompt's tokens, each with its likeliest alternatives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shard_kernels.transfer import download, upload
from shard_proto.v1.inference_pb2 import TokenLogprobs


class QueuedLogprobs(NamedTuple):
    # A row holds its token's log-probability, then those of the likeliest tokens, then the ids of these.
    table: Tensor
    alternatives: Sequence[int]  # how many of the likeliest tokens each row asked for

    def read(self) -> list[TokenLogprobs]:
        first_id = 1 + self.table.shape[1] // 2
        results = []
        for row, count in zip(self.table.tolist(), self.alternatives, strict=True):
            top_logprobs = row[1:first_id][:count]
            top_ids = map(int, row[first_id:][:count])
            results.append(TokenLogprobs(logprob=row[0], top_logprobs=top_logprobs, top_token_ids=top_ids))
        return results


def select_logprobs(logprobs: Tensor, tokens: Tensor, alternatives: Sequence[int]) -> QueuedLogprobs:
    """Takes from each row of log-probabilities that of its token, and those of its likeliest alternatives."""
    own = logprobs.gather(1, tokens[:, None])
    vocab_size = logprobs.shape[1]
    top_logprobs, top_ids = logprobs.topk(min(max(alternatives), vocab_size))
    table = torch.cat([own.double(), top_logprobs.double(), top_ids.double()], dim=1)
    return QueuedLogprobs(download(table), alternatives)


def score_prompt(logits: Tensor, tokens: Sequence[int], alternatives: int) -> QueuedLogprobs:
    """Queues the log-probabilities of given tokens. Each has the row of logits that predicts it."""
    given = upload(tokens, torch.int64, logits.device)
    return select_logprobs(logits.log_softmax(-1), given, [alternatives] * len(tokens))
