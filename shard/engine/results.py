"""Gives the sequences what a step has computed for them, and writes that down for the router."""

from collections.abc import Mapping, Sequence

from shard.engine.batch_builder import ScoredTokens
from shard.engine.chunk import Chunk
from shard.engine.sequence import SequenceState
from shard.sampling.logprobs import QueuedLogprobs
from shard_kernels.sampling.request import NO_TOKEN
from shard_proto.v1.engine_pb2 import StepOutput
from shard_proto.v1.inference_pb2 import TokenLogprobs

_NOT_FINITE = "the model produced non-finite logits; if it runs in float16, set model.dtype to bfloat16 or float32"


def record_scores(scores: Sequence[tuple[ScoredTokens, QueuedLogprobs]]) -> None:
    for (sequence, positions), logprobs in scores:
        # This overwrites and does not append, since a prompt starts over after a pre-emption.
        sequence.prompt_logprobs[positions.start - 1 :] = logprobs.read()


def extend_sequence(
    chunk: Chunk, row: int, tokens: Sequence[int], logprobs: Mapping[int, TokenLogprobs], output: StepOutput
) -> bool:
    """Takes a chunk's tokens, from that row up to the first that its draft did not guess. Returns whether it ended."""
    sequence = chunk.sequence
    if chunk.draft:
        output.drafted_tokens += len(chunk.draft)
    for drafted in (*chunk.draft, None):
        token = tokens[row]
        if token == NO_TOKEN:
            add_error(output, sequence, _NOT_FINITE)
            return True

        message = output.tokens.add(
            request=sequence.request, attempt=sequence.attempt, position=sequence.generated_count, id=token
        )
        if sequence.reused_tokens and not sequence.generated_count:
            message.cached_tokens = sequence.reused_tokens
        if sequence.prompt_logprobs and sequence.scoring:
            message.prompt_logprobs.extend(sequence.prompt_logprobs)
        if row in logprobs:
            message.logprobs.CopyFrom(logprobs[row])
        if not sequence.extend(token, drafted):
            break
        output.accepted_tokens += 1
        row += 1

    if not sequence.finish_reason:
        return False
    message.finish_reason = sequence.finish_reason
    return True


def add_error(output: StepOutput, sequence: SequenceState, error: str, *, is_client_error: bool = False) -> None:
    """In place of the sequence's next token."""
    message = output.tokens.add(request=sequence.request, attempt=sequence.attempt, position=sequence.generated_count)
    message.error = error
    message.is_client_error = is_client_error
