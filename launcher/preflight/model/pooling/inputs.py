"""Reads how a model that embeds or reranks wants its texts turned into tokens."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.preflight.model.identify import IdentifiedModel
from launcher.preflight.model.pooling.modules import read_transformer_settings
from launcher.text.inputs import InputRules, InputTemplate
from launcher.text.template import ChatError
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard_proto.v1.control_pb2 import ModelPlan

# The prompt that Qwen3-Reranker was trained with. Its first release gives it only in the model card.
_QWEN3_RERANKER = (
    "{% set instruction = messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' %}"
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ instruction }}\n<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_SAMPLES = ("a sample query", "a sample document")
_CLASSES_WITHOUT_TOKEN_TYPES = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")


def read_input_rules(model: IdentifiedModel, task: str, text_plan: ModelPlan) -> str:
    """Returns `PoolingPlan.inputs_json`. `text_plan` has the tokenizer and any chat template."""
    assert model.pooling
    steps = model.pooling.steps
    rules = InputRules(is_probability=bool(steps) and steps[-1].activation == "Sigmoid")
    if not model.gguf:
        rules = _with_prompts(_with_tokenizer_settings(rules, model), model.folder)
    return _with_template(rules, model, task, text_plan).to_json()


def _with_tokenizer_settings(rules: InputRules, model: IdentifiedModel) -> InputRules:
    settings = read_transformer_settings(model.folder)
    tokenizer = read_json(model.folder / "tokenizer_config.json", required=False)
    tokenizer |= _table(settings, "tokenizer_args") | _table(settings, "processor_kwargs")
    if isinstance(names := tokenizer.get("model_input_names"), list):
        is_given_types = "token_type_ids" in names
    else:
        is_given_types = tokenizer.get("tokenizer_class") not in _CLASSES_WITHOUT_TOKEN_TYPES
    return replace(
        rules,
        lowers_case=bool(settings.get("do_lower_case")),
        has_token_types=is_given_types and model.config.get("type_vocab_size") not in (None, 0, 1),
        keeps_end=tokenizer.get("truncation_side") == "left",
    )


def _with_prompts(rules: InputRules, folder: Path) -> InputRules:
    if not (folder / "modules.json").exists():
        return rules
    path = folder / "config_sentence_transformers.json"
    config = read_json(path, required=False)
    given = config.get("prompts") or {}
    if not isinstance(given, dict) or not all(isinstance(text, str | None) for text in given.values()):
        raise CheckpointError(f"{path} should have a text for each of its prompts")
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in given.items()}
    default = config.get("default_prompt_name")
    if default is not None and str(default) not in prompts:
        raise CheckpointError(f"{path} has default_prompt_name = {json.dumps(default)}, but no such prompt")
    dimensions = config.get("truncate_dim")
    if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
        raise CheckpointError(f"{path} has truncate_dim = {json.dumps(dimensions)}, which should be a whole number")
    return replace(
        rules,
        prompts=prompts,
        default_prompt=prompts.get(str(default), ""),
        pools_prompt=_pools_prompt(folder),
        default_dimensions=dimensions,
    )


def _pools_prompt(folder: Path) -> bool:
    """The list of modules has been checked by now."""
    entries = json.loads((folder / "modules.json").read_bytes())
    poolings = [folder / entry["path"] for entry in entries if entry["type"].endswith(".Pooling")]
    return all(read_json(each / "config.json").get("include_prompt", True) for each in poolings)


def _with_template(rules: InputRules, model: IdentifiedModel, task: str, text_plan: ModelPlan) -> InputRules:
    assert model.pooling
    settings = {} if model.gguf else read_transformer_settings(model.folder)
    modalities = _table(settings, "modality_config")
    is_declared = "message" in modalities
    needs_template = model.pooling.output == "logits"
    own_template = _own_template(model)
    # sentence-transformers also uses the template of a checkpoint that it has not saved itself.
    is_bare = not model.gguf and not (model.folder / "modules.json").exists()
    if not (is_declared or needs_template or (is_bare and own_template)):
        return rules

    with_template = replace(
        rules,
        template_variables=_table(_table(settings, "processing_kwargs"), "chat_template"),
        takes_parts=_table(modalities, "message").get("format") == "structured",
    )
    samples = _SAMPLES if task == "rerank" else _SAMPLES[:1]
    for template in (text_plan.chat_template, own_template):
        candidate = replace(with_template, template=template)
        if _writes_all(candidate, samples, text_plan):
            return candidate
    if needs_template and model.spec.family == "qwen3":
        return replace(rules, template=_QWEN3_RERANKER)
    if is_declared or needs_template:
        roles = 'the roles "query" and "document"' if task == "rerank" else 'the role "user"'
        raise CheckpointError(
            f"the model's inputs go through its chat template, but it has none that writes messages with {roles}; "
            "add one to the checkpoint as chat_template.jinja"
        )
    return rules


def _own_template(model: IdentifiedModel) -> str:
    """The plan lacks one that is of no use for chats, as a reranker's is."""
    path = model.folder / "chat_template.jinja"
    if model.gguf:
        template = model.gguf.get("tokenizer.chat_template")
    elif path.exists():
        template = path.read_text(encoding="utf-8-sig", errors="replace")
    else:
        template = read_json(model.folder / "tokenizer_config.json", required=False).get("chat_template")
    return template if isinstance(template, str) else ""


def _writes_all(rules: InputRules, samples: tuple[str, ...], text_plan: ModelPlan) -> bool:
    try:
        text = InputTemplate(rules, dict(text_plan.special_tokens)).render("", samples)
    except ChatError:
        return False
    return all(sample in text for sample in samples)


def _table(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = settings.get(key)
    return value if isinstance(value, dict) else {}
