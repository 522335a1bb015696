"""Runs the programs that these tests drive."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def attempt(*words, **options):
    options = {"capture_output": True, "text": True, "timeout": 300, **options}
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    return subprocess.run(list(map(str, words)), check=False, **options)


def run(*words, **options):
    """What the command printed. It must succeed."""
    result = attempt(*words, **options)
    assert result.returncode == 0, f"{result.args}\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout.strip()


def repeated(flag, values):
    return [f"{flag}={value}" for value in values]
