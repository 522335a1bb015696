"""Finds the class with which transformers generates text for a config, and reads the config's limits."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import transformers

from shard_proto.causes import Cause
from shard_proto.child import EXIT_CONFIG, Fault

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_LENGTH_WITHOUT_A_LIMIT = 1 << 17  # for a model whose positions do not run out, such as a recurrent one
_SECTIONS_OF_OTHER_INPUTS = ("vision_config", "audio_config", "vq_config")


class UnsupportedError(Exception):
    """Its text says why, as the rest of a sentence about the model."""


class EncoderError(UnsupportedError):
    """The model cannot generate, but it may embed."""


def unsupported(reason: str) -> Fault:
    """For what only a shard can find out."""
    return Fault(Cause.UNSUPPORTED_MODEL, reason, EXIT_CONFIG)


class Architecture(NamedTuple):
    config: Any
    model_class: Any
    has_other_inputs: bool  # whether the checkpoint could take images or sound too

    def build_without_weights(self) -> Any:
        """On the meta device."""
        with torch.device("meta"):
            model = self.model_class._from_config(
                copy.deepcopy(self.config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        return model.eval()


def read_config(config_json: Mapping[str, Any]) -> Any:
    """The config's class is transformers' own, like the model's: a checkpoint's code is never run."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model_type = config_json["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} does not know it, and no code from a checkpoint is run"
        )
    config_class: Any = transformers.CONFIG_MAPPING[model_type]
    # transformers saves infinity as an object, since JSON has no word for it.
    return config_class.from_dict(config_class._decode_special_floats(_without_quantisation(config_json)))


def find_architecture(config_json: Mapping[str, Any]) -> Architecture:
    model_type = config_json["model_type"]
    config = read_config(config_json)
    if model_type == "rwkv":
        config.rescale_every = 0  # it would divide weights in their read-only files, and only float16 needs that
    has_other_inputs = any(getattr(config, section, None) for section in _SECTIONS_OF_OTHER_INPUTS)
    if model_type == "gemma3n":  # its tower cannot even be built without timm
        config = config.get_text_config()
    model_class = _generating_class(config)
    if model_class.config_class is config.sub_configs.get("text_config"):  # the class is the language model alone
        config = config.get_text_config()
    return Architecture(config, model_class, has_other_inputs)


def _without_quantisation(section: Mapping[str, Any]) -> dict[str, Any]:
    """transformers gets decoded weights, and must not bring in a quantiser."""
    return {
        key: _without_quantisation(value) if isinstance(value, Mapping) else copy.deepcopy(value)
        for key, value in section.items()
        if key not in ("quantization_config", "compression_config")
    }


def _generating_class(config: Any) -> Any:
    kind = type(config)
    if config.is_encoder_decoder or getattr(config.get_text_config(), "is_encoder_decoder", False):
        raise UnsupportedError("it is an encoder-decoder, and not a decoder-only causal language model")
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        raise EncoderError("it is an encoder, and not a decoder-only causal language model")
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if kind in classes:
            return classes[kind]
    raise UnsupportedError("transformers has no class that generates text with it")


def max_positions(model: Any) -> int:
    config = model.config.get_text_config()
    given = [getattr(config, key, None) for key in _LENGTH_KEYS]
    limit = next((each for each in given if isinstance(each, int) and each > 0), _LENGTH_WITHOUT_A_LIMIT)
    limit -= first_position(model)
    # Past its original length, longrope changes its factors, and every key that is cached by then is stale.
    switches = [
        rope.get("original_max_position_embeddings") or limit
        for rope in _ropes(getattr(config, "rope_parameters", None) or {})
        if rope.get("rope_type") == "longrope"
    ]
    return min([limit, *switches])


def first_position(model: Any) -> int:
    """RoBERTa's positions start after the id of its padding."""
    for module in model.modules():
        if hasattr(module, "create_position_ids_from_input_ids") or _has_padded_positions(module):
            return int(getattr(module, "padding_idx", None) or 0) + 1
    return 0


def _has_padded_positions(module: torch.nn.Module) -> bool:
    """As MPNet's embeddings do, which count like RoBERTa's."""
    return getattr(getattr(module, "position_embeddings", None), "padding_idx", None) is not None


def _ropes(parameters: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """There is one for the model, or one for each kind of layer."""
    yield parameters
    yield from (each for each in parameters.values() if isinstance(each, Mapping))


def layers_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, torch.nn.ModuleList):
        yield from module.children()
        return
    for child in module.children():
        yield from layers_of(child)
