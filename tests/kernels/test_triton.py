"""Our Triton kernels without a GPU: run in Triton's interpreter, and compiled for real chips."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from shard.batch import Span
from shard_kernels import self_test
from shard_kernels.interface import Attention, BackendSettings, Linear, Norm
from shard_kernels.torch_ops import TorchOps
from shard_kernels.weights import FloatWeight, Int8Weight
from tests.support import kernels

triton = pytest.importorskip("triton")
# In float16, because the interpreter's bfloat16 products are wrong.
SETTINGS = BackendSettings(torch.device("cpu"), torch.float16, torch.float16, 16, triton=True)
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024, 120: 99 * 1024}


def with_long_steps_cached_by_torch(backend):
    """The kernel that rotates and caches runs a program for each head of each token, which takes the interpreter
    milliseconds. Its programs are independent, so the short steps of each case, and the self-test, prove it."""
    fused = backend.ops.rotate_and_cache

    def rotate_and_cache(spec, qkv, *arguments):
        return (fused if len(qkv) <= 16 else TorchOps().rotate_and_cache)(spec, qkv, *arguments)

    backend.ops.rotate_and_cache = rotate_and_cache
    return backend


def every_kernel():
    """The self-test, and the split attention that it does not reach."""
    self_test.self_test("triton", SETTINGS, self_test.KernelsUsed([Attention(4, 2, 16, 0.25)], ["silu"], "int8"))
    backend = with_long_steps_cached_by_torch(self_test.create_backend("triton", SETTINGS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shard_kernels.triton.backend._KEYS_PER_SPLIT", 8)
        kernels.check_attention(backend, "window, partial rotary", long=30)


def every_case():
    backend = with_long_steps_cached_by_torch(self_test.create_backend("triton", SETTINGS))
    kernels.check_norm(backend)
    kernels.check_linear(backend, torch.float16, shapes=((2, 37, 5), (3, 64, 1100), (40, 72, 70)))
    kernels.check_stale_nan(backend)
    for case in kernels.ATTENTION_CASES:
        kernels.check_attention(backend, case, long=70 if kernels.ATTENTION_CASES[case]["heads"] < 9 else 5)
    with pytest.MonkeyPatch.context() as patch:  # contexts this short are split only when told to
        patch.setattr("shard_kernels.triton.backend._KEYS_PER_SPLIT", 8)
        kernels.check_attention(backend, "no groups, no rotary", long=150)
        patch.setattr("torch.nn.attention.varlen.varlen_attn", kernels.varlen_as_documented)
        flash = self_test.create_backend("flash", replace(SETTINGS, page_size=256))  # it decodes with our kernel
        kernels.check_attention(with_long_steps_cached_by_torch(flash), "no groups, no rotary", long=70)


@pytest.mark.parametrize("checks", ["every_kernel", pytest.param("every_case", marks=pytest.mark.long)])
def test_the_kernels_match_the_reference_in_the_interpreter(pytestconfig, checks):
    # In another process, since the choice is made when a kernel is defined.
    script = f"from tests.kernels.test_triton import {checks}; {checks}()"
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]


def launches(monkeypatch, dtype, attention):
    """What the back end would launch for a prefill, a short decode and a long one."""
    from triton.runtime.jit import JITFunction

    seen = []
    monkeypatch.setattr(
        JITFunction,
        "run",
        lambda kernel, *arguments, grid, warmup, **options: seen.append((kernel, arguments, options)),
    )
    backend = self_test.create_backend("triton", replace(SETTINGS, dtype=dtype, weight_dtype=dtype))
    x = torch.zeros(2, 4096, dtype=dtype)
    ones = torch.ones(4096)
    backend.norm(Norm(ones, ones if attention.softcap else None, 1e-5, bool(attention.softcap)))(x, x)
    backend.linear(Linear([FloatWeight(x)] * 2, (), "gelu_tanh" if attention.softcap else "silu", gated=True))(x)
    backend.linear(Linear([Int8Weight(x.to(torch.int8), ones[:2])]))(x.repeat(20 if attention.softcap else 1, 1))
    op = backend.attention(attention)
    op.allocate(1)
    for span in (Span(0, 100, [0] * 7), Span(4000, 1, [0] * 251)):
        op(
            x.new_zeros(span.length, attention.qkv_width),
            backend.begin([span]),
        )
    return seen


def compile_for(capability, kernel, arguments, options):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    values = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    constants = {name: values[name] for name in kernel.arg_names if name.isupper() or values[name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    # As at run time. Aligned loads are staged through shared memory, so this decides how much is needed.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(kernel.arg_names)
        if signature[name].startswith("*") or name == "query_stride"
    }
    tuning = {name: value for name, value in options.items() if name.startswith("num_")}
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), tuning)


@pytest.mark.parametrize(  # the chip with the least shared memory comes first
    "capability", [120, pytest.param(80, marks=pytest.mark.long), pytest.param(90, marks=pytest.mark.long)]
)
def test_the_kernels_compile_within_shared_memory(monkeypatch, capability):
    norm = Norm(torch.ones(128), None, 1e-6, False)
    like_qwen3 = Attention(32, 8, 128, 0.1, rotary=torch.zeros(1, 128), query_norm=norm, key_norm=norm)
    like_gemma2 = Attention(16, 8, 256, 0.1, window=4096, softcap=50.0, rotary=torch.zeros(1, 256))
    names = set()
    for dtype, attention in ((torch.float16, like_qwen3), (torch.bfloat16, like_gemma2)):
        for kernel, arguments, options in launches(monkeypatch, dtype, attention):
            compiled = compile_for(capability, kernel, arguments, options)
            names.add(kernel.__name__)
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= SHARED_MEMORY[capability]
            assert "mma" in compiled.asm["ptx"] or kernel.__name__ not in ("paged_attention", "int8_product"), (
                "it should use the tensor cores"
            )
    assert names == {"paged_attention", "merge_splits", "add_and_normalize", "rotate_and_cache", "gate", "int8_product"}
