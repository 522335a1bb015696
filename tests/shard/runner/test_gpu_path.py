"""The GPU code, as far as it can go without a GPU. tests/gpu has the rest."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shard import startup
from shard.batch import Batch, Span
from shard.engine.sampler import Draw, sample
from shard.parallel.group import RankGroup
from shard.runner import cuda_warmup
from shard.runner.cuda_graphs import DecodeGraphs
from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_proto.child import Fault
from shard_proto.v1.control_pb2 import Assignment
from tests.support import kernels, oracle
from tests.support.hardware import GIB, machine
from tests.support.local import Local, sampling

SMALL = {
    "shards.cache_tokens": 4096,
    "shards.max_batch_size": 6,
    "shards.max_step_tokens": 300,
    "model.max_context": 1024,
}


@pytest.fixture
def planned_for_a_gpu(tiny, monkeypatch):
    """Builds what a GPU's plan calls for, on another device."""

    def build(device, card, settings=None, model=tiny, **changes):
        opened = startup._open
        monkeypatch.setattr(startup.cuda, "open_device", lambda *_: torch.device(device))
        monkeypatch.setattr(startup, "_open", lambda *arguments: replace(opened(*arguments), **changes))
        if device == "meta":  # there are no values to check
            monkeypatch.setattr("shard_kernels.self_test.self_test", lambda *_, **__: None)
            monkeypatch.setattr(startup, "sample", lambda *_: None)
        else:
            monkeypatch.setattr(varlen, "varlen_attn", kernels.varlen_as_documented)
        return Local(model, SMALL | (settings or {}), machine(card))

    return build


@pytest.fixture
def flash_on_the_cpu(planned_for_a_gpu):
    return planned_for_a_gpu("cpu", "A100", dtype=torch.float32, weight_dtype=torch.float32, triton=False)


@pytest.mark.parametrize("case", [name for name in kernels.ATTENTION_CASES if "softcap" not in name])
def test_flash_calls_varlen_as_its_documentation_says(monkeypatch, case):
    monkeypatch.setattr(varlen, "varlen_attn", kernels.varlen_as_documented)
    kernels.check_attention(
        self_test.create("flash", BackendSettings(torch.device("cpu"), torch.float32, torch.float32, 256)), case
    )


def test_sdpa_never_needs_the_quadratic_fallback():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        kernels.check_attention(
            self_test.create("sdpa", BackendSettings(torch.device("cpu"), torch.float32, torch.float32, 16)), "grouped"
        )


def test_a_p40_keeps_16_bit_weights_and_computes_in_float32(planned_for_a_gpu, tiny, monkeypatch):
    monkeypatch.setattr("shard_kernels.eager._SLAB", 5000)
    local, (prompt,) = planned_for_a_gpu("cpu", "P40"), oracle.random_prompts([40])
    assert (local.runner.backend.settings.weight_dtype, local.runner.backend.settings.dtype) == (
        torch.float16,
        torch.float32,
    )
    (output,) = local.generate([prompt])
    oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs)


@pytest.mark.parametrize("card", ["P40", "A100"])
@pytest.mark.parametrize("name", ["smolvlm", "internlm2", "xcomposer"])
def test_a_tower_keeps_to_the_device_and_the_types_of_its_plan(planned_for_a_gpu, seeing, name, card):
    local = planned_for_a_gpu("meta", card, {"shards.attention": "sdpa"}, seeing(name).folder, triton=False)
    tower, dtype = local.runner.tower, local.runner.backend.settings.dtype
    with torch.inference_mode():
        assert tower.embed([tower.blank()], lambda: None).embeddings.dtype == dtype
        with OnlyOnTheDevice():
            assert local.runner.run(Batch([0] * 5, [Span(0, 5, [0])], [4], [tower.blank()])).is_meta


