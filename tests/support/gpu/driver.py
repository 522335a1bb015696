"""A fake NVIDIA driver, which the real nvidia-ml-py loads. The files in its folder say what it reports."""

import os
import subprocess
from pathlib import Path

from tests.support.hardware import CARDS, GIB

# A fault that makes preflight take this machine's torch for a CUDA build.
CUDA_BUILD = """
around("launcher.preflight.torch_build:versions")(lambda _: {"torch_version": "2.13.0", "torch_cuda": "12.6"})
around("launcher.preflight.torch_build:architectures")(lambda *_: ["sm_60", "sm_70", "sm_80"])
"""


class Driver:
    def __init__(self, folder):
        self.folder = folder
        source = Path(__file__).with_name("fake_nvml.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        self.env = {**inherited, "LD_LIBRARY_PATH": str(folder), "FAKE_NVML": str(folder)}

    def install(self, *cards, name="P40"):
        plain = {"total": GIB + GIB // 4, "free": GIB + GIB // 4, "mode": 0, "tenant": 0, "error": 0, "instances": 0}
        capability = CARDS[name][0].replace(".", " ")
        lines = []
        for index, card in enumerate(cards):
            figures = " ".join(map(str, (plain | card).values()))
            lines.append(f"GPU-{index} {name} {capability} {figures}\n")
        self.write("gpus", "".join(lines))

    def write(self, name, text):
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / name)
