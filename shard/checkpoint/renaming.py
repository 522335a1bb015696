"""Sees through the prefixes that training code leaves on tensor names."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from shard.checkpoint.errors import CheckpointError

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing insert, as a whole part of a name.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped(found: Collection[str]) -> dict[str, str]:
    """Each stored name, by what it is without wrappers."""
    return {_WRAPPERS.sub("", name): name for name in found}


def find_renames(expected: Collection[str], head: str, found: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """The stored name of each expected tensor that is there, and notes on what had to be remapped.

    `head` is the one expected name that does not stand under the base model's prefix.
    """
    exact_matches = {name: name for name in found if name in expected}
    stored_names = unwrapped(found) | exact_matches
    wrappers = {wrapper for name in found for wrapper in _WRAPPERS.findall(name)}
    notes = [f"dropped the wrapper {wrapper} from tensor names" for wrapper in sorted(wrappers)]

    body = [name for name in expected if name != head]
    expected_prefix = body[0].partition(".")[0] + "."  # such as "model."
    stems = {name: name.removeprefix(expected_prefix) for name in body}
    prefix = _find_prefix(stored_names, set(stems.values()), expected_prefix)
    if prefix != expected_prefix:
        notes.append(f"tensors named {prefix}* are read as {expected_prefix}*")

    sources = {name: stored_names[prefix + stem] for name, stem in stems.items() if prefix + stem in stored_names}
    # The head stands beside the base model or further out. The nearest one belongs to it.
    heads = [name for name in stored_names if name.endswith(head) and prefix.startswith(name.removesuffix(head))]
    if heads:
        sources[head] = stored_names[max(heads, key=len)]
    return sources, notes


def _find_prefix(names: Collection[str], stems: Collection[str], expected_prefix: str) -> str:
    """The prefix under which most of the model's tensors stand."""
    counts = Counter(prefix for name in names for prefix, rest in _splits(name) if rest in stems)
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most]
    if not best or expected_prefix in best:
        return expected_prefix
    if len(best) > 1:
        raise CheckpointError(
            f"the files hold several models, under the prefixes {', '.join(sorted(best))}; save one alone"
        )
    return best[0]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Every way to cut a name into a prefix, which is empty or ends in a dot, and the rest."""
    yield "", name
    for index, character in enumerate(name):
        if character == ".":
            yield name[: index + 1], name[index + 1 :]
