"""What the cache manager promises the scheduler."""

import hashlib
import sys
from unittest.mock import Mock

from shard.engine.cache_manager import CacheManager
from shard.engine.sequence import SequenceState
from shard_proto.v1.engine_pb2 import Crop, Submit

PAGE = 4


def sequence_of(tokens, crops=()):
    return SequenceState(Submit(prompt=tokens, crops=crops))


def compute_and_release(cache, sequence):
    """Returns how many tokens came from the prefix cache."""
    reused = cache.admit(sequence, reusable_tokens=len(sequence.tokens) - 1)
    sequence.cached = len(sequence.tokens)
    cache.release(sequence)
    return reused


def test_only_whole_pages_of_a_common_prefix_are_reused():
    cache = CacheManager(8, PAGE, prefix_cache_tokens=32)
    assert compute_and_release(cache, sequence_of(range(12))) == 0
    assert compute_and_release(cache, sequence_of(range(13))) == 12
    assert compute_and_release(cache, sequence_of(range(12))) == 8
    assert compute_and_release(cache, sequence_of([*range(7), 99, 8, 9, 10, 11, 12])) == 4
    assert cache.usage == 0


def test_the_same_tokens_with_another_image_are_another_prefix():
    cache = CacheManager(8, PAGE, prefix_cache_tokens=32)
    sequences = [sequence_of([1] * 13, [Crop(position=5, length=2, key=key)]) for key in (b"cat", b"dog", b"cat")]
    assert [compute_and_release(cache, sequence) for sequence in sequences] == [0, 4, 12]


def test_a_newcomer_must_leave_room_for_each_running_sequence_to_grow():
    cache = CacheManager(4, PAGE)
    assert cache.admit(sequence_of([1] * 8), reusable_tokens=0) == 0
    assert cache.admit(sequence_of([2] * 5), reusable_tokens=0) is None
    assert cache.usage == 0.5
    assert cache.admit(sequence_of([2] * 4), reusable_tokens=0) == 0
    assert cache.usage == 0.75


def test_only_needed_tokens_get_the_last_page():
    cache = CacheManager(2, PAGE)
    sequence = sequence_of([1] * 4)
    cache.admit(sequence, reusable_tokens=0)
    assert not cache.grow_if_plentiful(sequence, 5)
    assert not cache.grow(sequence, 9)
    assert cache.usage == 0.5
    assert cache.grow(sequence, 5)
    assert cache.usage == 1


def test_a_sequence_is_hashed_once_however_often_it_is_preempted(monkeypatch):
    cache = CacheManager(8, PAGE, prefix_cache_tokens=32)
    sequence = sequence_of(range(13))
    blake2b = Mock(wraps=hashlib.blake2b)
    monkeypatch.setattr(hashlib, "blake2b", blake2b)
    assert [compute_and_release(cache, sequence) for _ in range(3)] == [0, 12, 12]
    assert blake2b.call_count == 3


def test_nothing_is_kept_of_a_forgotten_sequence():
    cache = CacheManager(8, PAGE, prefix_cache_tokens=32)
    sequence = sequence_of(range(13))
    holders = sys.getrefcount(sequence)
    compute_and_release(cache, sequence)
    cache.forget(sequence)
    assert sys.getrefcount(sequence) == holders
