"""The GPU code on meta tensors, which refuse to give up a value, and so show whatever would make the host wait."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shard import startup
from shard.batch import Batch, pages_for
from shard.engine.sequence import SequenceState
from shard.parallel.group import RankGroup
from shard.runner import cuda_device
from shard.runner.cuda_graphs import DecodeGraphs
from shard.runner.cuda_progress import CudaProgressReporter
from shard_kernels import self_test
from shard_kernels.interface import BackendSettings, Linear
from shard_kernels.page_table import Span
from shard_kernels.weights import FloatWeight
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Submit
from tests.support import kernels, oracle
from tests.support.checkpoints import VOCAB
from tests.support.gpu.stand_in import Stream
from tests.support.hardware import machine
from tests.support.local import Local, sampling

SMALL = {
    "shards.cache_tokens": 4096,
    "shards.max_batch_size": 6,
    "shards.max_step_tokens": 300,
    "model.max_context": 1024,
}


def download_zeros(tensor):
    assert tensor.is_meta
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


@pytest.fixture
def planned_for_a_gpu(tiny, monkeypatch):
    """Builds what a GPU's plan calls for, on another device."""

    def build(device, card, settings=None, model=tiny, **changes):
        opened = startup._open
        monkeypatch.setattr(cuda_device, "open_device", lambda *_: torch.device(device))
        monkeypatch.setattr(startup, "_open", lambda *arguments: replace(opened(*arguments), **changes))
        if device == "meta":  # there are no values to check
            monkeypatch.setattr("shard_kernels.self_test.self_test", lambda *_, **__: None)
            for module in ("sampler", "logprobs"):
                monkeypatch.setattr(f"shard.sampling.{module}.download", download_zeros)
        else:
            monkeypatch.setattr(varlen, "varlen_attn", kernels.varlen_as_documented)
        return Local(model, SMALL | (settings or {}), machine(card))

    return build


@pytest.fixture
def on_meta(planned_for_a_gpu, monkeypatch):
    """Builds an A100's plan for a back end on meta tensors. Triton's launches only check their arguments."""
    pytest.importorskip("triton")

    def launch_kernel(kernel, *arguments, **options):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))

    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", launch_kernel)
    return lambda backend: planned_for_a_gpu("meta", "A100", {"shards.backend": backend})


def backend_on_the_cpu(name, page_size):
    return self_test.create_backend(name, BackendSettings(torch.device("cpu"), torch.float32, torch.float32, page_size))


@pytest.mark.parametrize("case", [name for name in kernels.ATTENTION_CASES if "softcap" not in name])
def test_flash_calls_varlen_as_its_documentation_says(monkeypatch, case):
    monkeypatch.setattr(varlen, "varlen_attn", kernels.varlen_as_documented)
    kernels.check_attention(backend_on_the_cpu("flash", page_size=256), case)


def test_sdpa_never_needs_the_quadratic_fallback():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        kernels.check_attention(backend_on_the_cpu("sdpa", page_size=16), "grouped")


def test_a_p40_multiplies_with_its_16_bit_weights_as_they_are(planned_for_a_gpu, tiny):
    local = planned_for_a_gpu("cpu", "P40")
    settings = local.runner.backend.settings
    assert (settings.weight_dtype, settings.dtype) == (torch.float16, torch.float32)
    (prompt,) = oracle.random_prompts([40])
    (output,) = local.generate([prompt])
    oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs, tolerance=0.05, tie=0.05)

    weight = torch.zeros(300, 200, dtype=torch.float16)
    product = local.runner.backend.linear(Linear([FloatWeight(weight)]))
    with torch.profiler.profile(profile_memory=True) as profile:
        assert product(torch.zeros(1, 200)).dtype == torch.float32
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < weight.nbytes / 4


def test_float32_on_a_p40_is_float32_throughout(planned_for_a_gpu, tiny, monkeypatch):
    monkeypatch.setattr("shard_kernels.torch_ops._SLAB_ELEMENTS", 5000)
    local = planned_for_a_gpu("cpu", "P40", {"model.dtype": "float32"})
    assert local.runner.backend.settings.weight_dtype == torch.bfloat16
    (prompt,) = oracle.random_prompts([40])
    (output,) = local.generate([prompt])
    oracle.assert_greedy(tiny, prompt, output.tokens, output.logprobs, tolerance=0.001)


def test_opening_a_gpu_turns_off_cudnns_attention(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        cuda_device.open_device(["GPU-0"], 0)
        assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("card", ["P40", "A100"])
@pytest.mark.parametrize("name", ["smolvlm", "internlm2", "xcomposer"])
def test_a_tower_keeps_to_the_device_and_the_types_of_its_plan(planned_for_a_gpu, seeing, name, card):
    local = planned_for_a_gpu("meta", card, {"shards.backend": "sdpa"}, seeing(name).folder, triton=False)
    tower = local.runner.tower
    dtype = local.runner.backend.settings.dtype
    with torch.inference_mode():
        assert tower.embed([tower.blank()], lambda: None).embeddings.dtype == dtype
        with OnlyOnTheDevice():
            assert local.runner.run(Batch.of([0] * 5, [Span(0, 5, [0])], [4], [tower.blank()])).is_meta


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
            runner.run(Batch.of([1] * size, spans, range(size)))
        return len(mode.operations)

    assert operations(2) == operations(6)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("backend", ["flash", "triton", "sdpa"])
@torch.inference_mode()
def test_the_device_has_the_next_step_whenever_the_host_waits(on_meta, monkeypatch, backend, graphs):
    local = on_meta(backend)
    runner = local.runner
    stream = Stream()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    runner.reporter = CudaProgressReporter(local.progress, RankGroup())
    if graphs and backend != "sdpa":
        monkeypatch.setattr(DecodeGraphs, "_compare_with_an_eager_step", lambda *_: None)
        runner.graphs = DecodeGraphs(runner, runner.backend, record=lambda work: work)
        runner.graphs.capture_next()
    stream.lags = True

    engine = startup.build_engine(Assignment(plan=local.plan), runner, runner.run, is_paced=False)
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {5: 1}}
    samplings = [
        sampling(temperature=1, top_p=0.9, min_p=0.1, logprobs=3, **penalties),
        sampling(temperature=1, top_k=5, min_tokens=9, stop_token_ids=[2]),
        sampling(score_prompt=True, logprobs=2),
        sampling(),
        sampling(logprobs=None),
    ]
    for request, each in enumerate(samplings):
        engine.add(SequenceState(Submit(request=request, prompt=[1, 2, 3, 4], sampling=each)))
    engine.sequences[3].constraint = Mock(allowed=bytes(VOCAB // 8 + 1), is_ready=True)
    engine._masks = Mock(outstanding=0)

    launched_at_each_wait = []

    def sleep(seconds):
        launched_at_each_wait.append(local.progress.step - first_step)
        stream.finish_one()

    monkeypatch.setattr("shard.runner.cuda_progress.time.sleep", sleep)
    first_step = local.progress.step
    for collected in range(4):
        launched_at_each_wait.clear()
        with OnlyOnTheDevice():
            output = engine.step()
        assert [each.generated_count for each in engine.sequences.values()] == [collected] * 5
        assert set(launched_at_each_wait) == ({collected + 1} if collected else set())
        if collected == 1:
            assert [len(token.prompt_logprobs) for token in output.tokens] == [0, 0, 3, 0, 0]
        if not runner.graphs:
            assert stream.recorded - stream.finished == 2, "the next step's layers are not waited for"
