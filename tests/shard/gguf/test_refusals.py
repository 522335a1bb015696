"""Preflight refuses a GGUF file that cannot be served, and says why."""

import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from launcher.preflight.model.gguf_model import identify_gguf
from shard.checkpoint.errors import CheckpointError
from shard.checkpoint.gguf.reader import read_headers
from tests.support.formats import gguf_files
from tests.support.local import preflight

NORM = np.ones(96, np.float32), Type.F32


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return gguf_files.convert(tiny, tmp_path_factory.mktemp("whole") / "model.gguf", "F16")


def refusal(path):
    result = preflight(path)
    assert result.exit_code == 78
    return "\n".join(result.problems)


def after(content, name):
    """The offset of what follows a key's or a tensor's name."""
    spelled = struct.pack("<Q", len(name)) + name
    return content.index(spelled) + len(spelled)


def patched(content, offset, new):
    return content[:offset] + new + content[offset + len(new) :]


def test_the_header_is_what_the_library_reads_by_itself(whole):
    ticks = []
    header = read_headers(whole, lambda: ticks.append(1))
    plain = gguf.GGUFReader(whole)
    assert header.metadata.values == {name: field.contents() for name, field in plain.fields.items()}
    assert {name: each.offset for name, each in header.tensors.items()} == {
        each.name: each.data_offset for each in plain.tensors
    }
    assert len(ticks) > len(plain.fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda good: b"", "is empty"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (lambda good: b"tjgg" + good[4:], "is not a GGUF file"),
        (lambda good: good[:6], "is truncated"),
        (lambda good: good[:5000], "its header goes on past its 5,000 bytes"),
        (lambda good: good[:-1000], "is truncated: it has"),
        (lambda good: patched(good, 4, struct.pack("<I", 1)), "has version 1 of GGUF"),
        (lambda good: patched(good, after(good, b"tokenizer.ggml.tokens") + 8, b"\xff" * 7), "truncated or damaged"),
        (lambda good: patched(good, after(good, b"llama.block_count"), b"\x63"), "is damaged"),
        (lambda good: patched(good, after(good, b"token_embd.weight") + 20, b"\x1f"), "in type number 31"),
        (lambda good: patched(good, after(good, b"output_norm.weight") + 16, bytes(8)), "overlap"),
    ],
)
def test_a_damaged_file(whole, tmp_path, damage, message):
    (tmp_path / "model.gguf").write_bytes(damage(whole.read_bytes()))
    assert message in refusal(tmp_path / "model.gguf")


def test_a_big_endian_file(tiny, tmp_path):
    assert "big-endian" in refusal(gguf_files.convert(tiny, tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.block_count": 3}, {}, "tensor blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, {}, "has no use in its architecture"),
        ({"llama.block_count": 2**31 - 1}, {}, "counts 2,147,483,647 layers"),
        (
            {"llama.feed_forward_length": 64},
            {},
            "ffn_up.weight has shape [168, 96], but the metadata calls for [64, 96]",
        ),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv = [2, 1], which should be a positive integer"),
        ({"llama.attention.head_count_kv": 4}, {}, "6 heads, which 4 KV heads do not divide"),
        ({"llama.rope.scaling.type": "new", "llama.rope.scaling.factor": 2.0}, {}, "RoPE type 'new' in /"),
        ({"llama.expert_count": 8}, {}, "a mixture of 8 experts"),
        ({"llama.pooling_type": 4}, {}, "an encoder or a classifier"),
        ({"llama.pooling_type": 1, "llama.attention.causal": False}, {}, "an encoder or a classifier"),
        ({"general.type": "adapter"}, {}, "only an adapter (LoRA)"),
        ({"tokenizer.ggml.pre": "new"}, {}, "the rules named 'new'"),
        ({"tokenizer.ggml.model": "t5"}, {}, "a tokenizer of the kind 't5'"),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "has 1,031 tokens, but 2 in tokenizer.ggml.token_type"),
        (
            {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 9999},
            {},
            "no valid tokenizer.ggml.bos",
        ),
        ({}, {"token_embd.weight": None}, "holds no whole model"),
        ({}, {"blk.0.attn_sinks.weight": NORM}, "tensor blk.0.attn_sinks.weight has no use"),
        ({}, {"rope_freqs.weight": NORM}, "needs 8 positive numbers in rope_freqs.weight"),
        ({}, {"output_norm.weight": (np.zeros(102, np.uint8), Type.Q8_0)}, "can only be loaded as floats"),
        ({}, {"output.weight": (np.zeros((4, 66), np.uint8), Type.IQ2_XXS)}, "type IQ2_XXS, for which there are no"),
    ],
)
def test_a_file_that_is_inconsistent_or_not_supported(tiny, tmp_path, keys, tensors, message):
    assert message in refusal(gguf_files.convert(tiny, tmp_path / "model.gguf", keys=keys, tensors=tensors))


@pytest.mark.parametrize(("architecture", "message"), [("mamba", "the architecture mamba"), ("clip", "(mmproj)")])
def test_another_architecture(tmp_path, architecture, message):
    assert message in refusal(gguf_files.write(tmp_path / "model.gguf", architecture, {}, {"x": NORM}))


def test_parts_that_are_missing_renamed_or_of_another_model(tiny, tmp_path):
    first = gguf_files.convert(tiny, tmp_path / "model.gguf", split_max_tensors=11)
    second = tmp_path / "model-00002-of-00002.gguf"
    alone = second.rename(tmp_path / "alone.gguf")
    assert refusal(first) == f"{second} is missing, of a model in 2 parts"
    assert "is part 2 of 2 by its header, but 1 of 1 by its name" in refusal(alone)

    gguf_files.convert(tiny, tmp_path / "other.gguf", split_max_tensors=12)
    (tmp_path / "other-00002-of-00002.gguf").rename(second)
    assert "counts 21 tensors, but its parts hold 20" in refusal(first)


def test_any_changed_byte_of_the_header_is_served_or_refused_without_a_traceback(whole, tmp_path, examples):
    good = whole.read_bytes()
    vocabulary = range(after(good, b"tokenizer.ggml.tokens") + 24, after(good, b"tokenizer.ggml.bos_token_id"))
    offsets = [offset for offset in range(gguf.GGUFReader(whole).data_offset) if offset not in vocabulary]
    rng = random.Random(0)
    refused = 0
    for offset in rng.sample(offsets, examples):
        (tmp_path / "model.gguf").write_bytes(patched(good, offset, rng.randbytes(1)))
        try:
            identify_gguf(tmp_path / "model.gguf", lambda: None)
        except CheckpointError:
            refused += 1
    assert refused > examples / 2
