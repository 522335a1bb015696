"""How sizes, and text from outside, are written for people."""

import re

# These are the control characters but tab and newline, the marks that reverse text, and lone surrogates.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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


def printable(text: str) -> str:
    """Escapes control characters, so that a child's output or a user's text cannot steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
