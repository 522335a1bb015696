"""The GPU code, as far as it can go without a GPU. tests/gpu has the rest."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shard import startup
from shard.batch import Batch, Span, pages_for
from shard.engine.sequence import SequenceState
from shard.parallel.group import RankGroup
from shard.runner import cuda_device, cuda_warmup
from shard.runner.cuda_graphs import DecodeGraphs
from shard.runner.cuda_progress import CudaProgressReporter
from shard_kernels import self_test
from shard_kernels.interface import BackendSettings
from shard_proto.child import Fault
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Submit
from tests.support import kernels, oracle
from tests.support.checkpoints import VOCAB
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
        monkeypatch.setattr(cuda_device, "open_device", lambda *_: torch.device(device))
        monkeypatch.setattr(startup, "_open", lambda *arguments: replace(opened(*arguments), **changes))
        if device == "meta":  # there are no values to check
            monkeypatch.setattr("shard_kernels.self_test.self_test", lambda *_, **__: None)
        else:
            monkeypatch.setattr(varlen, "varlen_attn", kernels.varlen_as_documented)
        return Local(model, SMALL | (settings or {}), machine(card))

    return build


@pytest.fixture
def flash_on_the_cpu(planned_for_a_gpu):
    return planned_for_a_gpu("cpu", "A100", dtype=torch.float32, weight_dtype=torch.float32, triton=False)


@pytest.fixture
def on_meta(planned_for_a_gpu, monkeypatch):
    """Builds an A100's plan for a back end on meta tensors. Triton's launches only check their arguments."""
    pytest.importorskip("triton")

    def launch_kernel(kernel, *arguments, **options):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))

    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", launch_kernel)
    return lambda backend: planned_for_a_gpu("meta", "A100", {"shards.backend": backend})


class FakeStream:
    """Stands in for a GPU's queue. It finishes one event each time that the host sleeps."""

    def __init__(self):
        self.recorded = 0
        self.finished = 0

    def record_event(self):
        self.recorded += 1
        number = self.recorded
        return SimpleNamespace(query=lambda: self.finished >= number)

    def sleep(self, seconds):
        self.finished += 1

    def synchronize(self):
        self.finished = self.recorded


@pytest.fixture
def stream(monkeypatch):
    stream = FakeStream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr("shard.runner.cuda_progress.time", stream)
    return stream


def backend_on_the_cpu(name, page_size):
    return self_test.create_backend(name, BackendSettings(torch.device("cpu"), torch.float32, torch.float32, page_size))


@pytest.mark.parametrize("case", [name for name in kernels.ATTENTION_CASES if "softcap" not in name])
def test_flash_calls_varlen_as_its_documentation_says(monkeypatch, case):
    monkeypatch.setattr(varlen, "varlen_attn", kernels.varlen_as_documented)
    kernels.check_attention(backend_on_the_cpu("flash", page_size=256), case)


def test_sdpa_never_needs_the_quadratic_fallback():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        kernels.check_attention(backend_on_the_cpu("sdpa", page_size=16), "grouped")


def test_a_p40_keeps_16_bit_weights_and_computes_in_float32(planned_for_a_gpu, tiny, monkeypatch):
    monkeypatch.setattr("shard_kernels.torch_ops._SLAB_ELEMENTS", 5000)
    local = planned_for_a_gpu("cpu", "P40")
    settings = local.runner.backend.settings
    assert (settings.weight_dtype, settings.dtype) == (torch.float16, torch.float32)
    (prompt,) = oracle.random_prompts([40])
    (output,) = local.generate([prompt])
    oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs)


@pytest.mark.parametrize("card", ["P40", "A100"])
@pytest.mark.parametrize("name", ["smolvlm", "internlm2", "xcomposer"])
def test_a_tower_keeps_to_the_device_and_the_types_of_its_plan(planned_for_a_gpu, seeing, name, card):
    local = planned_for_a_gpu("meta", card, {"shards.backend": "sdpa"}, seeing(name).folder, triton=False)
    tower = local.runner.tower
    dtype = local.runner.backend.settings.dtype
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


def test_the_check_of_devices_catches_each_kind_of_mistake():
    on_device = torch.zeros(3, device="meta")
    with pytest.raises(AssertionError, match="mixes devices"), OnlyOnTheDevice():
        on_device[torch.tensor([0])]
    with pytest.raises(AssertionError, match="wait for an upload"), OnlyOnTheDevice():
        torch.zeros(3).to("meta")
    for read in (torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.nonzero, lambda tensor: bool(tensor[0])):
        with pytest.raises((RuntimeError, NotImplementedError)), OnlyOnTheDevice():
            read(on_device)


