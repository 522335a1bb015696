"""Runs the GPU checks and the benchmark, the most informative first, and writes one report: python -m tests.gpu [FILE]

Each stage is a process of its own, since a CUDA error spoils all that a process does afterwards.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SECONDS_TO_CLEAN_UP = 10
_DETAIL_CHARACTERS = 6000
_PYTEST = ("-m", "pytest", "--tb=short", "-p", "no:cacheprovider")
_DESCRIBE = """
import importlib.metadata, torch
assert torch.cuda.is_available(), "there is no NVIDIA GPU, or torch is not a CUDA build"
for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory >> 30} GiB")
print("torch", torch.__version__, "with CUDA", torch.version.cuda)
print(*(f"triton {each.version}" for each in importlib.metadata.distributions(name="triton")))
"""


class Stage(NamedTuple):
    title: str
    arguments: tuple[str, ...]  # for Python
    ends_by: float  # seconds from the start of the run, so that what one stage saves goes to the next


STAGES = (
    Stage("Hardware", ("-c", _DESCRIBE), 20),
    Stage("Self-tests", (*_PYTEST, "tests/gpu/test_kernels.py::test_self_test"), 75),
    Stage("Answers, graphs, a kill and a reload", (*_PYTEST, "tests/gpu/test_serving.py"), 180),
    Stage("Benchmark", ("-m", "benchmarks.gpu"), 320),
    Stage("Kernels", (*_PYTEST, "tests/gpu/test_kernels.py", "-k", "not test_self_test"), 420),
    Stage("Several ranks, and fallbacks", (*_PYTEST, "tests/gpu/test_other_setups.py"), 465),
    Stage("Experts, recurrent layers and other attention", (*_PYTEST, "tests/gpu/test_layers.py"), 565),
    Stage("Adapters", (*_PYTEST, "tests/gpu/test_adapters.py"), 590),
)


def run_stage(stage: Stage, seconds: float, folder: Path) -> tuple[bool, str]:
    """Returns whether all went well, and the stage's part of the report."""
    results = folder / "results"
    results.write_text("")
    environment = {**os.environ, "GPU_RESULTS": str(results), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with (folder / "output").open("w+") as output:
        code = _run([sys.executable, *stage.arguments], seconds, env=environment, stdout=output, stderr=output)
        output.seek(0)
        printed = output.read()

    checks = {check["name"]: check for check in map(json.loads, results.read_text().splitlines())}
    verdict = {0: "passed", None: "ran out of time"}.get(code, "FAILED")
    lines = [f"## {stage.title}: {verdict}", ""]
    if checks:
        counts = Counter(check["outcome"] for check in checks.values())
        lines += [", ".join(f"{count} {outcome}" for outcome, count in counts.items()), ""]
        lines += map(_describe_check, checks.values())
    if not checks or (code and "failed" not in counts):  # such as the stack of a crash
        lines.append(_as_code(printed))
    return code == 0, "\n".join(lines) + "\n\n"


def _run(command: list[str], seconds: float, **options) -> int | None:
    """The exit code, or None if it had to be stopped. An interrupt lets it end the servers that it started."""
    if seconds <= 0:
        return None
    process = subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options)
    with suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_CLEAN_UP)
    process.kill()  # and no wait, since a process can be stuck in the driver for good
    return None


def _describe_check(check: dict) -> str:
    line = f"- {check['outcome']}: `{check['name'].partition('::')[2]}`"
    if check["outcome"] == "skipped":
        return f"{line} ({check['detail'].removeprefix('Skipped: ')})"
    if check["outcome"] == "failed":
        return f"{line}\n{_as_code(check['detail'])}"
    return f"{line}, {check['seconds']:.1f} s" if check["outcome"] == "passed" else line


def _as_code(text: str) -> str:
    if len(text) > _DETAIL_CHARACTERS:
        text = f"{text[: _DETAIL_CHARACTERS // 2]}\n[...]\n{text[-_DETAIL_CHARACTERS // 2 :]}"
    return f"````\n{text.strip()}\n````"


def run(stages: tuple[Stage, ...], report_file: Path) -> bool:
    """It goes on after a failure, unless that is in the first stage."""
    began = time.monotonic()
    passed = []
    with tempfile.TemporaryDirectory() as folder, report_file.open("w") as report:
        report.write("# GPU report\n\n")
        for stage in stages:
            went_well, text = run_stage(stage, began + stage.ends_by - time.monotonic(), Path(folder))
            passed.append(went_well)
            print(text, end="", flush=True)
            print(text, end="", flush=True, file=report)
            if not passed[0]:
                break
    print(f"{sum(passed)} of {len(stages)} stages passed in {time.monotonic() - began:.0f} s; see {report_file}")
    return all(passed)


if __name__ == "__main__":
    sys.exit(0 if run(STAGES, Path(sys.argv[1] if sys.argv[1:] else "gpu-report.md")) else 1)
