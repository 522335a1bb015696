"""Tiny random checkpoints, written by transformers itself, and the few real ones."""

import functools
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from launcher.config.schema import ModelConfig
from launcher.preflight.model.locate import locate
from shard_proto.progress import Progress

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 1031  # odd, so that no rank count divides it
EOS = 2
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def corpus():
    import pydoc_data.topics

    return [*sorted(pydoc_data.topics.topics.values()), *["你好，世界。こんにちは 🙂🎉 naïve café"] * 200]


@functools.cache
def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 7,  # as in many models, the embedding has rows that are no token
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer


def write_tokenizer(folder):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def randomized(model):
    """Norms and biases are random too: left at one and zero, they would hide a mix-up."""
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(is_scale), 0.15 if parameter.ndim > 1 else 0.3)
    return model


def make(folder, model_type, dtype=torch.bfloat16, shard_size="1GB", **overrides):
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**SHAPE, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomized(model).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return folder


def copy(source, folder):
    return Path(shutil.copytree(source, folder, dirs_exist_ok=True))


def edit_json(path, **changes):
    """A value of ... removes its key."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def edit_tensors(folder, change):
    """`change` takes the dict of tensors and returns the new one."""
    tensors = change({name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()})
    (folder / "model.safetensors").unlink()
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def renamed(tensors, renames):
    pattern = "|".join(map(re.escape, renames))
    return {re.sub(pattern, lambda match: renames[match[0]], name): each for name, each in tensors.items()}


def convert(like, folder, renames, fuse, within="self_attn"):
    """A copy whose queries, keys and values are fused, under the queries' name, before `renames` apply."""

    def change(tensors):
        for name in [name for name in tensors if f"{within}.q_proj" in name]:
            tensors[name] = fuse(*(tensors.pop(name.replace("q_proj", f"{each}_proj")) for each in "qkv"))
        return renamed(tensors, renames)

    return edit_tensors(folder if like == folder else copy(like, folder), change)


def as_internlm2(llama, folder):
    renames = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.q_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        **{f"mlp.{name}_proj": f"feed_forward.w{number}" for name, number in (("gate", 1), ("down", 2), ("up", 3))},
    }
    return convert(
        llama, folder, renames, lambda *parts: torch.cat([each.view(2, -1, 96) for each in parts], 1).flatten(0, 1)
    )


def download(name):
    return locate(ModelConfig(id=name), Progress(), lambda *_: None)


def first_layers(source, folder, count):
    """Writes a copy of a checkpoint that ends after that many layers."""
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    edit_json(folder / "config.json", num_hidden_layers=count)
    kept = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        layer = re.search(r"layers\.(\d+)", name)
        if not layer or int(layer[1]) < count:
            kept[name] = tensor
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
