"""Sees through the prefixes that training code leaves on tensor names."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from shard.checkpoint.errors import CheckpointError

# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing insert, as a whole part of a name.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped(found: Collection[str]) -> dict[str, str]:
    """Each stored name, by what it is without wrappers."""
    return {_WRAPPERS.sub("", name): name for name in found}


def in_old_spelling(name: str) -> str:
    """The first BERT checkpoints were converted from TensorFlow, and kept its names for a norm's tensors."""
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")


class Renames:
    """Where the tensors of a decoder stand in the files."""

    def __init__(self, body: Sequence[str], head: str, found: Collection[str]) -> None:
        """`body` has the usual names under the base model's prefix, and `head` is the one module outside it."""
        self._head = head
        self._found = found
        self._stored_names = unwrapped(found)
        wrappers = {wrapper for name in found for wrapper in _WRAPPERS.findall(name)}
        self.notes = [f"dropped the wrapper {wrapper} from tensor names" for wrapper in sorted(wrappers)]

        self._expected_prefix = body[0].partition(".")[0] + "."  # such as "model."
        stems = {name.removeprefix(self._expected_prefix) for name in body}
        self._prefix = _find_prefix(self._stored_names, stems, self._expected_prefix)
        if self._prefix != self._expected_prefix:
            self.notes.append(f"tensors named {self._prefix}* are read as {self._expected_prefix}*")

    def stored_name(self, name: str) -> str | None:
        """Of the tensor to which the family gives this name, if it is there."""
        if name.startswith(self._head):
            # The head stands beside the base model or further out. The nearest one belongs to it.
            candidates = [prefix + name for prefix, _ in _splits(self._prefix)][::-1]
        else:
            candidates = [self._prefix + name.removeprefix(self._expected_prefix)]
        for candidate in candidates:
            if candidate in self._found:
                return candidate
            if candidate in self._stored_names:
                return self._stored_names[candidate]
        return None

    def usual_name(self, stored_name: str) -> str | None:
        """The opposite, for a tensor of the base model. It is None for any other."""
        name = _WRAPPERS.sub("", stored_name)
        return self._expected_prefix + name.removeprefix(self._prefix) if name.startswith(self._prefix) else None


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
