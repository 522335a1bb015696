"""Finds a model's tensors in the files, under whatever prefixes they were saved."""

from collections.abc import Mapping
from dataclasses import replace

from shard.architecture.sharding import ONLY_RANK
from shard.architecture.spec import ModelSpec
from shard.architecture.tensors import expected_tensors
from shard.architecture.vision.tensors import vision_slices
from shard.checkpoint.renaming import Renames, in_old_spelling, unwrapped
from shard.checkpoint.stored import StoredTensor


class StoredNames:
    """Its methods take the name that the family gives a tensor."""

    def __init__(self, spec: ModelSpec, found: Mapping[str, StoredTensor]) -> None:
        self._found = found
        self._plain = unwrapped(found)
        of_the_tower = {each.tensor for each in vision_slices(spec, ONLY_RANK).values()}
        self._tower_modules = {_module_of(name) for name in of_the_tower}
        # The names of a float checkpoint find the prefix of a quantised one too, which has at least the norms.
        body = [name for name in expected_tensors(replace(spec, tied=True), {}) if name not in of_the_tower]
        self._decoder = Renames(body, spec.names.head, found)
        # Beside a tower the decoder always stands under a prefix, and an embedder has none. Neither is worth a note.
        self.notes = [] if of_the_tower or spec.has_other_parts or not spec.generates else self._decoder.notes
        self._spec = spec

    def is_known_to_be_unused(self, stored_name: str) -> bool:
        """This one takes the name in the files."""
        name = self._decoder.usual_name(stored_name)
        if name is None:
            return self._spec.has_other_parts or stored_name.startswith(self._spec.names.unused)
        return name.startswith(self._spec.names.unused)

    def stored_name(self, name: str) -> str | None:
        if _module_of(name) in self._tower_modules:
            return self._plain.get(name) or self._plain.get(f"model.{name}")
        return self._decoder.stored_name(name) or self._decoder.stored_name(in_old_spelling(name))

    def look_up(self, name: str) -> StoredTensor | None:
        stored_name = self.stored_name(name)
        return self._found[stored_name] if stored_name else None


def _module_of(name: str) -> str:
    return name.rpartition(".")[0] or name
