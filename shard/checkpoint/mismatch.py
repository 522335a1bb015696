"""Says how the tensors in the files differ from those that a model needs."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from shard.checkpoint.stored import ITEM_SIZES, StoredTensor

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def mismatches(
    expected: Mapping[str, Sequence[int]], sources: Mapping[str, str], found: Mapping[str, StoredTensor]
) -> list[str]:
    """`sources` gives the stored name of each expected tensor that is there."""
    wrong: dict[str, list[str]] = {}
    for name, shape in expected.items():
        if name in sources and (flaw := _flaw(found[sources[name]], tuple(shape))):
            wrong.setdefault(flaw, []).append(sources[name])
    return [
        *_missing([name for name in expected if name not in sources], found.keys() - sources.values()),
        *(f"tensor {name} {flaw}" for flaw, names in wrong.items() for name in abridged(names)),
    ]


def _flaw(stored: StoredTensor, shape: tuple[int, ...]) -> str | None:
    if stored.dtype not in ITEM_SIZES:
        return f"has type {stored.dtype}, so it is quantised; only 16-bit and wider floats load"
    if stored.shape != shape:
        return f"has shape {list(stored.shape)}, but config.json calls for {list(shape)}"
    return None


def _missing(names: Sequence[str], unused: Collection[str]) -> list[str]:
    problems, candidates = [], abridged(sorted(unused))
    for name in abridged(names):
        nearest = difflib.get_close_matches(name, candidates, n=2, cutoff=0.5)
        problems.append(
            f"tensor {name} is missing" + (f"; the nearest unused: {', '.join(nearest)}" if nearest else "")
        )
    return problems


def abridged(names: Sequence[str]) -> list[str]:
    """Writes a tensor that recurs in several layers once, as in layers.{0-3,7}.mlp."""
    groups: dict[str, list[int]] = {}
    for name in names:
        number = _NUMBER.search(name)
        groups.setdefault(_NUMBER.sub("\0", name, count=1), []).extend([int(number[0])] if number else [])
    return [pattern.replace("\0", _ranges(sorted(numbers))) for pattern, numbers in groups.items()]


def _ranges(numbers: Sequence[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    text = ",".join(
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )
    return text if len(numbers) < 2 else f"{{{text}}}"
