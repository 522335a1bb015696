"""How far served log-probabilities are from those of transformers, which sees each sequence whole and has no cache."""

import math
import random

import torch
from torch.overrides import TorchFunctionMode

from tests.shrunk.sizes import FIRST_PLAIN_TOKEN

TOLERANCE = 2e-4  # of the logits' standard deviation, which some models scale
PROMPT_LENGTHS = (301, 77, 5)  # the first passes two of DeepSeek V4's compressed runs of 128
_NEAR_TIE = 1e-5  # of the greatest score
_ATTEMPTS = 3


class OracleFailed(Exception):
    pass


def error(model, answer):
    """`answer` is from serving.py.

    If a router or an indexer chooses between two scores that differ only by rounding, either choice is right. A
    difference on such a sequence proves nothing, and so other prompts are tried.
    """
    for seed in range(_ATTEMPTS):
        rng = random.Random(seed)
        prompts = [rng.choices(range(FIRST_PLAIN_TOKEN, 1000), k=length) for length in PROMPT_LENGTHS]
        results = [_compare(model, prompt, *served) for prompt, served in zip(prompts, answer(prompts), strict=True)]
        excuses = [has_tie for difference, has_tie in results if difference > TOLERANCE]
        if not excuses or not all(excuses):
            break
    return max(difference for difference, _ in results)


@torch.inference_mode()
def _compare(model, prompt, tokens, logprobs):
    sequence = torch.tensor([[*prompt, *tokens[:-1]]])
    try:
        with _Choices() as choices:
            logits = model(input_ids=sequence, use_cache=False).logits[0, -len(tokens) :]
    except Exception as exception:
        raise OracleFailed(f"transformers cannot run the shrunk model: {exception}") from exception
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    difference = float((expected - torch.tensor(logprobs)).abs().max() / logits.std())
    return math.inf if math.isnan(difference) else difference, choices.has_near_tie


class _Choices(TorchFunctionMode):
    """Notices a top k whose last member is barely ahead of the next."""

    has_near_tie = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            scores = args[0]
            count = result.values.shape[-1]
            if scores.is_floating_point() and 0 < count < scores.shape[-1]:
                best = scores.topk(count + 1).values
                is_close = best[..., -2] - best[..., -1] < _NEAR_TIE * best[..., 0].abs()
                is_masked = best[..., -1] <= torch.finfo(best.dtype).min
                self.has_near_tie |= bool((is_close & ~is_masked).any())
        return result
