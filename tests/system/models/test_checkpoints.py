"""Checkpoint handling that only real processes show."""

import os

import pytest

from tests.support import checkpoints, oracle
from tests.support.streams import GATE, Stream, held_stream, release


def test_a_missing_tensor_ends_the_start_with_its_name_and_no_traceback(launch, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path)
    checkpoints.edit_tensors(
        folder, lambda tensors: {name: each for name, each in tensors.items() if "embed" not in name}
    )
    server = launch(model=folder, wait=False)
    assert server.wait_exit() == 78
    assert server.events()[-1]["event"] == "tensor model.embed_tokens.weight is missing"
    assert "Traceback" not in server.log_path.read_text()


@pytest.mark.parametrize("how", ["overwritten", "truncated"])
def test_weights_that_change_under_a_stream_never_change_its_text(launch, tiny, tmp_path, how):
    weights = checkpoints.copy(tiny, tmp_path) / "model.safetensors"
    server = launch(model=tmp_path, fault=GATE)
    expected, stream = Stream(server, "a").result(), held_stream(server, "a")
    if how == "truncated":
        os.truncate(weights, 4096)
    else:
        with weights.open("r+b") as file:
            file.seek(100_000)
            file.write(b"\x3f" * 500_000)
    release(server)
    answer = stream.result()
    assert answer.tokens == expected.tokens[: len(answer.tokens)]
    assert f"{weights} was modified" in answer.error
    assert (server.wait_exit(), server.events("incident")[-1]["cause"]) == (75, "weights_changed")


def test_weights_replaced_by_a_rename_serve_on_but_are_never_mixed_with_the_new_ones(launch, tiny, tmp_path):
    server = launch(model=checkpoints.copy(tiny, tmp_path))
    expected = Stream(server, "a").result()
    checkpoints.edit_tensors(tmp_path, lambda tensors: {name: -each for name, each in tensors.items()})
    assert Stream(server, "a").result() == expected
    server.kill_shard()
    assert server.wait_exit() == 75
    assert "model.safetensors was replaced" in server.events()[-1]["event"]


def test_a_read_only_folder_serves(launch, tiny):
    from tests.system.supervision.test_hygiene import can_unshare

    if not can_unshare("-rm"):
        pytest.skip("needs user and mount namespaces")
    server = launch(prefix=["unshare", "-rm", "sh", "-c", f'mount --bind -o ro {tiny} {tiny} && exec "$@"', "-"])
    assert Stream(server, "a").result().usage == (1, 60)


def test_loading_takes_little_private_memory_and_no_transformers(launch, smol):
    """GPT-2 is the worst case: its matrices are stored transposed, so they have to be copied."""
    fault = """
    @around("shard.models.decoder:Decoder.__init__")
    def measure(load, *arguments):
        def anonymous():
            return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

        before, peak, loader = anonymous(), [0], type(arguments[3])
        read = loader.__getitem__
        loader.__getitem__ = lambda *both: (read(*both), peak.append(anonymous()))[0]
        load(*arguments)
        print("grew", max(peak) - before, "transformers" in sys.modules)
    """
    for folder, share in ((smol, 0.05), (checkpoints.download("distilbert/distilgpt2"), 0.6)):
        server = launch(model=folder, fault=fault)
        _, grown, imported = server.wait(lambda s=server: [e["event"] for e in s.events() if "grew" in e["event"]])[
            0
        ].split()
        assert (int(grown) < share * (folder / "model.safetensors").stat().st_size, imported) == (True, "False")


def test_a_mixture_of_experts_keeps_batching_and_failover(launch, tmp_path):
    folder = checkpoints.make(tmp_path, "mixtral", num_local_experts=4)
    server = launch(model=folder, fault=GATE)
    oracle.assert_served(server, folder, oracle.random_prompts([300, 4, 20]), 12)
    expected, stream = Stream(server, "a").result(), held_stream(server, "a")
    server.kill_shard()
    release(server)
    assert stream.result() == expected
