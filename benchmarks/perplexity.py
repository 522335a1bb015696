"""Perplexity with and without int8: python -m benchmarks.perplexity TEXT_FILE [MODEL]"""

import math
import sys
from pathlib import Path

from launcher.text.codec import Codec
from shard.batch import Batch, Span
from tests.support.checkpoints import SMOL
from tests.support.local import Local

_WINDOW = 1024


def perplexity(model: str | Path, text: str, quantize: str) -> float:
    local = Local(model, {"model.quantize": quantize})
    tokens, total = Codec.from_plan(local.plan.model).encode(text), 0.0
    for start in range(0, len(tokens) - 1, _WINDOW):
        targets = tokens[start + 1 : start + 1 + _WINDOW]
        rows = range(len(targets))
        logits = local.run(Batch(tokens[start : start + len(rows)], [Span(0, len(rows), range(_WINDOW // 16))], rows))
        total -= float(logits.log_softmax(-1)[rows, targets].sum())
    return math.exp(total / (len(tokens) - 1))


def main(path: str, model: str = SMOL) -> None:
    if len((text := Path(path).read_text()).split()) < 2:
        sys.exit(f"{path} holds no text to score")
    plain, int8 = (perplexity(model, text, each) for each in ("none", "int8"))
    print(f"perplexity {plain:.3f}, with int8 {int8:.3f} ({int8 / plain - 1:+.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
