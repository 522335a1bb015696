"""Builds the CPU kernels: one source, one optional shared object per instruction set."""

import copy
import os
import platform
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CPU = Path("kernels/shard_kernels/cpu")
isa = runpy.run_path(str(CPU / "isa.py"))

# Contraction is off because only the fused multiply-adds that the source asks for keep one rounding order.
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
MOST_COMPILERS = 4  # each takes some hundred MB


class BuildApart(build_ext):
    """Gives each instruction set its own object folder, since all of them compile the same file."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = min(len(os.sched_getaffinity(0)), MOST_COMPILERS)

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)  # several builds run at once
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


def library(name: str, compiler_flags: tuple[str, ...]) -> Extension:
    """The library for one instruction set. If it fails to build, the install goes on without it."""
    source_hash = isa["source_hash"]()
    return Extension(
        f"shard_kernels.cpu._{name}",
        sources=[str(CPU / "src/library.cpp")],
        depends=[str(path) for path in sorted(CPU.glob("src/**/*.h"))],
        define_macros=[("SOURCE_HASH", f'"{source_hash}"')],
        extra_compile_args=[*FLAGS, *compiler_flags],
        extra_link_args=["-pthread"],
        py_limited_api=True,
        optional=True,
    )


instruction_sets = isa["for_machine"](platform.machine())

setup(
    packages=[
        *find_packages(include=["launcher*", "shard", "shard.*"]),
        *find_packages("kernels"),
        *find_packages("proto"),
    ],
    package_dir={
        "launcher": "launcher",
        "shard": "shard",
        "shard_kernels": "kernels/shard_kernels",
        "shard_proto": "proto/shard_proto",
    },
    package_data={
        "": ["py.typed", "*.pyi", "*.proto"],
        "launcher.router.api.page": ["static/*.*", "static/*/*.*"],
        "shard_kernels.cpu": ["src/*.*", "src/products/*"],
    },
    include_package_data=False,
    cmdclass={"build_ext": BuildApart},
    ext_modules=[library(target.name, target.compiler_flags) for target in instruction_sets],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
