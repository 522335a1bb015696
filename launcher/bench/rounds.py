"""Runs a workload on one server, or on two in turns."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from launcher.bench.figures import Figures
from launcher.bench.load import Target, Workload

_WARM_UP_INPUT_TOKENS = 32
_WARM_UP_OUTPUT_TOKENS = 8


def run_rounds(
    targets: Sequence[Target], workload: Workload, rounds: int, on_round: Callable[[int], None] = lambda _: None
) -> dict[Target, list[Figures]]:
    """Gives each target's figures, round by round. Within a round, all targets get the same prompts."""
    rng = random.Random()  # It has no seed, so that a second run cannot hit the first one's prefix cache.
    warm_up = replace(
        workload,
        requests=1,
        input_tokens=min(workload.input_tokens, _WARM_UP_INPUT_TOKENS),
        output_tokens=min(workload.output_tokens, _WARM_UP_OUTPUT_TOKENS),
    )
    for target in targets:
        target.run(warm_up, warm_up.prompts(rng))

    results: dict[Target, list[Figures]] = {target: [] for target in targets}
    order = list(targets)
    for number in range(1, rounds + 1):
        on_round(number)
        prompts = workload.prompts(rng)
        for target in order:
            results[target].append(target.run(workload, prompts))
        order.reverse()  # Neither server always goes first.
    return results
