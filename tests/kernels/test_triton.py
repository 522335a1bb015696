"""Our Triton kernels without a GPU: run in Triton's interpreter, and compiled for real chips."""

import os
import pkgutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from shard_kernels import self_test
from shard_kernels.experts.definition import Choices, Experts
from shard_kernels.experts.trial import random_experts, random_router
from shard_kernels.interface import Attention, BackendSettings, Linear, Norm
from shard_kernels.low_rank import trial as low_rank_trial
from shard_kernels.packed.trial import pack_whole
from shard_kernels.page_table import Span
from shard_kernels.recurrent.trial import random_delta_net
from shard_kernels.sampling import trial
from shard_kernels.torch_ops import TorchOps
from shard_kernels.weights import FloatWeight
from tests.support import kernels
from tests.support.formats.schemes import SCHEMES
from tests.support.gpu import attention_features, mixtures, packed_products, recurrence

triton = pytest.importorskip("triton")
# In float16, because the interpreter's bfloat16 products are wrong.
SETTINGS = BackendSettings(torch.device("cpu"), torch.float16, torch.float16, 16, triton=True)
BFLOAT16 = replace(SETTINGS, dtype=torch.bfloat16, weight_dtype=torch.bfloat16)  # to compile, and not to run
HEAD_NORM = Norm(torch.ones(128), None, 1e-6, False)
SMALL_MODEL = self_test.KernelsUsed(
    [Attention(2, 1, 16, 0.25, rotary=torch.zeros(1, 16), query_norm=HEAD_NORM, key_norm=HEAD_NORM)],
    ["silu"],
    [SCHEMES["int4"]],
    routers=[mixtures.ROUTERS["uneven groups"]],
    experts=[self_test.ExpertsUsed("clamped_swiglu", SCHEMES["int4"], has_biases=True)],
    delta_nets=[self_test.DeltaNetUsed(16, 16, 4)],
)
# Of the smallest card that runs each capability's code. Triton supports only 8.0 and up, so no older card uses it.
SHARED_KILOBYTES = {70: None, 75: None, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def all_kernels(but=()):
    """By name, those that a back end can launch, apart from those of some modules."""
    package = import_module("shard_kernels.triton")
    names = [each.name for each in pkgutil.iter_modules(package.__path__) if each.name not in but]
    modules = [import_module(f"{package.__name__}.{name}") for name in names]
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.runtime.KernelInterface) and not name.startswith("_")
    }


def with_long_steps_cached_by_torch(backend):
    """The kernel that rotates and caches runs a program for each head of each token, which takes the interpreter
    milliseconds. Its programs are independent, so the short steps of each case, and the self-test, prove it."""
    fused = backend.ops.rotate_and_cache

    def rotate_and_cache(spec, qkv, *arguments):
        return (fused if len(qkv) <= 16 else TorchOps().rotate_and_cache)(spec, qkv, *arguments)

    backend.ops.rotate_and_cache = rotate_and_cache
    return backend


def skip_warm_up(patch):
    """The interpreter has nothing to compile, and nobody checks the results of those launches."""
    patch.setattr("shard_kernels.triton.packed.TritonMatrix.rows_of_each_path", [])
    patch.setattr("shard_kernels.triton.experts.TritonExperts.rows_of_each_path", [])


def the_self_test_runs_every_kernel(patch):
    skip_warm_up(patch)
    patch.setattr(self_test, "_RECURRENT_PROMPT", 4)  # these kernels have no chunks
    patch.setattr(self_test, "_ROUTED_ROWS", 3)
    launched = set()
    for name, kernel in all_kernels().items():
        kernel.add_pre_run_hook(lambda *_, name=name, **__: launched.add(name))
    self_test.self_test("triton", SETTINGS, SMALL_MODEL)
    assert launched == set(all_kernels())
    low_rank_trial.self_test(self_test.create_backend("triton", SETTINGS))


