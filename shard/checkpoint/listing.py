"""Which of a checkpoint's files matter, judged by their names."""

import re
from collections.abc import Collection
from pathlib import Path

from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.names import is_gguf

# The suffix of each kind of weight file, in order of preference, with the stem that transformers gives it.
_WEIGHT_STEMS = {".safetensors": "model", ".bin": "pytorch_model"}
_NOT_WEIGHTS = ("adapter_", "training_args", "optimizer", "scheduler", "openvino", ".")
_UNSUPPORTED_WEIGHTS = {
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".msgpack": "Flax",
    ".pth": "Meta's original",
}
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)")
_MAX_SIBLINGS = 1000

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
_QUANTISATION = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_NEED_A_PROCESSOR = ("idefics3", "smolvlm", "internvl")  # the others serve text without one
# Each set of files that makes a tokenizer, in order of preference.
_TOKENIZERS = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    ("vocab.json", "merges.txt"),
    ("tiktoken.model",),
    ("vocab.txt",),
    ("sentencepiece.bpe.model",),
    ("spiece.model",),
    ("spm.model",),
)
# What sentence-transformers adds. Each module after the first has a folder of small files, such as 2_Dense.
_SENTENCE_SETTINGS = re.compile(r"modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json")
_MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


def names_in(folder: Path) -> list[str]:
    """A broken link, which a cleaned hub cache may hold, counts as absent."""
    try:
        return sorted(path.name for path in folder.iterdir() if path.exists())
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read: {error.strerror}") from None


def tokenizer_files(names: Collection[str]) -> tuple[str, ...]:
    for files in _TOKENIZERS:
        if all(name in names for name in files):
            return files
    return ()


def small_files(names: Collection[str]) -> list[str]:
    """Those of `names` that serving needs, other than the weights."""
    indexes = [_index_name(suffix) for suffix in _WEIGHT_STEMS]
    wanted = (
        *_SETTINGS,
        *_QUANTISATION,
        *_TEMPLATES,
        TOOL_TEMPLATE,
        *PROCESSORS,
        *tokenizer_files(names),
        "added_tokens.json",
        *indexes,
    )
    return [name for name in wanted if name in names] + _files_of_modules(names)


def _files_of_modules(names: Collection[str]) -> list[str]:
    def is_needed(name: str) -> bool:
        is_a_copy = name.endswith(".bin") and name.replace("pytorch_model.bin", "model.safetensors") in names
        return bool(_SENTENCE_SETTINGS.fullmatch(name) or _MODULE_FILE.fullmatch(name)) and not is_a_copy

    return list(filter(is_needed, names)) if "modules.json" in names else []


def weight_sets(folder: Path, names: Collection[str]) -> list[list[str]]:
    """Sets of files that may each hold the whole model, likeliest first. An index is only a hint."""
    sets: list[list[str]] = []
    for suffix in _WEIGHT_STEMS:
        for files in _candidate_sets(folder, names, suffix):
            if files and files not in sets:
                sets.append(files)
    return sets


def _candidate_sets(folder: Path, names: Collection[str], suffix: str) -> list[list[str]]:
    stem = _WEIGHT_STEMS[suffix]
    present = sorted(name for name in names if _may_hold_weights(name, suffix))
    candidates = []
    if stem + suffix in present:
        candidates.append([stem + suffix])
    indexed = _indexed_files(folder, suffix)
    if indexed.issubset(present):
        candidates.append(sorted(indexed))
    candidates += _numbered_series(present, stem)
    # Mistral publishes the same weights twice: the consolidated files have the tensor names of its own code.
    candidates.append([name for name in present if not name.startswith("consolidated")])
    candidates.append(present)
    return candidates


def _may_hold_weights(name: str, suffix: str) -> bool:
    return name.endswith(suffix) and "/" not in name and not name.startswith(_NOT_WEIGHTS)


def _numbered_series(names: Collection[str], usual_stem: str) -> list[list[str]]:
    """Groups names such as model-00002-of-00003. Series with the usual stem come first, and then whole ones."""
    series: dict[tuple[str, str], list[str]] = {}
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            series.setdefault((match["stem"], match["count"]), []).append(name)

    def doubts(files: list[str]) -> tuple[bool, bool]:
        has_other_stem = not files[0].startswith(usual_stem)
        has_gaps = bool(missing_siblings(files))
        return has_other_stem, has_gaps

    return sorted(series.values(), key=doubts)


