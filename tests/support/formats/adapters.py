"""LoRA adapters with random weights, written by PEFT itself, and the models that PEFT makes of them."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from shard.batch import Batch
from shard.engine.sequence import SequenceState
from shard_kernels.page_table import Span
from shard_proto.v1.engine_pb2 import Submit
from tests.support import oracle
from tests.support.local import Output, sampling

_NOT_ADAPTABLE = ("lm_head", "kv_b_proj", "router", ".experts.", "vision", "visual", "projector", "connector", "audio")


def make(base, folder, seed=1, *, spread=0.05, auto_class="AutoModelForCausalLM", safe_serialization=True, **options):
    """By default of rank 4, on every linear layer that can take one. `options` are LoraConfig's."""
    import peft

    model = _load(base, auto_class)
    layers = {name: each for name, each in model.named_modules() if type(each).__name__ in ("Linear", "Conv1D")}
    targets = [name for name in layers if not any(part in name for part in _NOT_ADAPTABLE)]
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets, **options})
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.data.normal_(0, spread, generator=generator)
        model.save_pretrained(folder, safe_serialization=safe_serialization, save_embedding_layers=False)
    return folder


def setting(**folders):
    """For a server's settings, or those of `Local`."""
    return {"model.adapters": json.dumps({name: str(folder) for name, folder in folders.items()})}


def logits(base, adapter, tokens, auto_class="AutoModelForCausalLM"):
    """PEFT's in float32, for every token. Without an adapter, they are the base model's."""
    import peft

    model = _load(base, auto_class)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
        return model(input_ids=torch.tensor([tokens])).logits[0]


def assert_greedy(base, adapter, prompt, tokens, logprobs, *tolerances):
    """Like `oracle.assert_greedy`, with PEFT as the judge."""
    expected = logits(base, adapter, [*prompt, *tokens[:-1]])[-len(tokens) :]
    oracle.assert_likeliest(expected, tokens, logprobs, *tolerances)


def assert_served(server, base, folders, prompt, *tolerances):
    """For adapters by their names, all at once. The name and the folder of the base model are None."""
    asked = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with ThreadPoolExecutor(len(folders)) as pool:
        results = list(pool.map(lambda name: server.client.generate(prompt, model=name, **asked), folders))
    assert len({tuple(result.token_ids) for result in results}) == len(folders)
    for folder, result in zip(folders.values(), results, strict=True):
        assert_greedy(base, folder, prompt, result.token_ids, result.logprobs, *tolerances)


def assert_logits(base, folders, ranks, auto_class="AutoModelForCausalLM", tolerance=2e-4):
    """Of one batch with a sequence for each of the plan's adapters, which are in `folders`, and one without any."""

    def run(batch):
        with ThreadPoolExecutor(len(ranks)) as pool:
            first, *_ = pool.map(lambda local: local.run(batch), ranks)
        return first

    for slot, adapter in enumerate(ranks[0].plan.model.requests.adapters, 1):
        run(Batch.changing_adapter(slot, adapter))
    (prompt,) = oracle.random_prompts([31], vocab=900)
    slots = [*range(len(folders), -1, -1)]
    spans = [Span(0, len(prompt), [2 * slot, 2 * slot + 1]) for slot in slots]
    rows = [row for row in range(len(prompt) * len(slots)) if row % len(prompt)]  # the last layer drops the others
    computed = run(Batch.of(prompt * len(slots), spans, rows)._replace(adapter_slots=slots)).chunk(len(slots))

    plain, *adapted = (logits(base, folder, prompt, auto_class)[1:] for folder in (None, *folders))
    allowed = tolerance * plain.abs().max()
    assert all((each - plain).abs().max() > 50 * allowed for each in adapted)
    for own, expected in zip(reversed(computed), (plain, *adapted), strict=True):
        assert (own - expected).abs().max() <= allowed


def submit(local, request, prompt, adapter, generated=(), **values):
    """`adapter` is a name in the plan, a message or None."""
    by_name = {each.name: each for each in local.plan.model.requests.adapters}
    asked = sampling(adapter=by_name[adapter] if isinstance(adapter, str) else adapter, **values)
    local.engine.add(SequenceState(Submit(request=request, prompt=prompt, generated=generated, sampling=asked)))


@torch.inference_mode()
def generate(local, requests, **values):
    """Like `Local.generate`, for pairs of a prompt and an adapter."""
    outputs = [Output() for _ in requests]
    for index, (prompt, adapter) in enumerate(requests):
        submit(local, index, prompt, adapter, **values)
    while local.engine.is_busy:
        step = local.engine.step()
        assert not local.engine.is_stuck
        local.totals.update(preemptions=step.preemptions, reused=step.reused_tokens, drafted=step.drafted_tokens)
        for token in step.tokens:
            output = outputs[token.request]
            output.error = token.error
            if not token.error:
                output.tokens.append(token.id)
                output.logprobs.append(token.logprobs.logprob)
    return outputs


def _load(base, auto_class):
    import transformers

    transformers.logging.disable_progress_bar()
    return getattr(transformers, auto_class).from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