def the_self_test_sees_a_wrong_merge_and_a_stale_replay(patch):
    from shard_kernels.paged import PagedMetadata
    from shard_kernels.triton import work_list

    used = self_test.KernelsUsed([Attention(2, 1, 16, 0.25)], [])
    with patch.context() as stale, pytest.raises(self_test.SelfTestError, match="replayed attention"):
        stale.setattr(PagedMetadata, "refill", lambda *_: None)
        self_test.self_test("triton", SETTINGS, used)

    list_pieces = work_list.WorkList.__call__

    def without_each_tiles_last_piece(work, spans):
        pieces = list_pieces(work, spans)
        if pieces is not None and work.tile_size == tile_size:
            pieces[pieces[:, -1] > 2, -1] -= 1
        return pieces

    patch.setattr(work_list.WorkList, "__call__", without_each_tiles_last_piece)
    for tile_size, step in ((16, "decode"), (128, "long prefill")):  # noqa: B007
        with pytest.raises(self_test.SelfTestError, match=f"{step} attention"):
            self_test.self_test("triton", SETTINGS, used)


def sampling(patch):
    patch.setattr("shard_kernels.triton.fused._SAMPLING_BLOCK", 512)
    kernels.check_sampling(self_test.create_backend("triton", SETTINGS), rows=18, vocab_sizes=(5, 1031))


def every_scheme(patch):
    skip_warm_up(patch)
    backend = self_test.create_backend("triton", SETTINGS)
    for scheme in SCHEMES.values():
        packed_products.check_scheme(backend, scheme, all_rows=[3])
    packed_products.check_every_fp8_code(backend)


def every_scheme_on_every_path(patch):
    skip_warm_up(patch)
    backend = self_test.create_backend("triton", SETTINGS)
    patch.setattr("shard_kernels.triton.packed._SLAB_ELEMENTS", 64 * 600)
    for scheme in SCHEMES.values():
        packed_products.check_scheme(backend, scheme)
    packed_products.check_cuts_and_orders(backend)
    packed_products.check_extreme_factors(backend)


def every_case(patch):
    skip_warm_up(patch)
    backend = with_long_steps_cached_by_torch(self_test.create_backend("triton", SETTINGS))
    kernels.check_norm(backend)
    kernels.check_linear(backend, torch.float16, shapes=((2, 37, 5), (3, 64, 1100), (40, 72, 70)))
    kernels.check_stale_nan(backend)
    kernels.check_sampling(backend)
    for case in kernels.ATTENTION_CASES:
        kernels.check_attention(backend, case, long=270 if kernels.ATTENTION_CASES[case]["heads"] < 9 else 130)
    patch.setattr("torch.nn.attention.varlen.varlen_attn", kernels.varlen_as_documented)
    flash = self_test.create_backend("flash", replace(SETTINGS, page_size=256))  # it decodes with our kernel
    kernels.check_attention(with_long_steps_cached_by_torch(flash), "no groups, no rotary", long=270)


def every_feature_of_attention(patch):
    backend = with_long_steps_cached_by_torch(self_test.create_backend("triton", SETTINGS))
    for feature in attention_features.FEATURES:
        attention_features.check(backend, feature, long=140, most_rows=9)


def every_mixture(patch):
    skip_warm_up(patch)
    patch.setattr("shard_kernels.triton.experts._SORT_BLOCK", 64)
    backend = self_test.create_backend("triton", SETTINGS)
    for name in mixtures.ROUTERS:
        mixtures.check_router(backend, name, rows=8)
    mixtures.check_floats(backend)
    mixtures.check_mixed_forms(backend, all_rows=[7])
    mixtures.check_scheme(backend, SCHEMES["Q4_K"], all_rows=[40])
    for scheme in ("by row", "fp8", "nvfp4"):
        mixtures.check_scheme(backend, SCHEMES[scheme], all_rows=[1])


def every_recurrence(patch):
    backend = self_test.create_backend("triton", SETTINGS)
    recurrence.check(backend, "uneven", long=5, decay_factor=1e5)
    recurrence.check(backend, "two taps", long=9)
    patch.setattr("shard_kernels.triton.recurrent._MEMORY_CELLS", 128 * 64)
    recurrence.check(backend, "like Qwen3.5", long=3)


