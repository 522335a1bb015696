"""Checks a model's tokenizer against its vocabulary, and settles its template and stop tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.preflight.model.chat_formats import built_in_format
from launcher.preflight.model.chat_template import find_template
from launcher.preflight.model.tokenizer_formats import load_tokenizer
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard_proto.v1.control_pb2 import ModelPlan


def inspect_tokenizer(
    folder: Path, config: Mapping[str, Any], spec: ModelSpec, chosen_template: str | None, copy: Path
) -> ModelPlan:
    """Writes the tokenizer to `copy`, and returns the text half of the plan."""
    vocab_size, settings = spec.vocab_size, read_json(folder / "tokenizer_config.json", required=False)
    special = _special_tokens(read_json(folder / "special_tokens_map.json", required=False)) | _special_tokens(settings)
    tokenizer = load_tokenizer(folder, settings, special)
    # A few added tokens may lie past the embedding, as in Gemma 3. The router refuses a prompt that holds one.
    essential = [
        *tokenizer.get_vocab(with_added_tokens=False).values(),
        *map(tokenizer.token_to_id, [special.get("eos_token", "")]),
    ]
    if (needed := max(token or 0 for token in essential) + 1) > vocab_size:
        raise CheckpointError(
            f"the tokenizer has {needed:,} tokens but the model only {vocab_size:,}; "
            "they come from different models, or tokens were added without resizing the embedding"
        )
    tokenizer.save(str(copy), pretty=False)

    stops = {tokenizer.token_to_id(special.get("eos_token", ""))}
    for source in (config, read_json(folder / "generation_config.json", required=False)):
        given = source.get("eos_token_id")
        stops.update(given if isinstance(given, list) else [given])
    built_in = built_in_format(spec.family, config, lambda text: tokenizer.token_to_id(text) is not None)
    template, no_chat_reason = find_template(folder, chosen_template, settings, special, built_in)
    stops.update(map(tokenizer.token_to_id, built_in.end_tokens))
    return ModelPlan(
        tokenizer_file=str(copy),
        chat_template=template,
        no_chat_reason=no_chat_reason,
        chat_stops=built_in.stops if template == built_in.template else (),
        special_tokens=special,
        stop_token_ids=sorted(token for token in stops if isinstance(token, int) and 0 <= token < vocab_size),
    )


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    contents = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in contents.items() if key.endswith("_token") and isinstance(value, str)}
