from pathlib import Path

import pytest

from benchmarks.perplexity import perplexity

TEXT = (Path(__file__).parents[2] / "support/acts.txt").read_text().partition("\n\n")[2]


@pytest.mark.parametrize("characters", [1200, pytest.param(len(TEXT), marks=pytest.mark.long)])
def test_int8_stays_within_one_percent_of_the_perplexity(smol, characters):
    text = TEXT[:characters]
    assert perplexity(smol, text, "int8") == pytest.approx(perplexity(smol, text, "none"), rel=0.01)
