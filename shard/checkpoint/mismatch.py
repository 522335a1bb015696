"""Says how the tensors in the files differ from those that a model needs."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from shard.checkpoint.stored import FLOAT_TYPES, StoredTensor

# How the names of tensors end that training code saves although they are no weights.
BUFFERS = ("inv_freq", "attn.bias", "masked_bias", "position_ids", "_cached", "_extra_state")
_MOST_IGNORED_SHOWN = 12
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_PLACEHOLDER = "\0"  # stands for such a number, and is in no tensor's name


def mismatches(
    expected: Mapping[str, Sequence[int]],
    sources: Mapping[str, str],
    found: Mapping[str, StoredTensor],
    dtypes: Mapping[str, tuple[str, ...]] | None = None,
) -> list[str]:
    """One sentence for each difference. `sources` gives the stored name of each expected tensor that is there.

    `dtypes` has the types that each may have. By default those are the floats.
    """
    missing = []
    names_by_flaw: dict[str, list[str]] = {}
    for name, shape in expected.items():
        if name not in sources:
            missing.append(name)
        elif flaw := _flaw(found[sources[name]], tuple(shape), dtypes[name] if dtypes else FLOAT_TYPES):
            names_by_flaw.setdefault(flaw, []).append(sources[name])
    flawed = [f"tensor {name} {flaw}" for flaw, names in names_by_flaw.items() for name in abridged(names)]
    return _describe_missing(missing, unused=found.keys() - sources.values()) + sorted(flawed)


def _flaw(stored: StoredTensor, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> str | None:
    if stored.dtype not in dtypes:
        wanted = "16-bit or wider floats" if dtypes == FLOAT_TYPES else " or ".join(dtypes)
        return f"has type {stored.dtype}, but config.json calls for {wanted}"
    if stored.shape != shape:
        return f"has shape {list(stored.shape)}, but config.json calls for {list(shape)}"
    return None


def _describe_missing(names: Sequence[str], unused: Collection[str]) -> list[str]:
    candidates = abridged(sorted(unused))
    problems = []
    for name in abridged(names):
        problem = f"tensor {name} is missing"
        if nearest := difflib.get_close_matches(name, candidates, n=2, cutoff=0.5):
            problem += f"; the nearest unused: {', '.join(nearest)}"
        problems.append(problem)
    return problems


def list_ignored(unused: Iterable[str]) -> str:
    """The first few of these tensors that could be weights, or "" if none could."""
    names = abridged(sorted(name for name in unused if not name.endswith(BUFFERS)))
    return ", ".join(names[:_MOST_IGNORED_SHOWN])


def abridged(names: Sequence[str]) -> list[str]:
    """Writes a tensor that recurs in several layers or experts once, as in layers.{0-3,7}.mlp."""
    return _merge(_merge(names, _EXPERT_NUMBER), _LAYER_NUMBER)


def _merge(names: Sequence[str], number_pattern: re.Pattern[str]) -> list[str]:
    numbers_by_pattern: dict[str, list[int]] = {}
    for name in names:
        pattern = number_pattern.sub(_PLACEHOLDER, name, count=1)
        numbers = numbers_by_pattern.setdefault(pattern, [])
        if number := number_pattern.search(name):
            numbers.append(int(number[0]))
    return [pattern.replace(_PLACEHOLDER, _as_ranges(numbers)) for pattern, numbers in numbers_by_pattern.items()]


def _as_ranges(numbers: Collection[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return "{" + text + "}" if len(numbers) > 1 else text