def missing_siblings(files: Collection[str]) -> list[str]:
    """Files that a name such as model-00002-of-00003 implies, and that are not among `files`."""
    implied = set()
    for name in files:
        if match := _NUMBERED.fullmatch(name):
            digits = len(match["number"])
            count = min(int(match["count"]), _MAX_SIBLINGS)
            for number in range(1, count + 1):
                implied.add(f"{match['stem']}-{number:0{digits}}-of-{match['count']}{match['suffix']}")
    return sorted(implied.difference(files))


def missing_indexed(folder: Path, names: Collection[str], suffix: str) -> list[str]:
    """Files that the index for this kind of weight file lists, and that are not among `names`."""
    return sorted(_indexed_files(folder, suffix).difference(names))


def _index_name(suffix: str) -> str:
    return f"{_WEIGHT_STEMS[suffix]}{suffix}.index.json"


def _indexed_files(folder: Path, suffix: str) -> set[str]:
    """An index that is absent or damaged lists nothing."""
    try:
        weight_map = read_json(folder / _index_name(suffix)).get("weight_map")
    except CheckpointError:
        return set()
    if not isinstance(weight_map, dict):
        return set()
    return {str(name) for name in weight_map.values()}


def has_usual_weights(names: Collection[str]) -> bool:
    """Whether these are the files of a checkpoint as transformers writes it."""
    has_weights = any(_may_hold_weights(name, suffix) for name in names for suffix in _WEIGHT_STEMS)
    return has_weights and "config.json" in names


def serves_gguf(names: Collection[str]) -> bool:
    """Whether GGUF files are served if the operator does not ask for one."""
    return any(map(is_gguf, names)) and not has_usual_weights(names)


def is_servable(folder: Path) -> bool:
    """Whether a download has brought all that a start cannot do without. Optional files may still be missing."""
    names = names_in(folder)
    if not tokenizer_files(names):
        return False
    config = read_json(folder / "config.json", required=False)
    if config.get("model_type") in _NEED_A_PROCESSOR and set(PROCESSORS).isdisjoint(names):
        return False
    return any(_is_whole(folder, names, files) for files in weight_sets(folder, names))


def _is_whole(folder: Path, names: Collection[str], files: list[str]) -> bool:
    if missing_siblings(files) or missing_indexed(folder, names, Path(files[0]).suffix):
        return False
    return all((folder / name).stat().st_size > 0 for name in files)


def has_usual_small_files(folder: Path) -> bool:
    """Whether the optional files that most models have are there: for end tokens, chats and any images."""
    names = names_in(folder)
    if "generation_config.json" not in names or "tokenizer_config.json" not in names:
        return False
    config = read_json(folder / "config.json", required=False)
    if "vision_config" in config and "llm_config" not in config and set(PROCESSORS).isdisjoint(names):
        return False
    if any(name in names for name in _TEMPLATES):
        return True
    return bool(read_json(folder / "tokenizer_config.json").get("chat_template"))


def refuse_other_kinds(folder: Path, names: Collection[str]) -> None:
    """Raises if the names alone show that this is no checkpoint that can be served."""
    has_weights = bool(weight_sets(folder, names))
    if has_weights and "config.json" in names:
        return
    if "adapter_config.json" in names:
        raise CheckpointError(
            f"{folder} holds only an adapter (LoRA); serve its base model, and name it in model.adapters"
        )
    supported = "config.json with safetensors or PyTorch .bin weights, or GGUF, is supported"
    if not has_weights:
        for suffix, kind in _UNSUPPORTED_WEIGHTS.items():
            if any(name.endswith(suffix) for name in names):
                raise CheckpointError(f"{folder} holds {kind} weights; only {supported}")
    if "config.json" not in names:
        raise CheckpointError(f"{folder} has no config.json; give the folder that holds it and the weights")
    absent = [name for suffix in _WEIGHT_STEMS for name in missing_indexed(folder, names, suffix)]
    if absent:
        raise CheckpointError(f"{folder} has no weight files: {', '.join(absent)} are missing")
    raise CheckpointError(f"{folder} has no weight files; {supported}")
