"""What tells a weight file with new bytes from one that was only touched."""

import os

from shard.checkpoint import identity
from shard.checkpoint.identity import have_same_bytes, identify_files, surely_have_same_bytes


def test_a_large_checkpoint_is_sampled_and_is_then_known_for_sure_only_while_untouched(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MOST_BYTES_READ", 2 << 20)
    path = tmp_path / "weights"
    path.write_bytes(bytes(8 << 20))
    blocks_read = []
    before = identify_files([path], lambda: blocks_read.append(1))
    assert len(blocks_read) == 2

    os.utime(path, (1, 1))
    touched = identify_files([path], lambda: None)
    assert (have_same_bytes(before, touched), surely_have_same_bytes(before, touched)) == (True, False)
    path.write_bytes(bytes(4 << 20) + b"\1" * (4 << 20))
    assert not have_same_bytes(before, identify_files([path], lambda: None))
