"""The store of packed matrices, on a real memory file and with real processes that die or stop while they write."""

import itertools
import os
import resource
import signal
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch

from launcher.supervisor.processes.memory_file import MemoryFile
from shard.checkpoint.identity import identify_files
from shard.models import repack_store
from shard.models.record_file import RecordFile
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_proto.progress import Progress
from shard_proto.v1.control_pb2 import Assignment
from tests.support.formats.schemes import SCHEMES

MATRICES = {
    # The odd first column gives the grouped ones an order.
    name: pack_whole(random_quantised(scheme, 40, 300, torch.Generator().manual_seed(0)), range(3, 300))
    for name, scheme in SCHEMES.items()
}


@pytest.fixture
def file():
    with closing(MemoryFile.create("test")) as file:
        yield file


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    return path


@pytest.fixture
def open_store(file, checkpoint):
    assignment = Assignment(repack_file=file.path)
    assignment.plan.model.weights.extend(identify_files([checkpoint], lambda: None))
    return lambda: repack_store.open_store(assignment, Progress())


def fetch(store, names=MATRICES):
    """Checks each matrix, and returns the names of those that had to be made."""
    made = []
    for name in names:
        expected = MATRICES[name]
        weight = store.fetch(name, lambda name=name: made.append(name) or MATRICES[name])
        assert (weight.scheme, weight.outputs, weight.inputs) == (expected.scheme, expected.outputs, expected.inputs)
        assert weight.tensors.keys() == expected.tensors.keys()
        for field, tensor in weight.tensors.items():
            assert tensor.dtype == expected.tensors[field].dtype
            assert torch.equal(tensor.view(torch.uint8), expected.tensors[field].view(torch.uint8))
    return made


def size_of(file):
    return os.fstat(file.descriptor).st_size


@contextmanager
def writer_that_gets(number, open_store, *, at_write):
    """A process that stores a matrix, and sends itself the signal just before one of its writes."""
    pid = os.fork()
    if not pid:
        try:
            writes = itertools.count()
            write = os.pwrite
            os.pwrite = lambda *each: signal.raise_signal(number) if next(writes) == at_write else write(*each)
            open_store().fetch("int8", lambda: MATRICES["int8"])
        finally:
            os._exit(0)
    assert os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT).si_status == number
    try:
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_every_scheme_is_packed_once_and_used_in_place(open_store, file):
    assert fetch(open_store()) == list(MATRICES)
    assert fetch(open_store()) == []
    weight = open_store().fetch("new", lambda: MATRICES["Q4_K"])
    for name, tensor in weight.tensors.items():
        assert tensor.data_ptr() % 64 == 0
        assert tensor.data_ptr() != MATRICES["Q4_K"].tensors[name].data_ptr()


def test_the_mapping_lasts_as_long_as_a_matrix_does(open_store, file):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return any(line.split()[4] == str(os.fstat(file.descriptor).st_ino) and "memfd" in line for line in maps)

    weight = open_store().fetch("int4", lambda: MATRICES["int4"])
    assert is_mapped()
    assert torch.equal(weight.codes, MATRICES["int4"].codes)
    del weight
    assert not is_mapped()


def test_of_two_shards_that_pack_the_same_matrix_at_once_only_one_stores_it(open_store, file):
    sizes = []

    def make_while_another_shard_finishes():
        fetch(open_store(), ["int4"])
        sizes.append(size_of(file))
        return MATRICES["int4"]

    weight = open_store().fetch("int4", make_while_another_shard_finishes)
    assert sizes == [size_of(file)]
    assert weight.codes.data_ptr() != MATRICES["int4"].codes.data_ptr()


@pytest.mark.parametrize("at_write", range(4))  # the codes, the scales, the description, the header
def test_a_shard_that_is_killed_while_it_writes_loses_only_that_matrix(open_store, at_write):
    fetch(open_store(), ["fp8"])
    with writer_that_gets(signal.SIGKILL, open_store, at_write=at_write):
        assert fetch(open_store(), ["Q2_K", "fp8", "int8"]) == ["Q2_K", "int8"]
    assert fetch(open_store(), ["Q2_K", "fp8", "int8"]) == []


def test_a_shard_that_is_stopped_while_it_writes_is_waited_for_only_once(open_store, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(repack_store, "RecordFile", partial(RecordFile, clock=clock.__next__))
    fetch(open_store(), ["fp8"])
    store = open_store()
    with writer_that_gets(signal.SIGSTOP, open_store, at_write=1):
        assert fetch(store, ["fp8", "int8"]) == ["int8"]
        before = next(clock)
        assert fetch(store, ["int6"]) == ["int6"]
        assert next(clock) - before <= 2
    assert fetch(store, ["int4"]) == ["int4"]
    assert fetch(open_store(), ["fp8", "int4", "int8"]) == ["int8"]


def test_a_limit_on_the_size_of_files_costs_only_another_repack(open_store, file, caplog):
    fetch(open_store(), ["fp8"])
    size = size_of(file)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 1000, limits[1]))
    try:
        made = fetch(open_store(), ["int8", "fp8", "int4"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (made, size_of(file), len(caplog.records)) == (["int8", "int4"], size, 1)
    assert fetch(open_store(), ["int8", "fp8"]) == ["int8"]


def test_a_file_that_is_gone_costs_only_another_repack(tmp_path):
    assert fetch(repack_store.open_store(Assignment(repack_file=str(tmp_path / "gone")), Progress())) == list(MATRICES)


def test_a_damaged_record_is_neither_used_nor_written_over(open_store, file):
    fetch(open_store(), ["fp8"])
    second = size_of(file)
    running = open_store()
    fetch(running, ["int8", "int4"])
    os.pwrite(file.descriptor, b"?", second + 30)
    assert fetch(open_store(), ["fp8", "Q2_K", "int8"]) == ["Q2_K", "int8"]
    assert fetch(running, ["int8", "int4"]) == []


def test_what_is_packed_from_changed_files_is_not_kept_even_if_they_change_back(open_store, checkpoint):
    def make_while_the_file_is_copied_over():
        checkpoint.write_bytes(b"old")
        os.utime(checkpoint, (1, 1))
        return MATRICES["int4"]

    store = open_store()
    store.fetch("int8", make_while_the_file_is_copied_over)
    assert fetch(store, ["fp8"]) == ["fp8"]  # from the same bytes as ever
    checkpoint.write_bytes(b"new")
    store.fetch("int6", lambda: MATRICES["int4"])
    checkpoint.write_bytes(b"old")
    assert fetch(open_store(), ["int8", "fp8", "int6"]) == ["int8", "int6"]
