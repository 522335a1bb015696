"""How sizes, lists and text from outside are written for people, and what a mistyped name has meant."""

import re
from collections.abc import Iterable, Sequence

# These are the control characters but tab and newline, the marks that reverse text, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LEAST_LIKENESS = 0.7
_WORTH_OF_A_PART = 0.85  # A likeness to the whole name counts for more than one to a word in it.


def size(count: float) -> str:
    """Writes a number of bytes in decimal units."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e3:.0f} kB"


def cache_costs(bytes_per_token: int, bytes_per_old_token: int, bytes_per_state: int) -> str:
    """Writes what a cache takes for each token, and for each sequence's recurrent state."""
    costs = []
    if bytes_per_token:
        later = f" ({bytes_per_old_token:,} once it has left the sliding window)"
        costs.append(f"{bytes_per_token:,} bytes a token{later if bytes_per_old_token < bytes_per_token else ''}")
    if bytes_per_state:
        costs.append(f"{size(bytes_per_state)} of recurrent state a sequence")
    return " and ".join(costs) or "nothing"


def listed(names: Sequence[str], last_link: str = "and") -> str:
    """Writes "a, b and c"."""
    return f"{', '.join(names[:-1])} {last_link} {names[-1]}" if len(names) > 1 else "".join(names)


def nearest(typed: str, names: Iterable[str], *, only_a_slip: bool = False) -> str | None:
    """The name that was most likely meant, if any is near. Of two that are as near, it is the first."""
    typed_words = _words(typed)
    likeness = {}
    for name in names:
        words = _words(name)
        shorter, longer = sorted((typed_words, words), key=len)
        # "prot" is near to http_port, and tensor_parallel_size to tensor_parallel.
        parts = [longer[start : start + len(shorter)] for start in range(len(longer) - len(shorter) + 1)]
        of_a_part = max(_likeness(shorter, part) for part in parts)
        likeness[name] = max(_likeness(typed_words, words), _WORTH_OF_A_PART * of_a_part)
    best = max(likeness, key=likeness.__getitem__, default=None)
    least = _WORTH_OF_A_PART if only_a_slip else _LEAST_LIKENESS
    return best if best and likeness[best] > least else None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _likeness(these: Sequence[str], those: Sequence[str]) -> float:
    """From 0 to 1. Half of it ignores the order of the letters, since two swapped ones are the commonest slip."""
    from difflib import SequenceMatcher

    matcher = SequenceMatcher(None, "".join(these), "".join(those))
    return (matcher.ratio() + matcher.quick_ratio()) / 2 if these and those else 0.0


def printable(text: str) -> str:
    """Escapes control characters, so that a child's output or a user's text cannot steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
