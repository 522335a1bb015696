"""`model.quantize`."""

from pathlib import Path

import pytest

from benchmarks.perplexity import perplexity
from launcher.cli.vllm import from_flags
from shard_kernels.packed.scheme import INT4, INT6, INT8
from shard_proto.progress import Progress
from tests.support import checkpoints
from tests.support.formats import quantised
from tests.support.formats.loading import open_checkpoint
from tests.support.local import preflight

TEXT = (Path(__file__).parents[2] / "support/acts.txt").read_text().partition("\n\n")[2]


@pytest.mark.parametrize(
    ("characters", "dtype"),
    # Rounded activations add noise that differs by processor, and only a long text averages that out.
    [(1200, "float32"), pytest.param(len(TEXT), "auto", marks=pytest.mark.long)],
)
def test_int8_stays_within_one_percent_of_the_perplexity(smol, characters, dtype):
    text = TEXT[:characters]
    assert perplexity(smol, text, "int8", dtype) == pytest.approx(perplexity(smol, text, "none", "float32"), rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_rounded_activations_cost_at_most_one_percent(smol, quantize):
    assert perplexity(smol, TEXT, quantize) == pytest.approx(perplexity(smol, TEXT, quantize, "float32"), rel=0.01)


@pytest.mark.parametrize(("quantize", "of_layers", "of_head"), [("int8", INT8, INT8), ("int4", INT4, INT6)])
@pytest.mark.parametrize(("tied", "head"), [(False, "lm_head"), (True, "model.embed_tokens")])
def test_the_embedding_is_rounded_only_as_the_head(tmp_path, quantize, of_layers, of_head, tied, head):
    catalog, _ = open_checkpoint(checkpoints.make(tmp_path, "llama", tie_word_embeddings=tied), Progress())
    schemes = {module: each.scheme for module, each in catalog.rounded(quantize).formats.items()}
    assert schemes.pop(head) == of_head
    assert list(schemes.values()) == [of_layers] * 14


@pytest.mark.parametrize(
    ("modules", "effect"),
    [("_proj", "rounds only what is stored as floats (1 of its matrices)"), ("_proj|lm_head", "changes nothing")],
)
def test_a_quantised_checkpoint_is_not_rounded_again(floats, tmp_path, modules, effect):
    folder, _ = quantised.write(floats, tmp_path, quantised.WRITERS["ct int8"], modules)
    notes = preflight(folder, {"model.quantize": "int4"}).plan.notes
    assert f"the checkpoint is quantised already, so model.quantize = int4 {effect}" in notes


@pytest.mark.parametrize(
    ("settings", "quantised", "rounds"),
    [({}, False, True), ({"model.quantize": "int4", "model.dtype": "float32"}, True, False)],
)
def test_the_plan_says_what_is_rounded(floats, settings, quantised, rounds):
    (replica,) = preflight(floats, settings).plan.replicas
    assert (replica.quantised, replica.rounds_activations) == (quantised, rounds)


@pytest.mark.parametrize(
    ("method", "quantize"),
    [("awq", None), ("gptq_marlin", None), ("modelopt_fp4", None), ("fp8", "int8"), ("bitsandbytes", "int4")],
)
def test_vllms_flag_rounds_where_vllm_would(method, quantize):
    overrides, (note,) = from_flags(["a/b", "--quantization", method])
    assert {key: value for key, value, _ in overrides}.get("model.quantize") == quantize
    assert (f"sets model.quantize = {quantize}" if quantize else "is not needed") in note
