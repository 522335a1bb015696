"""What rounding costs in perplexity: python -m benchmarks.perplexity TEXT_FILE [--model MODEL] [--beside GGUF...]"""

import argparse
import math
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


def perplexity(model: str | Path, text: str, quantize: str = "none", dtype: str = "auto") -> float:
    local = Local(model, {"model.quantize": quantize, "model.dtype": dtype})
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--beside", type=Path, nargs="+", default=[], help="quantised versions of that model")
    given = parser.parse_args()
    text = given.text.read_text()
    if len(text.split()) < 2:
        parser.error(f"{given.text} holds no text to score")

    versions = {quantize: (given.model, quantize) for quantize in ("none", "int8", "int4")}
    versions |= {path.name: (path.absolute(), "none") for path in given.beside}
    unrounded = None
    for name, (model, quantize) in versions.items():
        exact, auto = (perplexity(model, text, quantize, dtype) for dtype in ("float32", "auto"))
        unrounded = unrounded or exact
        print(f"{name}: float32 {exact:.3f} ({exact / unrounded - 1:+.2%}), auto {auto:.3f} ({auto / exact - 1:+.2%})")


if __name__ == "__main__":
    main()
