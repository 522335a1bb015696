"""Drops most of a language model's layers, and keeps their pattern."""

import copy
import re

import torch

from tests.shrunk import sizes, sources

_FEWEST = 3  # Qwen3-VL adds a tower's outputs after each of three layers
_LAYER_NUMBERS = re.compile(r"(layers|layer_ids|indices|idxs|indexes)$")
_COUNTED_FROM_ONE = ("full_attn_layers", "kda_layers")
_LAYER_IN_NAME = re.compile(r"(?<=layers\.)\d+")
_TOWER = re.compile(r"vis(ion|ual)|audio|mtp")


def skeleton(config):
    """transformers' model, without memory for its weights."""
    with torch.device("meta"):
        return sources.model_class(config)(sources.resolve(config))


def choose(config):
    """The numbers of the layers to keep.

    They are the first ones, so that whatever a model works out from a layer's number still holds. Layers that read
    another's cache are counted from the end, and so they are chosen separately.
    """
    model = skeleton(config)
    text_config = model.config.get_text_config()
    kinds = _kinds(model, text_config)
    first_sharing = len(kinds) - (getattr(text_config, "num_kv_shared_layers", 0) or 0)
    own = range(_whole_pattern(kinds[:first_sharing]))
    sharing = range(first_sharing, first_sharing + _whole_pattern(kinds[first_sharing:]))
    return [*own, *sharing]


def _kinds(model, text_config):
    """Layers are of a kind if they have the same tensors, and the same entry in each of the config's lists."""
    count = text_config.num_hidden_layers
    lists = [each for each in vars(text_config).values() if isinstance(each, list) and len(each) == count]
    lists = [each for each in lists if each != list(range(count))]
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and not _TOWER.search(name)
    ]
    for stack in stacks[:1]:
        lists.append([[(name, each.shape) for name, each in layer.state_dict().items()] for layer in stack])
    return [repr([each[number] for each in lists]) for number in range(count)]


def _whole_pattern(kinds):
    """The length of the shortest start that has every kind, and that ends as the whole does."""
    for count in range(_FEWEST, len(kinds)):
        if set(kinds[:count]) == set(kinds) and kinds[count - 1] == kinds[-1]:
            return count
    return len(kinds)


def keep(original, kept):
    config = copy.deepcopy(original)
    resolved = sources.resolve(original)
    text, _ = sizes.parts(config, resolved)
    count = resolved.get_text_config().num_hidden_layers
    _keep_entries(text.values, kept, count, count + text["num_nextn_predict_layers"])
    if overrides := text.values.get("per_layer_config"):
        by_number = {int(number): each for number, each in overrides.items()}
        text.values["per_layer_config"] = {str(new): by_number[old] for new, old in enumerate(kept) if old in by_number}
    text["num_kv_shared_layers"] = sum(number >= count - text["num_kv_shared_layers"] for number in kept)
    text["num_hidden_layers"] = len(kept)
    if text["max_window_layers"] == count:
        text["max_window_layers"] = len(kept)
    for section in [config] if text.values is config else [config, text.values]:
        if "quantization_config" in section:
            section["quantization_config"] = renumber_modules(section["quantization_config"], kept)
    return config


def _keep_entries(values, kept, count, count_with_drafters):
    for key, value in values.items():
        is_pattern = isinstance(value, str) and key.endswith("pattern")
        if (is_pattern or isinstance(value, list)) and len(value) in (count, count_with_drafters):
            if value == list(range(count)):
                values[key] = list(range(len(kept)))
                continue
            entries = [*(value[number] for number in kept), *value[count:]]
            values[key] = "".join(entries) if is_pattern else entries
        elif isinstance(value, list) and _LAYER_NUMBERS.search(key):
            first = int(key in _COUNTED_FROM_ONE)
            values[key] = [new + first for new, old in enumerate(kept) if old + first in value]
        elif isinstance(value, dict) and key.endswith("attn_config"):
            _keep_entries(value, kept, count, count_with_drafters)


def renumber_modules(settings, kept):
    """In quantisation settings, names of modules follow their layers, and those of dropped layers go."""

    def is_kept(name):
        layer = _LAYER_IN_NAME.search(name) if isinstance(name, str) else None
        return not layer or bool(_TOWER.search(name)) or int(layer[0]) in kept

    if isinstance(settings, dict):
        return {
            renumber_modules(key, kept): renumber_modules(value, kept)
            for key, value in settings.items()
            if is_kept(key)
        }
    if isinstance(settings, list):
        return [renumber_modules(each, kept) for each in settings if is_kept(each)]
    if isinstance(settings, str) and not _TOWER.search(settings):
        return _LAYER_IN_NAME.sub(lambda layer: str(kept.index(int(layer[0]))), settings)
    return settings
