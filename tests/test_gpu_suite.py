"""`make test-gpu` is for a day on which there is little time, so it is rehearsed without a GPU."""

import pytest
import torch

from benchmarks import gpu
from shard_kernels.interface import BackendSettings
from shard_kernels.self_test import create_backend
from tests.gpu.__main__ import STAGES, Stage, run
from tests.support.hardware import shape


def test_a_stage_that_fails_or_hangs_is_reported_and_the_next_still_runs(tmp_path):
    scripts = {"first": "", "failing": "print('why'); exit(1)", "hanging": "import signal; signal.pause()"}
    stages = [Stage(title, ("-c", script), 2 if title == "hanging" else 60) for title, script in scripts.items()]
    assert not run((*stages, Stage("last", ("-c", ""), 60)), tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert [line for line in report.splitlines() if line.startswith("## ")] == [
        "## first: passed",
        "## failing: FAILED",
        "## hanging: ran out of time",
        "## last: passed",
    ]
    assert "why" in report


@pytest.mark.long
def test_the_checks_pass_on_the_stand_in(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setenv("REHEARSE_GPU", "1")
    checks = [stage._replace(ends_by=550) for stage in STAGES if "pytest" in stage.arguments]
    assert run(tuple(checks), tmp_path / "report.md")
    assert "- passed: `test_answers_a_kill_and_a_reload`" in (tmp_path / "report.md").read_text()


@pytest.mark.long
def test_the_benchmark_reports_every_figure(tmp_path, capsys):
    gpu.measure(shape("llama", 64, 64, 1, 2, 2, 1031, 8192), tmp_path, gpu.Limits(1e9, 1e9), "cpu")
    figures = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert figures == ["limits", "back end", "1 stream", "64 streams", "prefill", "pause after a kill", "remedies"]


def test_the_benchmark_compares_each_packed_product_with_that_of_floats(capsys):
    backend = create_backend("sdpa", BackendSettings(torch.device("cpu"), torch.float32, torch.float16, 16))
    gpu.measure_products(backend, (512, 128), time_of=lambda work: len(work()) / 1000)
    floats, *packed = capsys.readouterr().out.splitlines()
    assert floats.endswith("1.00 ms, 64.00 ms, 2048.00 ms")
    assert [line.split()[0] for line in packed] == ["int8", "FP8", "int4", "AWQ", "NVFP4"]
