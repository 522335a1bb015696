"""Checks a model's tokenizer against its vocabulary, and settles its template and stop tokens."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from launcher.preflight.ask_python import ChildInterpreter
from launcher.preflight.model.chat_formats import built_in_format
from launcher.preflight.model.chat_template import find_template, find_tool_template
from launcher.preflight.model.identify import IdentifiedModel
from launcher.preflight.model.tokenizer.load import TokenizerSource, load_tokenizer
from launcher.preflight.model.tokenizer.settings import read_special_tokens
from shard.architecture.families.multimodal import language_config
from shard.checkpoint.config_json import ConfigJson, read_json
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.header import Metadata
from shard_proto.v1.control_pb2 import ModelPlan


class _Found(NamedTuple):
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    end_tokens: list[str]
    warnings: list[str]
    config: dict[str, Any]  # as tokenizer_config.json
    folder: Path | None  # in which there may be templates


def inspect_tokenizer(
    model: IdentifiedModel, chosen_template: str | None, tokenizer_file: Path, interpreter: ChildInterpreter
) -> tuple[ModelPlan, list[str]]:
    """Writes the tokenizer to `tokenizer_file`, and returns the text half of the model's plan, with any warnings."""
    found = _find_in_gguf(model.gguf) if model.gguf else _find_in_folder(model, interpreter)
    tokenizer = found.tokenizer
    special_tokens = found.special_tokens
    eos_token = special_tokens.get("eos_token", "")
    _require_embeddings(tokenizer, eos_token, model.spec.vocab_size)
    definition = tokenizer.to_str().encode()
    tokenizer_file.write_bytes(definition)

    built_in = built_in_format(model.spec.family, model.config, lambda text: tokenizer.token_to_id(text) is not None)
    stop_token_ids = _stop_token_ids(model, tokenizer, [eos_token, *found.end_tokens, *built_in.end_tokens])
    template, no_chat_reason = find_template(found.folder, chosen_template, found.config, special_tokens, built_in)
    plan = ModelPlan(
        tokenizer_file=str(tokenizer_file),
        tokenizer_checksum=zlib.crc32(definition),
        chat_template=template,
        tool_template=find_tool_template(found.folder, chosen_template, found.config),
        no_chat_reason=no_chat_reason,
        chat_stops=built_in.stops if template == built_in.template else (),
        special_tokens=special_tokens,
        stop_token_ids=stop_token_ids,
    )
    return plan, found.warnings


def _find_in_folder(model: IdentifiedModel, interpreter: ChildInterpreter) -> _Found:
    tokenizer_config = read_json(model.folder / "tokenizer_config.json", required=False)
    special_tokens = read_special_tokens(model.folder, tokenizer_config)
    source = TokenizerSource(model.folder, model.config, tokenizer_config, special_tokens)
    tokenizer, warnings = load_tokenizer(source, interpreter)
    return _Found(tokenizer, special_tokens, [], warnings, tokenizer_config, model.folder)


def _find_in_gguf(metadata: Metadata) -> _Found:
    # Other models do not pay for the import of gguf.
    from launcher.preflight.model.tokenizer.from_gguf import from_gguf

    built = from_gguf(metadata)
    templates = [
        {"name": "default", "template": metadata.get("tokenizer.chat_template")},
        {"name": "tool_use", "template": metadata.get("tokenizer.chat_template.tool_use")},
    ]
    config = {"chat_template": templates}
    return _Found(built.tokenizer, built.special_tokens, built.end_tokens, built.warnings, config, folder=None)


def _require_embeddings(tokenizer: Tokenizer, eos_token: str, vocab_size: int) -> None:
    """A few added tokens may lie past the embedding, as in Gemma 3. The router refuses a prompt that holds one."""
    last_ordinary_id = max(tokenizer.get_vocab(with_added_tokens=False).values(), default=0)
    eos_id = tokenizer.token_to_id(eos_token) or 0
    needed = max(last_ordinary_id, eos_id) + 1
    if needed > vocab_size:
        raise CheckpointError(
            f"the tokenizer has {needed:,} tokens but the model only {vocab_size:,}; "
            "they come from different models, or tokens were added without resizing the embedding"
        )


def _stop_token_ids(model: IdentifiedModel, tokenizer: Tokenizer, end_tokens: list[str]) -> list[int]:
    """Checkpoints disagree on where an end token is declared, so every place counts."""
    candidates: list[Any] = [tokenizer.token_to_id(text) for text in end_tokens]
    for config in (model.config, language_config(ConfigJson(model.config)).values, model.generation_config):
        declared = config.get("eos_token_id")
        candidates += declared if isinstance(declared, list) else [declared]
    return sorted({token for token in candidates if isinstance(token, int) and 0 <= token < model.spec.vocab_size})
