"""Which GGUF files make one model, judged by their names."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from shard.checkpoint.errors import CheckpointError

DEFAULT_QUANTISATION = "Q4_K_M"

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|P|NL|X*[SML]))*|BF16|FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4)(?![A-Z0-9])"
)


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def gguf_names_in(folder: Path) -> list[str]:
    """Those in the folder and in its subfolders, where publishers put a model of several parts."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return sorted(str(path.relative_to(folder)) for path in paths if is_gguf(path) and path.is_file())


def parts_of(name: str) -> list[str]:
    """All files of the model that this file belongs to, in order."""
    part = _PART.fullmatch(name)
    if not part or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}" for number in numbers]


def quantisation_of(name: str) -> str:
    """Such as Q4_K_M, or "" if neither the file's name nor its folder's tells."""
    found = _QUANTISATION.findall(name.upper())
    return str(found[-1]) if found else ""


def models_among(names: Collection[str]) -> list[str]:
    """The first file of each model, even if that file is missing."""
    return sorted({parts_of(name)[0] for name in names if _holds_a_model(name)})


def _holds_a_model(name: str) -> bool:
    path = PurePosixPath(name.lower())
    is_hidden = any(part.startswith(".") for part in path.parts)
    if not is_gguf(name) or is_hidden or path.is_absolute() or "mmproj" in path.name:
        return False
    if path.name.startswith("mtp-"):  # only a model's blocks for predicting several tokens at once
        return False
    # An importance matrix is a GGUF file too. A model that was made with one may say so, beside its quantisation.
    return "imatrix" not in path.name or bool(quantisation_of(path.name))


def choose_files(source: str, names: Collection[str], wanted: str) -> list[str]:
    """The files of one model of a repository or folder. `wanted` is a quantisation, a file's name, or ""."""
    models = models_among(names)
    if not models:
        raise CheckpointError(f"{source} has no GGUF model" + (f"; leave out :{wanted}" if wanted else ""))
    matches = models if len(models) == 1 and not wanted else _matches(models, wanted or DEFAULT_QUANTISATION)
    if len(matches) != 1:
        raise CheckpointError(_describe_choices(source, models, matches, wanted))
    parts = parts_of(matches[0])
    if missing := [part for part in parts if part not in names]:
        raise CheckpointError(f"{source} lacks {_some(missing)}, of a model in {len(parts)} parts")
    return parts


def _matches(models: list[str], wanted: str) -> list[str]:
    """By the closest rule that matches anything."""
    wanted = parts_of(wanted)[0].upper()
    rules = (
        lambda name: name.upper() == wanted,
        lambda name: PurePosixPath(name).name.upper() == wanted,
        lambda name: quantisation_of(name) == wanted,
        lambda name: quantisation_of(name) == f"UD-{wanted}",
    )
    for rule in rules:
        if found := list(filter(rule, models)):
            return found
    return []


def _describe_choices(source: str, models: list[str], matches: list[str], wanted: str) -> str:
    if matches:
        problem = f"{source} has {len(matches)} GGUF models of type {wanted or DEFAULT_QUANTISATION}"
    elif wanted:
        problem = f"{source} has no GGUF model {wanted}"
    else:
        problem = f"{source} has several GGUF models, and none is the default, {DEFAULT_QUANTISATION}"
    types = [quantisation_of(name) for name in models]
    suffixes = {
        name: kind if kind and types.count(kind) == 1 else name for name, kind in zip(models, types, strict=True)
    }
    choices = [suffixes[name] for name in matches or models]
    return f"{problem}; choose one, as in {source}:{choices[0]}, of: {', '.join(choices)}"


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:3])} and {len(names) - 3} more"
