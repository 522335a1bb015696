"""Tiny random embedders and rerankers, with the files that sentence-transformers has published them with."""

import functools
import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, normalizers, processors
from tokenizers.implementations import BertWordPieceTokenizer

from tests.support import checkpoints

POSITIONS = 96
RERANKER_TEMPLATE = (
    "<|im_start|>Does the document answer the query?\n"
    "{% for m in messages %}<{{ m.role }}>: {{ m.content }}\n{% endfor %}<|im_end|>\n<|im_start|>Answer:"
)
_SHAPE = {
    "vocab_size": checkpoints.VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 0,
}
_LIKE_ROBERTA = {"pad_token_id": 1, "type_vocab_size": 1, "max_position_embeddings": POSITIONS + 2}
_DECODER = {"num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
_OWN_SETTINGS = {
    "roberta": _LIKE_ROBERTA,
    "xlm-roberta": _LIKE_ROBERTA,
    "camembert": _LIKE_ROBERTA,
    "mpnet": {"pad_token_id": 1, "max_position_embeddings": POSITIONS + 2},
    "distilbert": {"hidden_dim": 72},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2}
    | dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 2),
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
    | {"pooler_hidden_size": 48},
    "albert": {"embedding_size": 32},
    "t5": {"d_ff": 72, "d_kv": 12, "num_decoder_layers": 1, "max_position_embeddings": ...},
    "gemma3_text": _DECODER | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": _DECODER | {"tie_word_embeddings": False},
    "llama": _DECODER,
    "olmo2": _DECODER,
}
_FLAGS = {"cls": "cls_token", "lasttoken": "lasttoken", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens"}


def embedder(folder, model_type="bert", modes=("mean",), *, normalize=True, dense=(), **options):
    """`dense` has the config of each Dense module. The other options are those of `write_modules` and of the config."""
    of_modules = {key: options.pop(key) for key in ("include_prompt", "prompts", "max_seq_length") if key in options}
    bare(folder, model_type, "AutoModelForTextEncoding" if model_type == "t5" else "AutoModel", **options)
    if model_type == "qwen3":  # as Qwen3-Embedding has it, although its tensors are those of the base model
        checkpoints.edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    return write_modules(folder, modes, normalize=normalize, dense=dense, **of_modules)


def classifier(folder, model_type="bert", **overrides):
    """A reranker, like ms-marco-MiniLM."""
    return bare(folder, model_type, "AutoModelForSequenceClassification", **{"num_labels": 1} | overrides)


def causal_reranker(folder, model_type="qwen3", *, with_modules=True, **overrides):
    """Like Qwen3-Reranker. Without modules, it needs `model.task`."""
    bare(folder, model_type, "AutoModelForCausalLM", **overrides)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = None
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(RERANKER_TEMPLATE)
    if with_modules:
        from sentence_transformers import CrossEncoder

        CrossEncoder(str(folder), local_files_only=True).save(str(folder), create_model_card=False)
    return folder


def bare(folder, model_type="bert", auto_class="AutoModel", dtype=torch.float32, **overrides):
    """A model and its tokenizer, as transformers saves them."""
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    settings = _SHAPE | _OWN_SETTINGS.get(model_type, {}) | overrides
    config = transformers.AutoConfig.for_model(model_type, **{k: v for k, v in settings.items() if v is not ...})
    checkpoints.randomized(getattr(transformers, auto_class).from_config(config)).to(dtype).save_pretrained(folder)
    if "num_key_value_heads" in settings:
        _write_decoders_tokenizer(folder)
    else:
        _write_wordpiece(folder, config.pad_token_id, has_types=getattr(config, "type_vocab_size", 0) > 1)
    return folder


def write_modules(
    folder, modes=("mean",), *, normalize=True, dense=(), include_prompt=True, prompts=None, max_seq_length=None
):
    config = json.loads((folder / "config.json").read_text())
    width = config.get("hidden_size") or config.get("dim") or config["d_model"]
    flags = {f"pooling_mode_{_FLAGS.get(mode, f'{mode}_tokens')}": True for mode in modes}
    pooling = {"word_embedding_dimension": width, "include_prompt": include_prompt, **flags}
    modules = [("Pooling", pooling, {})]
    width *= len(modes)
    for each in dense:
        outputs = each["out_features"]
        tensors = {"linear.weight": torch.randn(outputs, width) / 8}
        if each.get("bias", True):
            tensors["linear.bias"] = torch.randn(outputs)
        if each.get("use_residual") and outputs != width:
            tensors["residual.weight"] = torch.randn(outputs, width) / 8
        modules.append(("Dense", {"in_features": width, **each}, tensors))
        width = outputs
    if normalize:
        modules.append(("Normalize", None, {}))

    entries = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, settings, tensors) in enumerate(modules, 1):
        path = f"{index}_{name}"
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"})
        if settings:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(settings))
        if tensors:
            save_file(tensors, folder / path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(entries))
    if max_seq_length:
        checkpoints.edit_json(folder / "sentence_bert_config.json", max_seq_length=max_seq_length)
    if prompts:
        checkpoints.edit_json(folder / "config_sentence_transformers.json", prompts=prompts)
    return folder


@functools.cache
def wordpiece_vocabulary(pad_token_id=0):
    trained = BertWordPieceTokenizer()
    specials = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    specials.insert(pad_token_id, "[PAD]")
    texts = checkpoints.corpus()[::4]
    trained.train_from_iterator(texts, checkpoints.VOCAB - 7, special_tokens=specials, show_progress=False)
    return trained.get_vocab()


def _write_wordpiece(folder, pad_token_id, *, has_types):
    BertWordPieceTokenizer(wordpiece_vocabulary(pad_token_id)).save(str(folder / "tokenizer.json"))
    settings = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "cls", "sep", "mask", "pad")}
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]
    settings |= {"tokenizer_class": "BertTokenizer", "model_max_length": POSITIONS, "model_input_names": inputs}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_decoders_tokenizer(folder):
    """It ends each text with a token of its own, as Qwen3-Embedding's does."""
    tokenizer = Tokenizer.from_str(checkpoints.byte_level_tokenizer().to_str())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|im_end|>", pair="$A $B <|im_end|>", special_tokens=[("<|im_end|>", checkpoints.EOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
