"""Speed beside llama.cpp at each width, in paired runs: python -m benchmarks.llama_cpp SOURCE PROGRAMS WORK

SOURCE is llama.cpp's tree, PROGRAMS the folder of a native build's programs, and WORK keeps the models between runs.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from huggingface_hub import snapshot_download

from benchmarks.pairs import Pairs, take_turns
from benchmarks.serving import DEFAULT_MODEL, serving
from launcher.bench.load import BenchError, Target, Workload
from launcher.host import cpu
from launcher.host.cgroup import Cgroups
from tests.support.server import free_port


class Width(NamedTuple):
    quantize: str
    files: tuple[str, ...]  # llama.cpp's types of this width. For each workload, its fastest is the peer.


WIDTHS = {
    "16": Width("none", ("BF16", "F16")),
    "8": Width("int8", ("Q8_0",)),
    "4": Width("int4", ("Q4_0", "Q4_K_S", "IQ4_NL")),
}
WORKLOADS = {
    "1b": {
        "1 stream": Workload(1, 1, 64, 64),
        "16 streams": Workload(16, 16, 32, 32),
        "prefill": Workload(1, 1, 1024, 1),
    },
    "small": {
        "1 stream": Workload(1, 1, 128, 128),
        "16 streams": Workload(16, 16, 128, 128),
        "prefill": Workload(1, 1, 1024, 1),
    },
}
_SERVER_START_SECONDS = 60
_THREADS = str(cpu.usable_cores(Cgroups()))

Measure = Callable[[Workload], float]
"""Gives tokens a second: of the prompt for prefill, and otherwise of the output, over the whole time."""


class Peer(NamedTuple):
    source: Path
    programs: Path
    work: Path

    def gguf(self, model: Path, name: str, kind: str) -> Path:
        path = self.work / f"{name}-{kind}.gguf"
        if path.exists():
            return path
        partial_path = path.with_suffix(".part")
        if kind == "BF16":
            converter = self.source / "convert_hf_to_gguf.py"
            command = [sys.executable, converter, model, "--outtype", "bf16", "--outfile", partial_path]
        else:
            command = [self.programs / "llama-quantize", self.gguf(model, name, "BF16"), partial_path, kind]
        subprocess.run(command, check=True, capture_output=True)
        return partial_path.rename(path)

    def without_http(self, file: Path, workload: Workload) -> float:
        """llama.cpp at its fastest: no server, and no sampling."""
        command = [self.programs / "llama-batched-bench", "-m", file, "-t", _THREADS, "-fa", "on", "-c", "4096"]
        command += ["-npp", str(workload.input_tokens), "-ntg", str(workload.output_tokens)]
        command += ["-npl", str(workload.concurrency), "--output-format", "jsonl"]
        printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        times = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
        if workload.output_tokens == 1:
            return float(workload.input_tokens / times["t_pp"])
        return float(workload.requests * workload.output_tokens / (times["t_pp"] + times["t_tg"]))

    def through_http(self, file: Path, workload: Workload) -> float:
        with self._serving(file) as target:
            _measure(target, Workload(1, 1, 8, 8))
            return _measure(target, workload)

    @contextmanager
    def _serving(self, file: Path) -> Iterator[Target]:
        port = free_port()
        command = [self.programs / "llama-server", "-m", file, "--host", "127.0.0.1", "--port", str(port), "--offline"]
        command += ["-t", _THREADS, "-fa", "on", "-np", "16", "-c", "20480", "--cache-ram", "0"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                yield _wait_for_server(f"http://127.0.0.1:{port}")
            finally:
                server.kill()


def _wait_for_server(url: str) -> Target:
    deadline = time.monotonic() + _SERVER_START_SECONDS
    while time.monotonic() < deadline:
        with suppress(BenchError):
            return Target(url, None, None)
        time.sleep(0.1)
    raise BenchError("llama-server did not start")


def _measure(target: Target, workload: Workload) -> float:
    figures = target.run(workload, workload.prompts(random.Random()))
    return figures.input_tokens_per_second if workload.output_tokens == 1 else figures.output_tokens_per_second


def _find_model(name: str, work: Path) -> Path:
    small = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    if name == "small":
        return small
    folder = work / name
    if not (folder / "tokenizer_config.json").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.random_model", name, folder], check=True)
    for file in ("tokenizer.json", "tokenizer_config.json"):  # llama.cpp converts only tokenizers that it knows
        shutil.copyfile(small / file, folder / file)
    return folder


def _compare(ours: Measure, theirs: dict[str, Measure], workload: Workload, count: int) -> tuple[str, Pairs]:
    kind = next(iter(theirs))
    if len(theirs) > 1:
        kind = max(theirs, key=lambda each: theirs[each](workload))
    pairs = Pairs()
    for index in range(count):
        pairs.add(*take_turns(index, partial(ours, workload), partial(theirs[kind], workload)))
    return kind, pairs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__)
    for name in ("source", "programs", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", choices=WORKLOADS, default="1b", help="llama.cpp serves only `small` over HTTP")
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS["1b"], default=list(WORKLOADS["1b"]))
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--isa", default="auto", help="shards.cpu_isa, for programs that were built for that set")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    peer = Peer(given.source, given.programs, given.work)
    model = _find_model(given.model, given.work.absolute())
    run_peer = peer.through_http if given.model == "small" else peer.without_http

    for bits in given.widths:
        width = WIDTHS[bits]
        theirs: dict[str, Measure] = {
            kind: partial(run_peer, peer.gguf(model, given.model, kind)) for kind in width.files
        }
        settings = {"model.quantize": width.quantize, "model.max_context": 8192, "shards.speculate": 0}
        with serving(model, settings | {"shards.cpu_isa": given.isa}) as server:
            server.wait_spares()  # until then, the spare's imports take a core
            ours = partial(_measure, Target(server.url, None, None))
            ours(Workload(2, 2, 128, 4))
            for name in given.workloads:
                kind, pairs = _compare(ours, theirs, WORKLOADS[given.model][name], given.pairs)
                rates = f"{median(pairs.ours):.1f} and {median(pairs.theirs):.1f} tokens/s ({kind})"
                print(f"{bits} bits, {name}: {rates}, {pairs.median_ratio():.2f} ({pairs.ratio_range()})", flush=True)


if __name__ == "__main__":
    main()
