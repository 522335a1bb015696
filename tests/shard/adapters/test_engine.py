"""Requests bring their adapters to an engine, which loads and releases them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from shard.batch import Batch
from shard.engine import adapter_slots
from shard.runner import adapter_store
from shard.runner.adapter_store import Outcome
from shard_kernels.cpu.adapters import CpuAdaptableLinear
from shard_kernels.low_rank.with_torch import StackedTerms
from tests.support import checkpoints, oracle
from tests.support.families import tiny as tiny_models
from tests.support.formats import adapters
from tests.support.formats.adapters import generate
from tests.support.gpu import stand_in
from tests.support.hardware import machine
from tests.support.local import Local, preflight
from tests.support.ranks import Threads, local_ranks

PROMPT, *OTHER_PROMPTS = oracle.random_prompts([70, 45, 52])
EACH = [(PROMPT, "one"), (PROMPT, None), (PROMPT, "other")]
SAMPLED = {"temperature": 1.2, "seed": 5, "max_tokens": 40}


def planned(tiny, **folders):
    return list(preflight(tiny, adapters.setting(**folders)).plan.model.requests.adapters)


def logged(caplog):
    return [(each.message.split()[-1], each.adapter) for each in caplog.records if hasattr(each, "adapter")]


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level("INFO", "shard")


@pytest.fixture
def local(tiny, pair):
    return Local(tiny, adapters.setting(**pair))


@pytest.mark.parametrize("quantize", ["none", pytest.param("int4", marks=pytest.mark.long)])
def test_a_stream_has_the_same_bits_however_it_was_computed(tiny, pair, quantize):
    plain = {"model.dtype": "auto", "model.quantize": quantize}
    settings = adapters.setting(**pair) | plain
    requests = [*EACH, (OTHER_PROMPTS[0], "one"), (OTHER_PROMPTS[1], "other")]
    local = Local(tiny, settings)
    expected = [generate(local, [request], **SAMPLED)[0] for request in requests]
    assert not local.totals["reused"]  # although three have one prompt
    assert len({tuple(each.tokens) for each in expected}) == len(requests)
    assert generate(Local(tiny, plain), [(PROMPT, None)], **SAMPLED) == [expected[1]]

    assert generate(local, requests, **SAMPLED) == expected
    assert local.totals["reused"] >= sum(len(prompt) - 16 for prompt, _ in requests)

    cramped = Local(tiny, {**settings, "shards.cache_tokens": 240, "shards.max_step_tokens": 23, "shards.threads": 3})
    assert generate(cramped, requests, **SAMPLED) == expected
    assert cramped.totals["preemptions"]

    (resumed,) = generate(Local(tiny, settings), requests[:1], generated=expected[0].tokens[:25], **SAMPLED)
    assert (resumed.tokens, resumed.logprobs) == (expected[0].tokens[25:], expected[0].logprobs[25:])


@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_snapshots_and_windows_belong_to_one_adapter(tmp_path, name):
    base = tiny_models.make(tmp_path / "base", name)
    folder = adapters.make(base, tmp_path / "adapter")
    local = Local(base, adapters.setting(one=folder))
    generate(local, [(PROMPT, None)])
    for reused in (0, 64):
        (output,) = generate(local, [(PROMPT, "one")])
        assert local.totals["reused"] == reused
        adapters.assert_greedy(base, folder, PROMPT, output.tokens, output.logprobs, 2e-3)


def test_drafts_change_nothing(tiny, pair):
    two_tokens = {"logit_bias": {5: 100, 6: 100}, "max_tokens": 60}
    locals_ = [Local(tiny, adapters.setting(**pair) | {"shards.speculate": count}) for count in (4, 0)]
    drafted, plain = (generate(each, EACH, **two_tokens) for each in locals_)
    assert drafted == plain
    assert locals_[0].totals["drafted"]


def test_new_files_under_an_old_name_hit_no_old_pages(tiny, pair, tmp_path):
    local = Local(tiny)  # which knows of no adapter
    checkpoints.copy(pair["one"], tmp_path)
    for alpha in (8, 16):
        checkpoints.edit_json(tmp_path / "adapter_config.json", lora_alpha=alpha)
        (output,) = generate(local, [(PROMPT, *planned(tiny, one=tmp_path))])
        adapters.assert_greedy(tiny, tmp_path, PROMPT, output.tokens, output.logprobs, 1e-3)
    assert not local.totals["reused"]


def flip_a_bit(folder):
    file = folder / "adapter_model.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])


@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        flip_a_bit,
        lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"cut"),
        lambda folder: checkpoints.edit_json(folder / "adapter_config.json", lora_alpha=9),
    ],
    ids=["gone", "one bit", "cut", "config"],
)
def test_changed_files_fail_only_their_requests_until_they_are_restored(tiny, pair, tmp_path, caplog, harm):
    folder = checkpoints.copy(pair["one"], tmp_path / "one")
    local = Local(tiny, adapters.setting(one=folder, other=pair["other"]))
    harm(folder)
    failed, base, other, again = generate(local, [*EACH, EACH[0]])
    assert "adapter one cannot be loaded" in failed.error and "reload" in failed.error and again == failed
    assert len(base.tokens) == len(other.tokens) == 16
    assert caplog.messages.count("an adapter cannot be loaded") == 1  # it was not read again

    checkpoints.copy(pair["one"], folder)
    assert len(generate(local, EACH[:1])[0].tokens) == 16


def test_weights_that_are_not_finite_fail_only_their_requests(tiny, pair, tmp_path):
    file = checkpoints.copy(pair["one"], tmp_path) / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["base_model.model.model.layers.1.mlp.down_proj.lora_B.weight"][3, 1] = torch.inf
    save_file(tensors, file)
    local = Local(tiny, adapters.setting(one=tmp_path, other=pair["other"]) | {"shards.backend": "sdpa"})
    failed, _, other = generate(local, EACH)
    assert "not finite" in failed.error
    adapters.assert_greedy(tiny, pair["other"], PROMPT, other.tokens, other.logprobs, 1e-3)  # it got the same slot


def test_a_wrong_kernel_is_found_before_it_serves(local, monkeypatch):
    monkeypatch.setattr(CpuAdaptableLinear, "__call__", lambda layer, x, _: layer.plain(x))
    failed, base, _ = generate(local, EACH)
    assert "self-test" in failed.error and len(base.tokens) == 16


def test_no_rank_keeps_what_one_could_not_load(tiny, pair, monkeypatch):
    ranks = local_ranks(tiny, 2, monkeypatch, adapters.setting(other=pair["other"]))
    monkeypatch.setattr(Threads, "minimum", lambda group, value: int(min(group._exchange(torch.tensor(value)))))
    (adapter,) = planned(tiny, one=pair["one"])
    (elsewhere,) = planned(tiny, one=pair["one"])
    elsewhere.path += ".gone"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda local, own: local.run(Batch.changing_adapter(1, own)), ranks, [adapter, elsewhere]))
    assert [local.runner.adapters.outcome for local in ranks] == [Outcome.CHANGED] * 2
    adapters.assert_logits(tiny, [pair["other"]], ranks)  # in the same slot


@pytest.mark.parametrize(("module", "limit"), [(adapter_store, "_SPARE_ON_A_CPU"), (adapter_slots, "ADAPTER_SLOTS")])
def test_with_room_for_one_adapter_they_take_turns_in_order(tiny, pair, local, monkeypatch, caplog, module, limit):
    local.runner.adapters.planned_bytes = 0  # as if a reload had added them
    requests = [*EACH, (OTHER_PROMPTS[0], "one"), (OTHER_PROMPTS[1], "one")]
    expected = generate(Local(tiny, adapters.setting(**pair)), requests)
    caplog.clear()
    monkeypatch.setattr(module, limit, 1)
    assert generate(local, requests) == expected
    turns = [("loaded", "one"), ("released", "one"), ("loaded", "other"), ("released", "other"), ("loaded", "one")]
    assert logged(caplog) == turns


@torch.inference_mode()
def test_an_adapter_is_released_when_it_has_long_been_unused(local, caplog):
    now = [0.0]
    local.engine._adapters._clock = lambda: now[0]
    generate(local, EACH[:1])
    adapters.submit(local, 1, PROMPT, "other")
    adapters.submit(local, 2, PROMPT, "one")
    local.engine.remove(2)  # while it waits
    local.engine.step()
    for now[0], released in ((299, []), (301, [("released", "one")]), (9999, [("released", "one")])):
        local.engine.tidy()
        assert logged(caplog) == [("loaded", "one"), ("loaded", "other"), *released]


@pytest.fixture
def on_a_gpu(tiny, pair, monkeypatch):
    stand_in.install(monkeypatch.setattr)
    small = {"shards.max_batch_size": 4, "shards.max_step_tokens": 100, "model.max_context": 256}
    return Local(tiny, small | {"model.dtype": "float16"} | adapters.setting(**pair), machine("A100", triton=False))


def test_a_gpu_replays_graphs_only_for_steps_without_adapters(tiny, pair, on_a_gpu, monkeypatch):
    graphs = on_a_gpu.runner.graphs
    replays = []
    replay = graphs.replay
    monkeypatch.setattr(graphs, "replay", lambda *given: replays.append(given) or replay(*given))
    for (_, name), output in zip(EACH, generate(on_a_gpu, EACH), strict=True):
        adapters.assert_greedy(tiny, pair.get(name), PROMPT, output.tokens, output.logprobs, 0.05, 0.05)
    assert not replays
    generate(on_a_gpu, [(PROMPT, None)])
    assert replays


def test_a_gpu_keeps_the_adapters_of_a_reload_within_what_it_has_spare(on_a_gpu, caplog):
    store = on_a_gpu.runner.adapters
    assert 0 < store.spare_on_a_gpu < stand_in.FREE_BYTES
    store.planned_bytes = 0
    store.spare_on_a_gpu = 18_000  # their weights take 21,888 and 16,352 bytes in float16
    other, base, failed = generate(on_a_gpu, EACH[::-1])
    assert "no memory" in failed.error and len(base.tokens) == len(other.tokens) == 16
    assert logged(caplog) == [("loaded", "other")]  # which did not make way in vain


def test_a_gpu_without_memory_fails_only_the_requests_that_need_it(tiny, pair, on_a_gpu, monkeypatch):
    attach = StackedTerms.attach

    def attach_until_full(layer, slot, terms):
        if len(terms) == 1:  # which only the first adapter has, after it has filled other layers
            raise torch.OutOfMemoryError
        attach(layer, slot, terms)

    monkeypatch.setattr(StackedTerms, "attach", attach_until_full)
    failed, base, other = generate(on_a_gpu, EACH)
    assert "no memory" in failed.error and len(base.tokens) == 16
    adapters.assert_greedy(tiny, pair["other"], PROMPT, other.tokens, other.logprobs, 0.05, 0.05)