@pytest.mark.parametrize(
    "check",
    [
        "the_self_test_runs_every_kernel",
        "sampling",
        "every_scheme",
        pytest.param("every_scheme_on_every_path", marks=pytest.mark.long),
        pytest.param("the_self_test_sees_a_wrong_merge_and_a_stale_replay", marks=pytest.mark.long),
        pytest.param("every_case", marks=pytest.mark.long),
        pytest.param("every_feature_of_attention", marks=pytest.mark.long),
        pytest.param("every_mixture", marks=pytest.mark.long),
        pytest.param("every_recurrence", marks=pytest.mark.long),
    ],
)
def test_in_the_interpreter(pytestconfig, check):
    # In another process, since the choice is made when a kernel is defined.
    script = f"import pytest; from tests.kernels.test_triton import {check}; {check}(pytest.MonkeyPatch())"
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.fixture
def compile_launches(monkeypatch):
    """From then on, each launch compiles exactly what it would on that chip. Returns the list of the results."""
    from triton.backends.compiler import GPUTarget

    def start(capability):
        driver = SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps its compiled kernels by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        compiled = []
        run = triton.JITFunction.run
        monkeypatch.setattr(
            triton.JITFunction,
            "run",
            lambda *arguments, warmup, **options: compiled.append(run(*arguments, warmup=True, **options)),
        )
        return compiled

    return start


def launch_packed(backend, scheme, variation=0):
    weight = pack_whole(packed_products.random_matrix(SCHEMES[scheme], 64, 2048))
    backend.linear(Linear([weight]))  # which launches a product of each kind
    backend.embedding(weight)(torch.zeros(2 + variation, dtype=torch.int64)[variation:])


def launch_everything(dtype, attention, *, variation=0):
    """What a model with that attention would launch. A variation changes all that differs from step to step."""
    backend = self_test.create_backend("triton", replace(SETTINGS, dtype=dtype, weight_dtype=dtype))
    x = torch.zeros(2 + variation, 4096, dtype=dtype)
    ones = torch.ones(4096)
    backend.norm(Norm(ones, ones if attention.softcap else None, 1e-5, bool(attention.softcap)))(x, x)
    backend.linear(Linear([FloatWeight(x[:2])] * 2, (), "gelu_tanh" if attention.softcap else "silu", gated=True))(x)
    launch_packed(backend, "Q4_K" if attention.softcap else "int4", variation)

    op = backend.attention(attention)
    op.allocate(1)
    spans = [Span(0, 100 + variation, [0] * 8), *[Span(4000, 1, [0] * (256 + variation))] * (1 + variation)]
    op(x.new_zeros(sum(span.length for span in spans), attention.qkv_width), kernels.begin(backend, spans))

    logits, request = trial.make_trial(1 + variation, 128_256, torch.device("cpu"))
    backend.choose_tokens(torch.from_numpy(logits), replace(request, masks=None) if variation else request)


LAYER_MODULES = ("expert_kernels", "recurrent_kernels")
LIKE_QWEN3 = Attention(32, 8, 128, 0.1, rotary=torch.zeros(1, 128), query_norm=HEAD_NORM, key_norm=HEAD_NORM)
LIKE_GEMMA2 = Attention(16, 8, 256, 0.1, window=4096, softcap=50.0, rotary=torch.zeros(1, 256))


@pytest.mark.parametrize(  # a chip with the least shared memory is not left for the long tests
    "capability", [each if each == 89 else pytest.param(each, marks=pytest.mark.long) for each in SHARED_KILOBYTES]
)
def test_every_kernel_compiles_within_shared_memory(compile_launches, capability):
    compiled = compile_launches(capability)
    launch_everything(torch.float16, LIKE_QWEN3)
    launch_everything(torch.bfloat16 if capability >= 80 else torch.float16, LIKE_GEMMA2)
    assert {kernel.name for kernel in compiled} == set(all_kernels(but=LAYER_MODULES))
    assert_fit(compiled, capability)


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90, 120])  # between them, each way to the tensor cores that a tile takes
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_compiles_within_shared_memory(compile_launches, scheme, capability):
    compiled = compile_launches(capability)
    launch_packed(self_test.create_backend("triton", BFLOAT16), scheme)
    assert_fit(compiled, capability)


