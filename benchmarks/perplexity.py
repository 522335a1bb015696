"""Perplexity with and without int8: python -m benchmarks.perplexity TEXT_FILE [MODEL]"""

import math
import sys
from pathlib import Path

from benchmarks.serving import DEFAULT_MODEL
from launcher.text.codec import Codec
from shard.batch import Batch
from shard_kernels.cpu.native import PAGE
from shard_kernels.page_table import Span
from tests.support.local import Local

# The text is scored in windows of this many tokens. Each starts with no context, and so can reuse the same pages.
_WINDOW = 1024
_WINDOW_PAGES = range(_WINDOW // PAGE)


def perplexity(model: str | Path, text: str, quantize: str) -> float:
    local = Local(model, {"model.quantize": quantize})
    tokens = Codec.from_plan(local.plan.model).encode(text)
    predicted_tokens = len(tokens) - 1  # all but the first

    log_likelihood = 0.0
    for start in range(0, predicted_tokens, _WINDOW):
        end = min(start + _WINDOW, predicted_tokens)
        inputs = tokens[start:end]
        targets = tokens[start + 1 : end + 1]
        rows = range(len(inputs))
        logits = local.run(Batch.of(inputs, [Span(0, len(inputs), _WINDOW_PAGES)], rows))
        log_probabilities = logits.log_softmax(-1)
        log_likelihood += float(log_probabilities[rows, targets].sum())
    return math.exp(-log_likelihood / predicted_tokens)


def main(path: str, model: str = DEFAULT_MODEL) -> None:
    text = Path(path).read_text()
    if len(text.split()) < 2:
        sys.exit(f"{path} holds no text to score")
    plain = perplexity(model, text, "none")
    int8 = perplexity(model, text, "int8")
    print(f"perplexity {plain:.3f}, with int8 {int8:.3f} ({int8 / plain - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
