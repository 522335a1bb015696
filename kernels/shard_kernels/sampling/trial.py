"""Makes up logits and a request that uses every setting, alone and together, for a back end to be tried on."""

from itertools import cycle, islice

import numpy
import torch
from numpy.typing import NDArray

from shard_kernels.sampling.request import NO_ROW, ROW, Biases, SamplingRequest
from shard_kernels.transfer import upload_array

_DEFAULTS = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "counts_row": NO_ROW, "mask_row": NO_ROW}
_PENALTIES = {"counts_row": 1, "repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
CASES: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.5},
    "top-k": {"top_k": 3, "temperature": 4},
    "top-p": {"top_p": 0.1, "temperature": 2},
    "min-p": {"min_p": 0.7, "temperature": 4},
    "top-k with top-p": {"top_k": 40, "top_p": 0.2, "temperature": 4},
    "penalties": {"temperature": 0, **_PENALTIES},
    "a mask": {"mask_row": 1},
    "everything": {"top_k": 200, "top_p": 0.9, "min_p": 0.01, "mask_row": 0, **_PENALTIES},
}
_BIASES_IN_A_ROW = 8


def make_trial(
    rows: int, vocab_size: int, device: torch.device, seed: int = 0
) -> tuple[NDArray[numpy.float32], SamplingRequest]:
    """The rows go through `CASES` in turn."""
    random = numpy.random.default_rng(seed)
    logits = 2 * random.standard_normal((rows, vocab_size), numpy.float32)

    settings = numpy.zeros(rows, ROW)
    for row, case in zip(settings, islice(cycle(CASES.values()), rows), strict=True):
        for field, value in (_DEFAULTS | case).items():
            row[field] = value
    for field in ("noise_offset", "noise_salt"):
        settings[field] = random.integers(1 << 32, size=rows)

    counts = random.integers(8, size=(2, vocab_size), dtype=numpy.int16)
    masks = random.integers(256, size=(2, (vocab_size + 7) // 8), dtype=numpy.uint8)
    biased = numpy.sort(random.choice(logits.size, min(logits.size, _BIASES_IN_A_ROW * rows), replace=False))
    biases = Biases(biased, 3 * random.standard_normal(len(biased), numpy.float32))
    return logits, SamplingRequest(settings, upload_array(counts, device), masks, biases)
