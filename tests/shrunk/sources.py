"""The configs in a folder, and the classes that transformers has for each."""

import json
from dataclasses import dataclass
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

SIDE_FILE = "hf_quant_config.json"
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_POOLING = ("Model", "ForMaskedLM", "ForSequenceClassification")


class Unusable(Exception):
    """No checkpoint can be made of this config. The message says why."""


class Unknown(Unusable):
    pass


class NotGenerating(Unusable):
    pass


@dataclass(frozen=True)
class Source:
    name: str
    config_file: Path
    side_file: Path  # ModelOpt's settings, which need not exist

    def read(self):
        """The contents of both files."""
        return _read(self.config_file), _read(self.side_file) if self.side_file.exists() else None


def find(folder):
    sources = []
    for path in sorted(folder.iterdir()):
        if (path / "config.json").is_file():
            sources.append(Source(path.name, path / "config.json", path / SIDE_FILE))
        elif path.suffix == ".json" and not path.name.endswith(SIDE_FILE):
            side_file = folder / (SIDE_FILE if path.name == "config.json" else f"{path.stem}.{SIDE_FILE}")
            sources.append(Source(path.stem, path, side_file))
    return sources


def _read(path):
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise Unusable(f"{path.name} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise Unusable(f"{path.name} holds no JSON object")
    return content


def model_class(config):
    """`architectures` goes first, since Kimi K2 is a DeepSeek V3 under a `model_type` of its own."""
    model_type = config.get("model_type")
    architecture = (config.get("architectures") or [""])[0]
    found = getattr(transformers, architecture, None)
    if found is None and model_type not in transformers.CONFIG_MAPPING:
        raise Unknown(f"neither the model type {model_type!r} nor the architecture {architecture!r}")
    if found is None and (not architecture or architecture.endswith(_GENERATING)):
        names = (
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        )
        found = getattr(transformers, names.get(model_type, ""), None)
    is_pooled = found is not None and architecture.endswith(_POOLING) and found.main_input_name == "input_ids"
    if found is None or not (found.can_generate() or is_pooled):
        raise NotGenerating(architecture or model_type)
    return found


def resolve(config):
    """transformers' view of it, with every default filled in, and without quantisation."""
    config = json.loads(json.dumps(config), object_hook=_special_float)
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
    config_class = model_class(config).config_class
    config.pop("model_type", None)
    return config_class.from_dict(config, attn_implementation="eager")


def _special_float(values):
    """transformers writes infinity as an object, which it decodes only when it reads a file."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values
