"""Which of a checkpoint's files matter, judged by their names."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError

_FORMATS = (("model", ".safetensors"), ("pytorch_model", ".bin"))
_NOT_THE_MODEL = ("adapter_", "training_args", "optimizer", "scheduler", "openvino", ".")
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(\.\w+)")
_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_TOKENIZERS = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir() if path.exists())
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}") from None


def tokenizer_files(names: Collection[str]) -> tuple[str, ...]:
    return next((files for files in _TOKENIZERS if all(name in names for name in files)), ())


def small_files(names: Collection[str]) -> list[str]:
    indexes = [f"{stem}{suffix}.index.json" for stem, suffix in _FORMATS]
    wanted = (*_SETTINGS, *_TEMPLATES, *PROCESSORS, *tokenizer_files(names), "added_tokens.json", *indexes)
    return [name for name in wanted if name in names]


def weight_sets(folder: Path, names: Collection[str]) -> list[list[str]]:
    """Sets of files that may each hold the whole model, likeliest first. An index is only a hint."""
    sets: list[list[str]] = []
    for stem, suffix in _FORMATS:
        present = sorted(n for n in names if n.endswith(suffix) and "/" not in n and not n.startswith(_NOT_THE_MODEL))
        series: dict[tuple[str, str], list[str]] = {}
        for match in filter(None, map(_NUMBERED.fullmatch, present)):
            series.setdefault((match[1], match[3]), []).append(match[0])
        indexed = _indexed(folder, f"{stem}{suffix}.index.json")
        candidates = [
            [name for name in present if name == stem + suffix],
            sorted(set(indexed.values())) if set(indexed.values()) <= set(present) else [],
            *sorted(series.values(), key=lambda files: (not files[0].startswith(stem), bool(missing_siblings(files)))),
            [name for name in present if not name.startswith("consolidated")],
            present,
        ]
        for files in candidates:
            if files and files not in sets:
                sets.append(files)
    return sets


def missing_siblings(files: Collection[str]) -> list[str]:
    """Files that a name such as model-00002-of-00003 implies."""
    implied = {
        f"{match[1]}-{number:0{len(match[2])}}-of-{match[3]}{match[4]}"
        for match in filter(None, map(_NUMBERED.fullmatch, files))
        for number in range(1, min(int(match[3]), 1000) + 1)
    }
    return sorted(implied - set(files))


def missing_indexed(folder: Path, names: Collection[str], suffix: str) -> list[str]:
    indexes = (_indexed(folder, f"{stem}{suffix}.index.json") for stem, own in _FORMATS if own == suffix)
    return sorted({name for index in indexes for name in index.values() if name not in names})


def is_complete(folder: Path) -> bool:
    """Whether a download of this folder has finished."""
    names = names_in(folder)
    whole = (
        not missing_siblings(files) and not missing_indexed(folder, names, Path(files[0]).suffix)
        for files in weight_sets(folder, names)
    )
    config = read_json(folder / "config.json", required=False)
    lacks_processor = {"vision_config", "text_config"} <= config.keys() and set(PROCESSORS).isdisjoint(names)
    return bool(tokenizer_files(names)) and any(whole) and not lacks_processor


def refuse_other_kinds(folder: Path, names: Collection[str]) -> None:
    """Raises if the names alone show that this is no checkpoint that can be served."""
    supported = "config.json with safetensors or PyTorch .bin weights is supported"
    if "config.json" in names and weight_sets(folder, names):
        return
    if "adapter_config.json" in names:
        raise CheckpointError(
            f"{folder} holds only an adapter (LoRA); merge it into its base model and serve the result"
        )
    for suffix, kind in (
        (".gguf", "GGUF"),
        (".onnx", "ONNX"),
        (".h5", "TensorFlow"),
        (".msgpack", "Flax"),
        (".pth", "Meta's original"),
    ):
        if any(name.endswith(suffix) for name in names) and not weight_sets(folder, names):
            raise CheckpointError(f"{folder} holds {kind} weights; only {supported}")
    if "config.json" not in names:
        raise CheckpointError(f"{folder} has no config.json; give the folder that holds it and the weights")
    absent = [name for _, suffix in _FORMATS for name in missing_indexed(folder, names, suffix)]
    raise CheckpointError(
        f"{folder} has no weight files" + (f": {', '.join(absent)} are missing" if absent else f"; {supported}")
    )


def _indexed(folder: Path, index: str) -> dict[str, str]:
    with suppress(CheckpointError, AttributeError):
        return {key: str(name) for key, name in read_json(folder / index).get("weight_map", {}).items()}
    return {}
