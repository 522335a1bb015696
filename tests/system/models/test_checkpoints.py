"""Checkpoint handling that only real processes show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import checkpoints, oracle
from tests.support.forkserver import WITH_TRANSFORMERS
from tests.support.streams import GATE, Stream, held_stream, release

# Loads each folder in its arguments, and prints by how much private memory has grown at the peak of each load.
MEASURE_LOADING = """
import json
import sys
from pathlib import Path

from shard_proto.progress import Phase, Progress
from tests.support.local import Local


def sampling(method):
    def sample_around(progress, *arguments):
        was_loading = progress.phase == Phase.LOADING
        method(progress, *arguments)
        if was_loading or progress.phase == Phase.LOADING:
            status = Path("/proc/self/status").read_text()
            samples.append(int(status.split("RssAnon:")[1].split()[0]) * 1024)

    return sample_around


Progress.enter = sampling(Progress.enter)
Progress.advance = sampling(Progress.advance)
growths = []
for folder in sys.argv[1:]:
    samples = []
    Local(folder, {"shards.threads": 1})
    assert len(samples) > 50
    growths.append(max(samples) - samples[0])
print(json.dumps({"growths": growths, "imported_transformers": "transformers" in sys.modules}))
"""


def read_only_prefix(folder):
    """A command prefix under which the folder is read-only, or an empty one where that cannot be done."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', str(folder)]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


def test_a_missing_tensor_ends_the_start_with_its_name_and_no_traceback(launch, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_tensors(
        folder, lambda tensors: {name: each for name, each in tensors.items() if "embed" not in name}
    )
    server = launch(model=folder, wait=False, forked=True)
    assert server.wait_exit() == 78
    assert server.events()[-1]["event"] == "tensor model.embed_tokens.weight is missing"
    assert "Traceback" not in server.log_path.read_text()


@pytest.mark.parametrize("how", ["overwritten", "truncated"])
def test_weights_that_change_under_a_stream_never_change_its_text(launch, tiny, tmp_path, how):
    weights = checkpoints.copy(tiny, tmp_path) / "model.safetensors"
    server = launch({"supervisor.recovery_timeout": 2}, model=tmp_path, fault=GATE, forked=True)
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    if how == "truncated":
        os.truncate(weights, 4096)
    else:
        with weights.open("r+b") as file:
            file.seek(100_000)
            file.write(b"\x3f" * 500_000)
    release(server)
    answer = stream.result()
    assert answer.tokens == expected.tokens[: len(answer.tokens)]
    assert answer.error.startswith("UNAVAILABLE")
    assert f"{weights} was modified" in server.events("incident")[-1]["summary"]
    if how == "truncated":
        assert server.wait_exit() == 75
        assert "the weights changed, and could not be loaded" in server.events()[-1]["event"]


def test_a_read_only_folder_serves_and_weights_renamed_into_it_are_never_mixed_with_the_old(launch, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    prefix = read_only_prefix(folder)
    server = launch(model=folder, prefix=prefix)
    expected = Stream(server, "a").result()
    assert expected.usage == (1, 60)
    checkpoints.edit_tensors(folder, lambda tensors: {name: -each for name, each in tensors.items()})
    assert Stream(server, "a").result() == expected
    server.kill_shard()
    assert "model.safetensors was replaced" in server.wait_event("incident", 2)["summary"]
    assert Stream(server, "a").result().tokens[0] != expected.tokens[0]
    assert server.status()["generation"] == 2
    if not prefix:
        pytest.skip("the rename passed, but a read-only folder needs user and mount namespaces")


def test_loading_takes_little_private_memory_and_no_transformers(smol):
    """GPT-2 is the worst case: its matrices are stored transposed, so they have to be copied."""
    gpt2 = checkpoints.download("distilbert/distilgpt2")
    repository = Path(__file__).parents[3]
    output = subprocess.check_output([sys.executable, "-c", MEASURE_LOADING, smol, gpt2], cwd=repository)
    measured = json.loads(output.splitlines()[-1])
    smol_growth, gpt2_growth = measured["growths"]
    assert smol_growth < 0.05 * (smol / "model.safetensors").stat().st_size
    assert gpt2_growth < 0.6 * (gpt2 / "model.safetensors").stat().st_size
    assert not measured["imported_transformers"]


def test_a_mixture_of_experts_keeps_batching_and_failover(launch, tmp_path):
    folder = checkpoints.make(tmp_path, "mixtral", num_local_experts=4)
    server = launch(model=folder, fault=GATE, forked=True, preload=WITH_TRANSFORMERS)
    oracle.assert_served(server, folder, oracle.random_prompts([300, 4, 20]), 12)
    expected = Stream(server, "a").result()
    stream = held_stream(server, "a")
    server.kill_shard()
    release(server)
    assert stream.result() == expected
