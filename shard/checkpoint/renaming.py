"""Sees through the prefixes that training code leaves on tensor names."""

import re
from collections import Counter
from collections.abc import Collection

from shard.checkpoint.errors import CheckpointError

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped(found: Collection[str]) -> dict[str, str]:
    """Each stored name, by what it is without wrappers."""
    return {_WRAPPERS.sub("", name): name for name in found}


def find_renames(expected: Collection[str], head: str, found: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The stored name of each expected tensor that is there, and notes on what had to be remapped."""
    plain = unwrapped(found) | {name: name for name in found if name in expected}
    notes = [
        f"dropped the wrapper {word} from tensor names"
        for word in sorted({w for n in found for w in _WRAPPERS.findall(n)})
    ]

    body = [name for name in expected if name != head]
    base = body[0].partition(".")[0] + "."  # such as "model."
    stems = {name.removeprefix(base) for name in body}
    # How many of the model's tensors stand under each prefix.
    counts = Counter(name[:at] for name in plain for at in _starts(name) if name[at:] in stems)
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if len(best) > 1 and base not in best:
        raise CheckpointError(
            f"the files hold several models, under the prefixes {', '.join(sorted(best))}; save one alone"
        )
    prefix = base if base in best or not best else best[0]
    if prefix != base:
        notes.append(f"tensors named {prefix}* are read as {base}*")

    sources = {name: plain[stored] for name in body if (stored := prefix + name.removeprefix(base)) in plain}
    heads = [name for name in plain if name.endswith(head) and prefix.startswith(name.removesuffix(head))]
    if heads:
        sources[head] = plain[max(heads, key=len)]
    return sources, notes


def _starts(name: str) -> list[int]:
    return [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
