"""Like describe.py, for a model that embeds or reranks. Its question has `config` and `output`."""

from typing import Any

from shard.via_transformers.architecture import max_positions
from shard.via_transformers.encoder import find_encoder, layouts_of
from shard.via_transformers.scripts.answer import answer_with

_OVERFLOWING_FLOAT16 = ("gemma", "t5")
_LONGEST_WITHOUT_A_LIMIT = 8192  # for relative positions, as in T5, if the tokenizer names no limit either
_COPIES_OF_THE_SCORES = 3  # eager attention holds them with their bias and their softmax
_LONGEST_PLANNED = 512  # where the positions do not run out, this is the usual limit of the tokenizer


def describe(question: dict[str, Any]) -> dict[str, Any]:
    output = question["output"]
    model = find_encoder(question["config"], output).build_without_weights()
    config = model.config.get_text_config()
    vocab_size, embedding_size = model.get_input_embeddings().weight.shape
    hidden_size = getattr(config, "hidden_size", embedding_size)
    mlp_size = getattr(config, "intermediate_size", None) or getattr(config, "d_ff", None)
    has_limit = getattr(config, "max_position_embeddings", -1) > 0
    positions = max_positions(model) if has_limit else _LONGEST_WITHOUT_A_LIMIT
    holds_scores = not model._supports_sdpa or not has_limit
    keys = positions if has_limit else _LONGEST_PLANNED
    # Without the scores, there is still a mask.
    scores_per_key = _COPIES_OF_THE_SCORES * getattr(config, "num_attention_heads", 1) if holds_scores else 1
    return {
        "layouts": vars(layouts_of(model, output)),
        "tied": list(model.all_tied_weights_keys),
        "vocab_size": vocab_size,
        "max_positions": positions,
        "hidden_size": hidden_size,
        "mlp_size": mlp_size if isinstance(mlp_size, int) else 4 * hidden_size,
        "float16_safe": not any(name in config.model_type for name in _OVERFLOWING_FLOAT16),
        "scores_per_token": keys * scores_per_key,
    }


if __name__ == "__main__":
    answer_with(describe)
