"""Reads config.json on standard input, and prints as JSON what preflight needs to know. No weight is touched."""

import json
import re
import sys
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from shard.via_transformers.architecture import UnsupportedError, find_class


def describe(settings: dict[str, Any]) -> dict[str, Any]:
    config, model_class = find_class(settings)
    with torch.device("meta"):
        model = model_class._from_config(config)
    optional = model._keys_to_ignore_on_load_missing or ()
    state = {
        name: tensor
        for name, tensor in model.state_dict().items()
        if tensor.is_floating_point() and not any(re.search(pattern, name) for pattern in optional)
    }
    if any(name.endswith(".sinks") for name in state):
        raise UnsupportedError("its attention has learned sinks, which our kernels lack")
    tied = model.all_tied_weights_keys
    state = {name: tensor for name, tensor in state.items() if name not in tied}
    return {
        "sizes": _sizes(config.get_text_config(), model),
        "layouts": [
            {name: list(tensor.shape) for name, tensor in each.items()}
            for each in (revert_weight_conversion(model, dict(state)), state)
        ],
        "aliases": {source: target for target, source in tied.items()},
        "base": f"{model.base_model_prefix}.",
    }


def _sizes(text: Any, model: Any) -> dict[str, Any]:
    """For planning memory. A shard learns the true shape of each layer's attention by running it."""
    heads, latent = text.num_attention_heads, getattr(text, "qk_head_dim", None)
    mlp = getattr(text, "intermediate_size", None)
    rope = getattr(text, "rope_parameters", None) or {}
    # Past its original length, longrope would switch factors for every sequence in the batch.
    positions = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return {
        "vocab_size": len(model.get_input_embeddings().weight),
        "hidden_size": text.hidden_size,
        "mlp_size": mlp if isinstance(mlp, int) else 4 * text.hidden_size,
        "layers": text.num_hidden_layers,
        "heads": heads,
        "kv_heads": heads if latent else getattr(text, "num_key_value_heads", None) or heads,
        "head_dim": latent or getattr(text, "head_dim", None) or text.hidden_size // heads,
        "max_positions": positions or text.max_position_embeddings,
        "attention_softcap": getattr(text, "attn_logit_softcapping", None) or 0.0,
        "float16_safe": "gemma" not in text.model_type,
    }


def main() -> None:
    try:
        answer = describe(json.load(sys.stdin))
    except UnsupportedError as error:
        answer = {"problem": str(error)}
    except Exception as error:  # any of hundreds of architectures, on any config
        answer = {"problem": f"transformers cannot build it from this config.json ({type(error).__name__}: {error})"}
    print(f"\n{json.dumps(answer)}")


if __name__ == "__main__":
    main()
