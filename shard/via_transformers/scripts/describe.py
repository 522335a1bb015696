"""Reads config.json on standard input, and prints as JSON what preflight needs to know. No weight is touched.

launcher.preflight.model.via_transformers runs this as a process, and reads its answer.
"""

from typing import Any

from shard.architecture.cache import KvCacheSpec, StateSpec
from shard.via_transformers.architecture import find_architecture
from shard.via_transformers.own_cache import SCORES_PER_TOKEN
from shard.via_transformers.saved_names import find_layouts
from shard.via_transformers.scripts.answer import answer_with
from shard.via_transformers.survey import survey

_OVERFLOWING_FLOAT16 = ("gemma", "rwkv")


def describe(config_json: dict[str, Any]) -> dict[str, Any]:
    architecture = find_architecture(config_json)
    model = architecture.build_without_weights()
    layouts = find_layouts(model)
    config = model.config.get_text_config()
    hidden_size = model.get_input_embeddings().weight.shape[-1]
    mlp_size = vars(config).get("intermediate_size")
    found = survey(model)
    return {
        "layouts": vars(layouts),
        "tied": list(model.all_tied_weights_keys),
        "has_other_inputs": architecture.has_other_inputs,
        "vocab_size": found.vocab_size,
        "max_positions": found.max_positions,
        "hidden_size": hidden_size,
        "mlp_size": mlp_size if isinstance(mlp_size, int) else 4 * hidden_size,
        "float16_safe": not any(name in config.model_type for name in _OVERFLOWING_FLOAT16),
        "attentions": [
            {"heads": each.heads, "kv_heads": each.kv_heads, "head_dim": each.head_dim, "softcap": each.softcap}
            for each in found.attentions
        ],
        "obstacle": found.obstacle,
        "own_keys": [vars(each) for each in found.own_caches if isinstance(each, KvCacheSpec)],
        "own_states": [vars(each) for each in found.own_caches if isinstance(each, StateSpec)],
        "scores_per_token": SCORES_PER_TOKEN,
    }


def main() -> None:
    answer_with(describe)


if __name__ == "__main__":
    main()