class OnlyOnTheDevice(TorchDispatchMode):
    """Meta tensors refuse to give up a value, which catches synchronisation. This catches stray CPU operands."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        devices = {each.device.type for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)}
        assert len(devices) < 2, f"{operation} mixes devices"
        result = operation(*arguments, **(options or {}))
        if devices == {"cpu"} and isinstance(result, torch.Tensor) and result.is_meta:
            assert options.get("non_blocking"), f"{operation} makes the host wait for an upload"
        elif "meta" in devices:
            self.operations.append(operation)
        return result


@pytest.mark.parametrize("backend", ["flash", "triton", "sdpa"])
def test_a_decode_step_synchronises_once_and_its_work_does_not_grow_with_the_batch(
    planned_for_a_gpu, monkeypatch, backend
):
    pytest.importorskip("triton")

    def launch(kernel, *arguments, **options):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))

    transfers, counts = [], []
    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", launch)
    runner = planned_for_a_gpu("meta", "A100", {"shards.attention": backend}).runner
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: transfers.append(tensor) or [0.0] * tensor.numel())
    costly = sampling(temperature=1, top_p=0.9, min_p=0.1, repetition_penalty=1.1, frequency_penalty=1, logprobs=3)
    for size in (2, 6):
        spans = [Span(20 + index, 1, [index, index + 6][: 1 if backend == "flash" else 2]) for index in range(size)]
        with torch.inference_mode(), OnlyOnTheDevice() as mode:
            logits = runner.run(Batch([1] * size, spans, range(size)))
            counts.append(len(mode.operations))
            sample(logits, [Draw(costly, [1, 2, 3], 1), *[Draw(sampling(), [1], 1)] * (size - 1)])
    assert (len(transfers), counts[0]) == (2, counts[1])
    with pytest.raises(AssertionError, match="mixes devices"), OnlyOnTheDevice():
        logits[torch.tensor([0])]


def test_replayed_decode_steps_give_the_right_tokens(flash_on_the_cpu, tiny):
    """A replay sees only what was written into the recorded tensors. So does a closure that is called again."""
    runner, replays = flash_on_the_cpu.runner, []
    with torch.inference_mode():
        runner.graphs = DecodeGraphs(runner.model, runner.backend, 6, 1024, runner.pages)
        for size in reversed(runner.graphs.sizes):
            runner.graphs.prepare(size)(lambda work, size=size: lambda: (replays.append(size), work()))
    for lengths in ([250, 3, 500], [9] * 5, [1]):
        prompts = oracle.random_prompts(lengths)
        for prompt, output in zip(prompts, flash_on_the_cpu.generate(prompts), strict=True):
            oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs)
    assert set(replays) >= {1, 4, 6}


def test_the_cache_gets_what_the_worst_case_leaves_and_a_failed_capture_means_eager(flash_on_the_cpu, monkeypatch):
    def refuse(work):
        raise RuntimeError("operation not permitted when stream is capturing")

    readings = {
        "empty_cache": None,
        "reset_peak_memory_stats": None,
        "max_memory_reserved": 3 * GIB,
        "memory_reserved": 2 * GIB,
    }
    for name, value in {
        **readings,
        "mem_get_info": (4 * GIB, 10 * GIB),
        "get_device_properties": SimpleNamespace(is_integrated=False),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(cuda_warmup, "cuda_recorder", lambda: refuse)
    runner, plan = flash_on_the_cpu.runner, flash_on_the_cpu.plan
    plan.gpu_memory_fraction, plan.replicas[0].cache_is_fixed = 0.925, False
    with torch.inference_mode():
        for scale, pages in ((1, 16), (0.5, 8)):  # 4 free - 1 transient - 0.75 reserved - 0.25 for graphs = 2 GiB
            cuda_warmup.warm_up(runner, RankGroup(), Assignment(plan=plan, cache_scale=scale), GIB // 2048)
            assert (runner.pages, runner.graphs) == (pages, None)
        with pytest.raises(Fault, match="room to cache 655 tokens, but 1024 are needed"):
            cuda_warmup.warm_up(runner, RankGroup(), Assignment(plan=plan, cache_scale=1), GIB // 256)
