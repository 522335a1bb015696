"""Reads the chain of modules that sentence-transformers saves beside a model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shard.architecture.pooling import HEAD_ACTIVATIONS, MODES, HeadStep
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError

_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_OTHER_KINDS = {
    "SparseEncoder": "gives sparse vectors",
    "MultiVectorEncoder": "gives a vector for each token (late interaction)",
    "ColBERT": "gives a vector for each token (late interaction)",
}
_KINDS_BY_MODULE = {"SpladePooling": "SparseEncoder", "MLMTransformer": "SparseEncoder", "pylate": "ColBERT"}
_POOLED = ("sentence_embedding", "scores")  # the library's names for an input's one vector
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUPPORTED = "a Transformer, then Pooling or LogitScore, then any of Dense, LayerNorm and Normalize"


@dataclass
class Modules:
    is_cross_encoder: bool
    modes: tuple[str, ...] = ()  # empty without a Pooling module
    score_tokens: tuple[int, ...] = ()  # of a LogitScore module
    steps: list[HeadStep] = field(default_factory=list)


def read_transformer_settings(folder: Path) -> dict[str, Any]:
    """Of the first module. Early versions of the library named the file after the model's family."""
    path = folder / "sentence_bert_config.json"
    if not path.exists():
        path = min(folder.glob("sentence_*_config.json"), default=path)
    return read_json(path, required=False)


def read_modules(folder: Path) -> Modules:
    kind = read_json(folder / "config_sentence_transformers.json", required=False).get("model_type")
    entries = _read_entries(folder / "modules.json")
    parts = {part for module_type, _ in entries for part in module_type.split(".")}
    kind = next((each for part, each in _KINDS_BY_MODULE.items() if part in parts), kind)
    if reason := _OTHER_KINDS.get(str(kind)):
        raise CheckpointError(f"{folder} {reason}; only models with one dense vector or one score can be served")

    modules = Modules(is_cross_encoder=kind == "CrossEncoder")
    for index, (module_type, path) in enumerate(entries):
        if not module_type.startswith("sentence_transformers."):
            raise CheckpointError(f"modules.json names {module_type}, and no code from a checkpoint is run")
        name = module_type.rpartition(".")[2]
        if index == 0 and name == "Transformer":
            if path:
                raise CheckpointError(f"modules.json has the model in {path}; save it again with a newer library")
        elif index == 0 or not _add_module(modules, name, folder / path):
            raise CheckpointError(f"modules.json has a {name} in place {index + 1}; what can be served is {_SUPPORTED}")
    return modules


def _read_entries(path: Path) -> list[tuple[str, str]]:
    """The type and the folder of each module."""
    try:
        entries = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(path.read_bytes())]
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError):
        entries = []
    if not entries:
        raise CheckpointError(f"{path} should hold a list of modules, each with its type and its path")
    if any(Path(folder).is_absolute() or ".." in Path(folder).parts for _, folder in entries):
        raise CheckpointError(f"{path} names a folder outside the checkpoint")
    return entries


def _add_module(modules: Modules, name: str, folder: Path) -> bool:
    """Returns whether such a module can stand here."""
    if name == "Dropout":
        return True
    is_pooled = bool(modules.modes or modules.score_tokens)
    if name not in (("Dense", "LayerNorm", "Normalize") if is_pooled else ("Pooling", "LogitScore")):
        return False
    path = folder / "config.json"
    config = read_json(path, required=name != "Normalize")
    if is_pooled and config.get("module_input_name", _POOLED[0]) not in _POOLED:
        raise CheckpointError(f"{path} works on {config['module_input_name']}, and not on the pooled vector")
    if name == "Pooling":
        modules.modes = _read_modes(config, path)
    elif name == "LogitScore":
        keys = ["true_token_id"] if config.get("false_token_id") is None else ["true_token_id", "false_token_id"]
        modules.score_tokens = tuple(_whole_number(config, key, path) for key in keys)
    elif name == "Dense":
        modules.steps.append(_read_dense(config, path))
    elif name == "LayerNorm":
        width = _whole_number(config, "dimension", path)
        modules.steps.append(HeadStep("layer_norm", width, width, "norm", _weight_file(folder)))
    else:
        modules.steps.append(HeadStep("normalize"))
    return True


def _read_modes(config: Mapping[str, Any], path: Path) -> tuple[str, ...]:
    flagged = [mode for flag, mode in zip(_FLAGS, MODES, strict=True) if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not all(mode in MODES for mode in modes):
        raise CheckpointError(f"{path} has pooling_mode = {json.dumps(named)}; the modes are {', '.join(MODES)}")
    return modes


def _read_dense(config: Mapping[str, Any], path: Path) -> HeadStep:
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = function.rpartition(".")[2]
    if not function.startswith("torch.") or activation not in HEAD_ACTIVATIONS:
        raise CheckpointError(f"{path} has the activation {function}; these work: {', '.join(HEAD_ACTIVATIONS)}")
    return HeadStep(
        "dense",
        inputs=_whole_number(config, "in_features", path),
        outputs=_whole_number(config, "out_features", path),
        module="linear",
        file=_weight_file(path.parent),
        bias=bool(config.get("bias", True)),
        activation=activation,
        adds_input=bool(config.get("use_residual")),
    )


def _whole_number(config: Mapping[str, Any], key: str, path: Path) -> int:
    value = config.get(key)
    if type(value) is not int or value < 0:
        raise CheckpointError(f"{path} has {key} = {json.dumps(value)}, which should be a whole number")
    return value


def _weight_file(folder: Path) -> str:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return str(folder / name)
    raise CheckpointError(f"{folder / _WEIGHT_FILES[0]} is missing")
