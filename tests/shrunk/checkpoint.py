"""From a config to a tiny checkpoint of the same structure and quantisation, and to its twin in transformers."""

import json

import torch
from safetensors.torch import save_file

from tests.shrunk import layers, quantisation, sizes, sources, weights
from tests.support import checkpoints


def shrink(config, side_file):
    """The new contents of both files."""
    narrow = sizes.shrink(config)
    kept = layers.choose(narrow)
    return layers.keep(narrow, kept), layers.renumber_modules(side_file, kept)


def write(config, side_file, folder):
    """Takes what `shrink` gave. Returns transformers' model in float32, with the weights that the files stand for."""
    resolved = sources.resolve(config)
    tensors = weights.random_tensors(config)
    method = quantisation.read_method(config, side_file)
    stored, twin = quantisation.pack(tensors, method, resolved.get_text_config().hidden_size)
    if method.label != "none" and stored.keys() == tensors.keys():
        raise sources.Unusable(f"its settings for {method.label} apply to no module")
    stored |= weights.drafter_tensors(config, tensors)

    folder.mkdir(parents=True, exist_ok=True)
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in stored.items()}
    save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if side_file:
        (folder / sources.SIDE_FILE).write_text(json.dumps(side_file, indent=2))
    checkpoints.write_tokenizer(folder)
    return _load(config, twin)


def _load(config, tensors):
    model, report = sources.model_class(config).from_pretrained(
        None,
        config=sources.resolve(config),
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    for problem, names in report.items():
        if names:
            raise sources.Unusable(f"transformers finds {problem} in the twin, such as {min(names)}")
    return model
