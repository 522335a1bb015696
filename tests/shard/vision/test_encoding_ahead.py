"""On a CPU, a whole tower runs in slices between steps. Time passes only as the tower and the decoder work."""

import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from shard import startup
from shard.engine.sequence import SequenceState
from shard.vision.ahead import SLICE_SECONDS
from shard_proto.v1.control_pb2 import Assignment
from shard_proto.v1.engine_pb2 import Submit
from tests.support.families.towers import encode
from tests.support.local import Local, sampling
from tests.support.vision import picture

BLOCK_SECONDS = 0.25
STEP_SECONDS = 0.125
TEXT = ([5, 6, 7], ())


class Replica:
    def __init__(self, folder, monkeypatch, settings=None):
        self.local = Local(folder, settings)
        self.now = 0.0
        self.blocks = 0
        self.runs = 0
        self.begun = []  # the keys of the crops that the tower began on
        self.in_block = lambda: None
        self.answers = defaultdict(list)
        self.tower = self.local.runner.tower
        self.encode_alone = self.tower._encoder.encode_alone
        monkeypatch.setattr(self.tower._encoder, "encode_alone", self._encode_slowly)
        monkeypatch.setattr(startup, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(startup, "Pacer", lambda: None)
        self.engine = startup.build_engine(Assignment(plan=self.local.plan), self.local.runner, self._run)

    def _encode_slowly(self, crop, block_done):
        def slow_block_done():
            self.now += BLOCK_SECONDS
            self.blocks += 1
            self.in_block()
            block_done()

        self.begun.append(crop.key)
        return self.encode_alone(crop, slow_block_done)

    def _run(self, *batch):
        self.now += STEP_SECONDS
        self.runs += 1
        return self.local.runner.run(*batch)

    def prompt(self, *seeds):
        return encode(self.local.plan, *(picture(64, 32, seed=seed) for seed in seeds))

    def add(self, request, prompt, max_tokens=3):
        tokens, crops = prompt
        submit = Submit(request=request, prompt=tokens, crops=crops, sampling=sampling(max_tokens=max_tokens))
        self.engine.add(SequenceState(submit))

    @torch.inference_mode()
    def step(self):
        began = self.now
        output = self.engine.step()
        assert self.now - began <= SLICE_SECONDS + STEP_SECONDS
        assert not self.engine.is_stuck
        assert len(towers_running()) <= 1
        for token in output.tokens:
            assert not token.error
            self.answers[token.request].append((token.id, token.logprobs.logprob))

    def step_until(self, condition):
        for _ in range(1000):
            if condition():
                return
            self.step()
        raise AssertionError("it never came to that")

    def finish(self):
        self.step_until(lambda: not self.engine.is_busy)
        assert not towers_running()


def towers_running():
    return [thread for thread in threading.enumerate() if thread.name == "vision tower"]


@pytest.fixture
def replica_of(with_whole_tower, monkeypatch):
    return lambda name="qwen3_vl", settings=None: Replica(with_whole_tower(name).folder, monkeypatch, settings)


@pytest.mark.parametrize(
    "name", ["qwen3_vl", "gemma3", *(pytest.param(each, marks=pytest.mark.long) for each in ("qwen3_5", "mistral3"))]
)
def test_a_stream_gets_half_of_the_time_and_neither_changes_a_bit(replica_of, name):
    replica = replica_of(name)
    replica.add(0, TEXT, max_tokens=200)
    replica.finish()
    prompt = replica.prompt(0)
    (crop,) = prompt.crops
    with torch.inference_mode():
        in_one_piece = replica.encode_alone(crop, lambda: None)

    replica.add(1, TEXT, max_tokens=200)
    replica.add(2, prompt)
    began = replica.now
    runs = replica.runs
    replica.step_until(lambda: crop.key in replica.tower._recent)
    assert replica.blocks * BLOCK_SECONDS > 3 * SLICE_SECONDS
    assert 0.4 < (replica.runs - runs) * STEP_SECONDS / (replica.now - began) < 0.6
    assert torch.equal(replica.tower._recent[crop.key], in_one_piece)
    replica.finish()
    assert replica.answers[1] == replica.answers[0]
    assert len(replica.answers[2]) == 3


def test_the_slices_of_a_lone_image_follow_each_other_and_show_progress(replica_of):
    replica = replica_of()
    replica.add(1, replica.prompt(0))
    replica.step_until(lambda: replica.blocks)
    blocks_in_steps = []
    while not replica.answers:
        blocks = replica.blocks
        work = replica.local.progress.work
        replica.step()
        blocks_in_steps.append(replica.blocks - blocks)
        assert replica.engine.is_busy
        assert replica.local.progress.work > work
    assert set(blocks_in_steps[:-1]) == {SLICE_SECONDS / BLOCK_SECONDS}
    replica.finish()


@pytest.mark.parametrize("leave", [lambda engine: engine.remove(1), lambda engine: engine.clear()])
def test_an_image_is_abandoned_with_its_request(replica_of, leave):
    replica = replica_of()
    replica.add(1, replica.prompt(0))
    replica.step_until(lambda: replica.blocks)
    blocks = replica.blocks
    assert towers_running()
    leave(replica.engine)
    replica.finish()
    assert replica.blocks == blocks

    replica.add(2, replica.prompt(0))
    replica.finish()
    assert len(replica.answers[2]) == 3


def test_requests_take_turns_and_share_an_image(replica_of):
    replica = replica_of()
    album = replica.prompt(0, 1)
    single = replica.prompt(2)
    for request, prompt in enumerate([album, single, single, single]):
        replica.add(request, prompt)
    replica.step_until(lambda: len(replica.begun) == 2)
    replica.engine.remove(1)
    replica.finish()
    assert replica.begun == [album.crops[0].key, single.crops[0].key, album.crops[1].key]
    assert len(replica.answers[0]) == len(replica.answers[2]) == 3
    assert replica.answers[2] == replica.answers[3]


def test_a_preempted_request_keeps_its_encoding_and_a_prefix_hit_needs_none(replica_of):
    replica = replica_of()
    prompt = encode(replica.local.plan, picture(64, 32), text="What is in this picture, and what is not? " * 3)
    replica.add(1, prompt)
    replica.step_until(lambda: replica.blocks)
    replica.engine.scheduler._preempt_one()
    replica.finish()
    replica.add(2, replica.prompt(1))  # so that the tower no longer has the first image
    replica.finish()
    replica.add(3, prompt)
    replica.finish()
    assert len(replica.begun) == 2
    assert replica.answers[3] == replica.answers[1]


def test_a_prefix_hit_that_ends_inside_an_image_waits_for_it(replica_of):
    replica = replica_of(settings={"shards.max_step_tokens": 16})
    prompt = replica.prompt(0)
    (crop,) = prompt.crops
    replica.add(1, prompt)
    first = replica.engine.sequences[1]
    replica.step_until(lambda: first.cached // 16 * 16 > crop.position)
    assert first.cached < crop.position + crop.length
    replica.engine.remove(1)
    for request, each in [(2, replica.prompt(1)), (3, prompt), (4, prompt)]:
        replica.add(request, each)
        replica.finish()
    assert replica.begun.count(crop.key) == 2
    assert replica.answers[3] == replica.answers[4]


def test_a_prefix_hit_inside_a_crop_that_cannot_be_cut_waits_too(replica_of):
    replica = replica_of("gemma3")
    tokens, (crop,) = replica.prompt(0)
    padding = -(crop.position + 1) % 16  # so that a page ends after the crop's first token
    tokens = [5] * padding + tokens[: crop.position + crop.length]
    crop.position += padding
    for request, prompt in enumerate([([*tokens, 6], [crop]), replica.prompt(1)]):
        replica.add(request, prompt)
        replica.finish()
    replica.add(2, ([*tokens, 6], [crop]))
    again = replica.engine.sequences[2]
    replica.finish()
    assert crop.position < again.reused_tokens < crop.position + crop.length
    assert replica.answers[2] == replica.answers[0]


def test_a_twin_that_waits_for_an_image_keeps_no_text_out_of_a_recurrent_model(replica_of):
    replica = replica_of("qwen3_5")
    for request, prompt in enumerate([replica.prompt(0), replica.prompt(0), TEXT], 1):
        replica.add(request, prompt)
    replica.step_until(lambda: replica.answers)
    assert list(replica.answers) == [3]
    replica.finish()
    assert replica.answers[1] == replica.answers[2]


def test_an_error_in_the_tower_is_raised_by_the_step(replica_of):
    replica = replica_of()
    replica.add(1, replica.prompt(0))
    replica.step_until(lambda: replica.blocks)
    replica.in_block = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        replica.step()
    assert not towers_running()


def test_a_hang_in_the_tower_hangs_the_step_without_progress(replica_of):
    replica = replica_of()
    replica.add(1, replica.prompt(0))
    replica.step_until(lambda: replica.blocks)
    hangs = threading.Event()
    freed = threading.Event()
    replica.in_block = lambda: (hangs.set(), freed.wait())
    stepping = threading.Thread(target=replica.step, daemon=True)
    stepping.start()
    assert hangs.wait(60)
    work = replica.local.progress.work
    stepping.join(0.2)
    assert stepping.is_alive()
    assert replica.local.progress.work == work
    freed.set()
    stepping.join()
    replica.finish()


def test_a_staged_tower_encodes_in_its_steps(seeing):
    assert Local(seeing("smolvlm").folder).engine._ahead is None
