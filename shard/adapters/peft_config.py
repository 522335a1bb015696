"""Reads PEFT's adapter_config.json: the rank and the scale of each module, or why the adapter cannot be served."""

import json
import math
import re
from pathlib import Path
from typing import Any

from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"
MERGE_IT = "merge it into its base model with PEFT's merge_and_unload(), and serve the result as a model"
_SERVE_WITH_PEFT = "run it with PEFT in a server of its own, as a worker"

# Each changes what the adapter computes, whenever it is set.
_LACKING = {
    "use_dora": ("DoRA", MERGE_IT),
    "modules_to_save": ("whole modules of its own", MERGE_IT),
    "trainable_token_indices": ("token embeddings of its own", MERGE_IT),
    "lora_bias": ("a bias in its terms", MERGE_IT),
    "target_parameters": ("terms for parameters, such as those of experts", MERGE_IT),
    "kasa_config": ("KaSA", MERGE_IT),
    "use_bdlora": ("BD-LoRA", MERGE_IT),
    "use_qalora": ("QA-LoRA", _SERVE_WITH_PEFT),
    "alora_invocation_tokens": ("activated LoRA (aLoRA)", _SERVE_WITH_PEFT),
    "arrow_config": ("Arrow routing", _SERVE_WITH_PEFT),
    "layer_replication": ("repeated layers", _SERVE_WITH_PEFT),
}
# The other ways to start training, such as PiSSA, OLoRA, CorDA and LoftQ, change the base model's weights.
_HARMLESS_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class PeftConfig:
    """Its methods take a module's name in the model that PEFT had wrapped."""

    def __init__(self, folder: Path) -> None:
        values = read_json(folder / CONFIG_FILE)
        _refuse_features(values)
        self._ranks = _ByModule(values, "r", _DEFAULT_RANK, "rank_pattern")
        self._alphas = _ByModule(values, "lora_alpha", _DEFAULT_ALPHA, "alpha_pattern")
        self._is_rank_stabilized = bool(values.get("use_rslora"))

    def rank(self, module: str) -> float:
        return self._ranks.of(module)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return self._alphas.of(module) / (math.sqrt(rank) if self._is_rank_stabilized else rank)


class _ByModule:
    """A number with exceptions, of which the first holds whose pattern matches the end of the module's name."""

    def __init__(self, values: dict[str, Any], key: str, default: float, patterns_key: str) -> None:
        self._usual = _number(key, values.get(key, default))
        patterns = values.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise CheckpointError(f"{CONFIG_FILE} has a {patterns_key} that is not an object")
        try:
            self._exceptions = [
                (re.compile(rf"(.*\.)?({pattern})$"), _number(patterns_key, value))
                for pattern, value in patterns.items()
            ]
        except re.error as error:
            raise CheckpointError(f"{CONFIG_FILE} has a wrong regular expression in {patterns_key}: {error}") from None

    def of(self, module: str) -> float:
        return next((value for pattern, value in self._exceptions if pattern.match(module)), self._usual)


def _number(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:  # written so that a NaN fails too
        raise CheckpointError(f"{CONFIG_FILE} has {json.dumps(value)} in {key}, which should be a number")
    return float(value)


def _refuse_features(values: dict[str, Any]) -> None:
    kind = values.get("peft_type")
    if kind != "LORA":
        raise CheckpointError(
            f"it has peft_type = {json.dumps(kind)}, and only LORA is supported; if its method allows, {MERGE_IT}"
        )
    problems = [
        f"it uses {feature} ({key}), which is not supported; {advice}"
        for key, (feature, advice) in _LACKING.items()
        if values.get(key)
    ]
    start = values.get("init_lora_weights", True)
    if start is not None and str(start).lower() not in _HARMLESS_STARTS:
        problems.append(
            f"it was trained on base weights that init_lora_weights = {json.dumps(start)} had changed; {MERGE_IT}"
        )
    if problems:
        raise CheckpointError(*problems)