@pytest.mark.parametrize("backend", ["flash", "triton", "sdpa"])
def test_the_work_of_a_decode_step_does_not_grow_with_the_batch(on_meta, backend):
    runner = on_meta(backend).runner
    page_count = pages_for(26, runner.backend.settings.page_size)

    def operations(size):
        spans = [Span(20 + index, 1, [index, index + 6][:page_count]) for index in range(size)]
        with torch.inference_mode(), OnlyOnTheDevice() as mode:
            runner.run(Batch([1] * size, spans, range(size)))
        return len(mode.operations)

    assert operations(2) == operations(6)


@pytest.mark.parametrize("penalised", [False, True], ids=["plain", "penalised"])
@pytest.mark.parametrize("backend", ["flash", "triton", "sdpa"])
@torch.inference_mode()
def test_a_launch_reads_nothing_back_and_collecting_it_transfers_once(on_meta, stream, monkeypatch, backend, penalised):
    """An upload of penalties can block on a real device, so only a launch that has some follows the layers first."""
    local = on_meta(backend)
    local.runner.reporter = CudaProgressReporter(local.progress)
    engine = startup.build_engine(Assignment(plan=local.plan), local.runner, local.runner.run)
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {5: 1}}
    samplings = [
        sampling(temperature=1, top_p=0.9, min_p=0.1, logprobs=3, **(penalties if penalised else {})),
        sampling(temperature=1, top_k=5, min_tokens=9 if penalised else 0, stop_token_ids=[2]),
        sampling(score_prompt=True, logprobs=2),
        sampling(),
        sampling(logprobs=None),
    ]
    sequences = [
        SequenceState(Submit(request=request, prompt=[1, 2, 3, 4], sampling=each))
        for request, each in enumerate(samplings)
    ]
    for sequence in sequences:
        engine.add(sequence)
    if penalised:
        sequences[3].constraint = Mock(forbidden=torch.zeros(VOCAB, dtype=torch.bool), is_ready=True)
        engine._masks = Mock(outstanding=0)

    outputs = []
    for generated in (0, 1):  # a prefill, and then a decode
        finished_before = stream.finished
        with OnlyOnTheDevice():
            launched = engine.launch()
        assert stream.finished == (stream.recorded - 1 if penalised else finished_before)
        assert launched.tokens.ids.is_meta
        assert [sequence.generated_count for sequence in sequences] == [generated] * 5

        with monkeypatch.context() as patch:
            transfer = Mock(side_effect=lambda tensor: [0.0] * tensor.numel())
            patch.setattr(torch.Tensor, "tolist", lambda tensor, transfer=transfer: transfer(tensor))
            outputs.append(engine.collect(launched))
        assert transfer.call_count == 1
        assert stream.finished == stream.recorded - 1, "collecting follows the layers, all but the last"
        assert [sequence.generated_count for sequence in sequences] == [generated + 1] * 5
    assert [len(token.prompt_logprobs) for token in outputs[0].tokens] == [0, 0, 3, 0, 0]


def test_only_finished_layers_are_progress_and_a_later_step_is_not_waited_for(stream):
    progress = Progress()
    reporter = CudaProgressReporter(progress)
    for _ in range(4):
        reporter.layer_done()
    first_step = reporter.layers_launched
    for _ in range(4):
        reporter.layer_done()
    assert progress.work == 0
    reporter.wait_for_layers(first_step)
    assert (stream.finished, progress.work) == (3, 3)
    reporter.wait()
    assert (stream.finished, progress.work) == (8, 8)


def test_replayed_decode_steps_give_the_right_tokens(flash_on_the_cpu, tiny):
    """A replay sees only what was written into the recorded tensors. So does a closure that is called again."""
    runner = flash_on_the_cpu.runner
    replays = []

    def record(size, work):
        def replay():
            replays.append(size)
            work()

        return replay

    with torch.inference_mode():
        runner.graphs = DecodeGraphs(runner.model, runner.backend, 6, 1024, runner.scratch_page)
        for size in reversed(runner.graphs.sizes):
            capture = runner.graphs.prepare(size)
            capture(partial(record, size))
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
        "mem_get_info": (4 * GIB, 10 * GIB),
        "get_device_properties": SimpleNamespace(is_integrated=False),
    }
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(cuda_warmup, "cuda_recorder", lambda: refuse)
    runner = flash_on_the_cpu.runner
    plan = flash_on_the_cpu.plan
    plan.gpu_memory_fraction = 0.925
    plan.replicas[0].cache_is_fixed = False
    with torch.inference_mode():
        for scale, pages in ((1, 16), (0.5, 8)):  # 4 free - 1 transient - 0.75 reserved - 0.25 for graphs = 2 GiB
            cuda_warmup.warm_up(runner, RankGroup(), Assignment(plan=plan, cache_scale=scale), GIB // 2048)
            assert (runner.pages, runner.graphs) == (pages, None)
        with pytest.raises(Fault, match="room to cache 655 tokens, but 1024 are needed"):
            cuda_warmup.warm_up(runner, RankGroup(), Assignment(plan=plan, cache_scale=1), GIB // 256)
