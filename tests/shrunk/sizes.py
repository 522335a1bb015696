"""Shrinks the sizes in a config, by rules on its keys. Every key keeps its spelling.

A key that is missing is added only where transformers' default would be too large. The widths of heads stay as they
are wherever the config states them, and so does all that depends on them, such as the sections of M-RoPE.
"""

import copy
import math
import re

import transformers

from tests.shrunk import sources
from tests.support.checkpoints import VOCAB

FIRST_PLAIN_TOKEN = 32  # the special ones are below it
CONTEXT = 512
_ORIGINAL_CONTEXT = 64

# Widths are whole blocks of FP8, and differ so that a mix-up shows.
_HIDDEN = 384
_CEILINGS = {
    "vocab_size": VOCAB,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 64,
    **dict.fromkeys(("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner"), 512),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size"), 640),
    **dict.fromkeys(("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"), 128),
    "shared_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "moe_shared_expert_intermediate_size": 256,
    "moe_latent_size": 128,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
    "o_lora_rank": 128,
    "o_groups": 2,
    # With few heads, the ReLU of an indexer gives many tokens a score of exactly 0, and its choice is then arbitrary.
    "index_n_heads": 32,
    **dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"), 3),
    **dict.fromkeys(("moe_topk", "moe_k"), 3),
    # The prompts go well past these.
    **dict.fromkeys(("sliding_window", "sliding_window_size", "window_size"), 24),
    "attention_chunk_size": 40,
    "index_topk": 20,
    "floor_scale": 48,
    "chunk_size": 16,
    "mamba_chunk_size": 16,
}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ATTENTION_HEADS = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads", "num_kv_heads")
_OTHER_HEADS = (("linear_num_value_heads", "linear_num_key_heads"), ("mamba_num_heads", "n_groups"))
_MAMBA_HEADS = (("mamba_n_heads", "mamba_d_head", "mamba_expand"), ("num_heads", "head_dim", "expand"))
_TOKEN_KEY = re.compile(r"_token_(id|ids|index)$")


class Section:
    """A part of config.json, which falls back on the defaults of its class in transformers."""

    def __init__(self, values, resolved=None):
        self.values = values
        self._class = type(resolved)

    def _spelling(self, key):
        return key if key in self.values else getattr(self._class, "attribute_map", {}).get(key, key)

    def __getitem__(self, key):
        """0 unless it is a size. A default that is worked out from other sizes is none, and so it follows them."""
        key = self._spelling(key)
        value = self.values.get(key, getattr(self._class, key, None))
        return value if type(value) is int and value > 0 else 0

    def __setitem__(self, key, value):
        if self[key] and self[key] != value:
            self.values[self._spelling(key)] = value

    def limit(self, key, ceiling):
        if isinstance(by_layer := self.values.get(key), list):
            self.values[key] = [each and min(each, ceiling) for each in by_layer]
        else:
            self[key] = min(self[key], ceiling)


def parts(config, resolved):
    """The language model's section of `config`, and those of the towers."""
    text_config = resolved.get_text_config()
    text = Section(config, text_config)  # unless it has a section of its own
    towers = []
    for key, part in vars(resolved).items():
        if part is text_config and isinstance(config.get(key), dict):
            text = Section(config[key], part)
        elif part is not text_config and isinstance(part, transformers.PreTrainedConfig):
            config[key] = config.get(key) or {}
            towers.append(Section(config[key], part))
    return text, towers


def shrink(original):
    """All but the number of the language model's layers."""
    config = copy.deepcopy(original)
    resolved = sources.resolve(original)
    text, towers = parts(config, resolved)
    hidden = text["hidden_size"]
    _shrink_text(text, has_towers=bool(towers))
    top = Section(config, resolved)
    for tower in towers:
        _shrink_tower(tower, top, {hidden: text["hidden_size"]})
    _renumber_tokens([top, text], [resolved, resolved.get_text_config()])
    return config