def bind_layers(backend):
    """Returns a function that launches a step of so many rows."""
    generator = torch.Generator()
    router = backend.router(random_router(mixtures.ROUTERS["like DeepSeek"], 256, generator))
    experts = random_experts([None, SCHEMES["nvfp4"]], 256, 128, generator, has_biases=True)
    mix = backend.experts(Experts(experts, "clamped_swiglu", 2))
    spec = random_delta_net(1, 2, 128, 128, 4, generator)
    delta_net = backend.delta_net(spec)
    delta_net.allocate(1)

    def launch(rows):
        x = torch.zeros(rows, 256, dtype=backend.settings.dtype)
        router(x)
        mix(x, Choices(torch.zeros(rows, 2, dtype=torch.int32), torch.zeros(rows, 2)))
        metadata = kernels.begin(backend, [Span(0, rows, [0] * rows)])
        delta_net(x.new_zeros(rows, spec.channels), x.new_zeros(rows, spec.value_width + 4), metadata)

    return launch


@pytest.mark.long
@pytest.mark.parametrize("capability", [89, 90])
def test_experts_and_recurrences_compile_once_within_shared_memory(compile_launches, capability):
    compiled = compile_launches(capability)
    launch = bind_layers(self_test.create_backend("triton", BFLOAT16))
    launch(1)
    first = {kernel.hash for kernel in compiled}
    for rows in (2, 8, 16, 17, 256):
        launch(rows)
    assert {kernel.hash for kernel in compiled} == first
    assert {kernel.name for kernel in compiled} >= set(all_kernels()) - set(all_kernels(but=LAYER_MODULES))
    assert_fit(compiled, capability)


NORM = Norm(torch.ones(512), None, 1e-6, False)
ROTARY = torch.zeros(1, 64)
DEMANDING_ATTENTIONS = {
    "Gemma 4": Attention(16, 2, 512, 1.0, 0, 0.0, ROTARY, (), NORM, NORM, NORM, sees_ahead=True),
    "DeepSeek": Attention(16, 1, 576, 0.1, rotary=ROTARY, latent_dim=512),
    "sinks and axes": Attention(16, 2, 64, 0.1, 128, rotary=ROTARY, rotary_axes=(0, 1) * 16, sinks=torch.zeros(16)),
}


@pytest.mark.long
@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.parametrize("name", DEMANDING_ATTENTIONS)
def test_every_kind_of_attention_compiles_within_shared_memory(compile_launches, name, capability):
    compiled = compile_launches(capability)
    backend = self_test.create_backend("triton", BFLOAT16)
    spec = DEMANDING_ATTENTIONS[name]
    op = backend.attention(spec)
    op.allocate(1)
    metadata = kernels.begin(backend, [Span(0, 100, [0] * 8), Span(9, 1, [0])])
    op(torch.zeros(101, spec.qkv_width, dtype=torch.bfloat16), metadata)
    assert_fit(compiled, capability)


def assert_fit(compiled, capability):
    assert compiled
    for kernel in compiled:
        assert kernel.asm["cubin"]
        if limit := SHARED_KILOBYTES[capability]:
            assert kernel.metadata.shared <= limit * 1024, kernel.name
            uses_tensor_cores = "mma" in kernel.asm["ptx"]
            assert uses_tensor_cores or kernel.name not in ("paged_attention", "packed_product", "expert_product")


def test_once_a_packed_matrix_is_bound_no_product_compiles_anything(compile_launches):
    compiled = compile_launches(89)
    weight = pack_whole(packed_products.random_matrix(SCHEMES["int4"], 64, 2048))
    product = self_test.create_backend("triton", SETTINGS).linear(Linear([weight]))
    warmed_up = {kernel.hash for kernel in compiled}
    for rows in (1, 2, 16, 31, 32, 48, 255, 256, 272, 2048):
        product(torch.zeros(rows, 2048, dtype=torch.float16))
    assert {kernel.hash for kernel in compiled} == warmed_up


def test_no_other_batch_makes_a_kernel_compile_again(compile_launches):
    compiled = compile_launches(89)
    launch_everything(torch.float16, LIKE_QWEN3)
    first = {kernel.hash for kernel in compiled}
    for variation in (1, 3, 14):
        launch_everything(torch.float16, LIKE_QWEN3, variation=variation)
    assert {kernel.hash for kernel in compiled} == first
