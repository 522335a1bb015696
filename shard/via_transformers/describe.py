"""Reads config.json on standard input, and prints as JSON what preflight needs to know. No weight is touched.

launcher.preflight.model.via_transformers runs this as a process, and reads its answer.
"""

import json
import re
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from shard.via_transformers.architecture import UnsupportedError, find_class


def describe(config_json: dict[str, Any]) -> dict[str, Any]:
    config, model_class = find_class(config_json)
    with torch.device("meta"):
        model = model_class._from_config(config)
    required = _required_tensors(model)
    if any(name.endswith(".sinks") for name in required):
        raise UnsupportedError("its attention has learned sinks, which our kernels lack")
    tied = model.all_tied_weights_keys  # from each tied tensor to the one whose values it has
    in_memory = {name: tensor for name, tensor in required.items() if name not in tied}
    as_saved = revert_weight_conversion(model, dict(in_memory))
    return {
        "sizes": _sizes(config.get_text_config(), model),
        "layouts": [_shapes(as_saved), _shapes(in_memory)],
        "aliases": {source: name for name, source in tied.items()},
        "base_prefix": f"{model.base_model_prefix}.",
    }


def _required_tensors(model: Any) -> dict[str, Tensor]:
    optional = model._keys_to_ignore_on_load_missing or ()
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if tensor.is_floating_point() and not any(re.search(pattern, name) for pattern in optional)
    }


def _shapes(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _sizes(config: Any, model: Any) -> dict[str, Any]:
    """For planning memory. A shard learns the true shape of each layer's attention by running it."""
    heads = config.num_attention_heads
    if latent_head_dim := getattr(config, "qk_head_dim", None):  # latent attention is cached expanded
        kv_heads = heads
        head_dim = latent_head_dim
    else:
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    mlp_size = getattr(config, "intermediate_size", None)
    return {
        "vocab_size": len(model.get_input_embeddings().weight),
        "hidden_size": config.hidden_size,
        "mlp_size": mlp_size if isinstance(mlp_size, int) else 4 * config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "max_positions": _max_positions(config),
        "attention_softcap": getattr(config, "attn_logit_softcapping", None) or 0.0,
        "float16_safe": "gemma" not in config.model_type,
    }


def _max_positions(config: Any) -> Any:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"):
        # Past its original length, longrope would switch its factors for every sequence in the batch.
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings


def main() -> None:
    try:
        answer = describe(json.load(sys.stdin))
    except UnsupportedError as error:
        answer = {"problem": str(error)}
    except Exception as error:  # any of hundreds of architectures, on any config
        answer = {"problem": f"transformers cannot build it from this config.json ({type(error).__name__}: {error})"}
    print(f"\n{json.dumps(answer)}")  # on a line of its own, whatever a library has printed


if __name__ == "__main__":
    main()