def _shrink_text(text, has_towers):
    overrides = [Section(each) for each in (text.values.get("per_layer_config") or {}).values()]
    hidden = text["hidden_size"]
    heads = text["num_attention_heads"]
    _shrink_heads([text, *overrides], _ATTENTION_HEADS)
    for keys in _OTHER_HEADS:
        if text[keys[0]]:
            _shrink_heads([text], keys)

    if heads and not (text["head_dim"] or text["kv_lora_rank"]):
        width = _shrink_implied_head(text, hidden // heads, has_towers)
        text["hidden_size"] = text["num_attention_heads"] * width
    else:
        text.limit("hidden_size", _HIDDEN)
    for count, width, expansion in _MAMBA_HEADS:
        if text[count] and text[count] * text[width] == text[expansion] * hidden:
            text[count] = text[expansion] * text["hidden_size"] // text[width]
            text.limit("n_groups", 2)
            text.limit("mamba_n_groups", 2)

    for section in (text, *overrides):
        for key, ceiling in _CEILINGS.items():
            section.limit(key, ceiling)
    _shrink_experts(text)
    _shrink_context(text)


def _shrink_heads(sections, keys):
    """Keeps their ratios, and two of the fewest, so that ranks can share them out. One KV head stays one."""
    counts = [section[key] for section in sections for key in keys if section[key]]
    if max(counts, default=0) <= 8:
        return
    divisor = math.gcd(*(count for count in counts if count > 1))
    least = 4 if divisor == max(counts) else min(2, divisor)
    for section in sections:
        changed = {key: section[key] // divisor * least for key in keys if section[key] > 1}
        for key, count in changed.items():
            section[key] = count


def _shrink_implied_head(text, width, has_towers):
    """A head whose width follows from the model's is halved, since the model would otherwise stay wide."""
    may_have_default_sections = has_towers and not any("mrope_section" in rope for rope in _ropes(text))
    if width % 128 or may_have_default_sections:
        return width
    text["rotary_dim"] //= 2
    for rope in _ropes(text):
        if sections := rope.get("mrope_section"):
            rest = [each // 2 for each in sections[1:]]
            rope["mrope_section"] = [sum(sections) // 2 - sum(rest), *rest]
        for key in rope.keys() & {"short_factor", "long_factor"}:
            rope[key] = rope[key][::2]
    return width // 2


def _ropes(text):
    """There may be one for each kind of layer."""
    ropes = [text.values[key] for key in ("rope_scaling", "rope_parameters") if text.values.get(key)]
    return ropes + [each for rope in ropes for each in rope.values() if isinstance(each, dict)]


def _shrink_experts(text):
    groups = text["n_group"]
    if groups > 4:
        text["topk_group"] = max(1, text["topk_group"] * 4 // groups)
        text["n_group"] = 4
    for key in _EXPERTS:
        text.limit(key, max(8, 4 * text["n_group"]))


def _shrink_context(text):
    """Some kinds of RoPE take their factor from the ratio of the two lengths, so that is kept where it can be."""
    context = text["max_position_embeddings"]
    shrunk = CONTEXT
    for section in (text, *map(Section, _ropes(text))):
        for key in ("original_max_position_embeddings", "initial_context_length"):
            if _ORIGINAL_CONTEXT < section[key] < context:
                shrunk = max(shrunk, context * _ORIGINAL_CONTEXT // section[key])
                section[key] = _ORIGINAL_CONTEXT
    text.limit("original_max_position_embeddings", shrunk)
    text.limit("max_position_embeddings", shrunk)


def _shrink_tower(tower, top, new_widths):
    """`new_widths` has the language model's width, before and after."""
    outputs = ["out_hidden_size", "text_hidden_size", "mm_hidden_size"]
    width_key = "hidden_size"
    if tower["embed_dim"]:  # Qwen2-VL, whose `hidden_size` is the language model's
        outputs.append(width_key)
        width_key = "embed_dim"
    for prefix in ("", "vt_"):
        hidden = tower[prefix + width_key]
        heads = tower[f"{prefix}num_attention_heads"] or tower["num_heads"]
        if not (hidden and heads):
            continue
        new_widths = {**new_widths, hidden: hidden // heads * 2}
        ratio, remainder = divmod(tower[f"{prefix}intermediate_size"], hidden)
        tower[f"{prefix}intermediate_size"] = 256 if remainder else ratio * new_widths[hidden]
        tower[prefix + width_key] = new_widths[hidden]
        for key in ("num_attention_heads", "num_key_value_heads", "num_heads"):
            tower.limit(prefix + key, 2)
    for key in outputs:
        tower[key] = new_widths.get(tower[key], tower[key])
    top["projection_hidden_size"] = new_widths.get(top["projection_hidden_size"], top["projection_hidden_size"])
    for key in ("projector_input_dim", "projector_output_dim", "vision_output_dim", "output_proj_dims"):
        tower.limit(key, 128)

    depth = 2
    for key, blocks in tower.values.items():
        if key.endswith("_indexes") and blocks:
            tower.values[key] = list(range(1, len(blocks) + 1))
            depth = max(depth, len(blocks) + 1)
    for key in ("depth", "num_hidden_layers", "vt_num_hidden_layers"):
        tower.limit(key, depth)


def _renumber_tokens(sections, resolved_configs):
    """Equal ids stay equal, and others distinct. An id that only transformers' defaults give is written out."""
    numbers = {token: token for token in (None, -1, 0, 1, 2)}

    def renumbered(token):
        if isinstance(token, list):
            return list(map(renumbered, token))
        return numbers.setdefault(token, max(numbers.values(), key=lambda number: number or 0) + 1)

    changes = []
    for section, resolved in zip(sections, resolved_configs, strict=True):
        defaults = {key: value for key, value in vars(resolved).items() if type(value) is int and value > 2}
        tokens = {key: value for key, value in (defaults | section.values).items() if _TOKEN_KEY.search(key)}
        changes.append({key: renumbered(value) for key, value in tokens.items()})
    for section, changed in zip(sections, changes, strict=True):
        section.values.update(changed)
