"""What follows for the plan from a model's embedding or reranking."""

from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from launcher.config import Config
from launcher.errors import StartError
from launcher.preflight.model.identify import IdentifiedModel
from launcher.preflight.model.pooling.modules import read_transformer_settings
from shard.architecture.pooling import PoolingSpec
from shard.architecture.spec import ModelSpec
from shard.checkpoint.config_json import read_json
from shard.checkpoint.errors import CheckpointError
from shard_proto.v1.control_pb2 import PoolingPlan

_ENCODER_BATCH_SIZE = 256
_ENCODER_STEP_TOKENS = 4096
_DECODER_CACHE_TOKENS = 8192  # it holds only the inputs of one step, and the beginnings that they share


def pooling_plan(model: IdentifiedModel, pooling: PoolingSpec, tokenizer_file: str = "") -> PoolingPlan:
    """Without `inputs_json`."""
    if pooling.output == "logits" and not pooling.score_tokens and tokenizer_file:
        pooling = replace(pooling, score_tokens=_yes_and_no(tokenizer_file))
    if any(token >= model.spec.vocab_size for token in pooling.score_tokens):
        raise CheckpointError(f"the score is read from the tokens {list(pooling.score_tokens)}, which the model lacks")
    dimensions = pooling.dimensions(model.spec.hidden_size)
    if pooling.task == "rerank" and dimensions != 1:
        raise CheckpointError(f"the model gives {dimensions} scores for a pair of texts, and a reranker must give one")
    normalises = bool(pooling.steps) and pooling.steps[-1].kind == "normalize"
    return PoolingPlan(task=pooling.task, dimensions=dimensions, normalises=normalises, head_json=pooling.to_json())


def _yes_and_no(tokenizer_file: str) -> tuple[int, ...]:
    yes, no = map(Tokenizer.from_file(tokenizer_file).token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise CheckpointError('model.task is rerank, but the tokenizer lacks a token for "yes" or for "no"')
    return yes, no


def longest_input(model: IdentifiedModel) -> int:
    """As sentence-transformers would choose it, but never more than the model has positions."""
    if model.gguf:
        return model.spec.max_positions
    settings = read_transformer_settings(model.folder)
    overrides = [settings.get(key) for key in ("processor_kwargs", "tokenizer_args")]
    limits = [each.get("model_max_length") for each in overrides if isinstance(each, dict)]
    limits.append(settings.get("max_seq_length"))
    limits.append(read_json(model.folder / "tokenizer_config.json", required=False).get("model_max_length"))
    for limit in limits:
        if isinstance(limit, int | float) and 0 < limit < float("inf"):
            return min(model.spec.max_positions, int(limit))
    return model.spec.max_positions


def settle_config(config: Config, model: IdentifiedModel, pooling: PoolingSpec) -> Config:
    """With what "auto" comes to for such a model, and without what only generating uses."""
    if problems := _impossible_settings(config, model, pooling):
        raise StartError(*problems)
    shards = config.shards
    context = longest_input(model) if config.model.max_context == "auto" else config.model.max_context
    model_config = config.model
    automatic: dict[str, Any] = {}
    forced: dict[str, Any] = {"speculate": 0, "cuda_graphs": False}
    if model.spec.is_encoder:  # an input is one chunk, and nothing of it is kept
        step_tokens = _ENCODER_STEP_TOKENS if shards.max_step_tokens == "auto" else shards.max_step_tokens
        automatic["max_batch_size"] = min(_ENCODER_BATCH_SIZE, step_tokens)
        forced |= {"max_step_tokens": max(step_tokens, context), "cache_tokens": context, "tensor_parallel": 1}
        model_config = model_config.model_copy(update={"max_context": context})
    elif context <= _DECODER_CACHE_TOKENS:  # the planner may have to shorten a longer one to fit the memory
        automatic["cache_tokens"] = _DECODER_CACHE_TOKENS
    if model.spec.is_encoder or not pooling.reads_only_the_last_token:
        forced["prefix_cache_tokens"] = 0
    changes = {key: value for key, value in automatic.items() if getattr(shards, key) == "auto"} | forced
    return config.model_copy(update={"models": (model_config,), "shards": shards.model_copy(update=changes)})


def planned_spec(spec: ModelSpec, config: Config, model: IdentifiedModel) -> ModelSpec:
    """The planner takes an automatic context from the spec. `config` is settled."""
    return replace(spec, max_positions=longest_input(model)) if config.model.max_context == "auto" else spec


def _impossible_settings(config: Config, model: IdentifiedModel, pooling: PoolingSpec) -> list[str]:
    family = model.spec.family
    problems = []
    if config.model.adapters:
        problems.append(f"model.adapters needs a model that generates, and the task of this one is {pooling.task}")
    if model.spec.is_encoder and config.shards.tensor_parallel not in ("auto", 1):
        problems.append(f"shards.tensor_parallel must be 1: this {family} model runs on one rank; use shards.replicas")
    if pooling.route == "encoder" and config.model.quantize != "none":
        problems.append(f"model.quantize needs a decoder, and {family} is an encoder")
    return problems
