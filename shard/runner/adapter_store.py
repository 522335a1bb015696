"""Loads this rank's share of an adapter into a slot, when rank 0 says so. All ranks succeed, or none keeps it."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from shard.adapters.peft_config import CONFIG_FILE
from shard.adapters.targets import Targets
from shard.adapters.terms import Term, chunks_of, read_terms, start_digest
from shard.checkpoint.errors import CheckpointError
from shard.formats.slices import MatrixSlice
from shard.models.mapped_files import view_of
from shard.models.model import Adaptable
from shard.parallel.group import RankGroup
from shard_kernels.interface import Backend, LowRank
from shard_kernels.low_rank import trial
from shard_proto.progress import Progress
from shard_proto.v1.engine_pb2 import Adapter

log = logging.getLogger(__name__)

_SPARE_ON_A_CPU = 1 << 30  # bytes for each rank, beyond those of the plan's adapters
_FAILURE_KEPT = 30.0  # seconds, unless the files change; a disk's error may pass


class Outcome(IntEnum):
    """That of a replica is the least of its ranks'."""

    CHANGED = 0
    NOT_FINITE = 1
    SELF_TEST_FAILED = 2
    TOO_LARGE = 3
    NO_ROOM = 4  # beside the adapters that are loaded
    LOADED = 5


class _Failure(NamedTuple):
    state: object  # of the adapter and its files
    outcome: Outcome
    until: float


class _NotFiniteError(Exception):
    pass


class AdapterStore:
    def __init__(
        self,
        model: Adaptable | None,
        backend: Backend,
        group: RankGroup,
        progress: Progress,
        planned: Iterable[Adapter],
    ) -> None:
        self.outcome = Outcome.LOADED  # of the last load
        # The memory that is counted for the adapters at the start. Those that a reload adds get what is spare.
        self.planned_bytes = sum(adapter.size for adapter in planned) // group.size
        self.spare_on_a_gpu: int | None = None  # its warm-up sets this
        self._model = model
        self._backend = backend
        self._group = group
        self._progress = progress
        self._sizes: dict[int, int] = {}  # in bytes, by slot
        self._is_tested = False
        # By path, the last adapter that could not be loaded, so that each request for it does not read it again.
        self._failures: dict[str, _Failure] = {}

    def load(self, slot: int, adapter: Adapter) -> None:
        """All ranks must call it together."""
        state = adapter.digest, _state_of_files(Path(adapter.path))
        failure = self._failures.get(adapter.path)
        if failure and failure.state == state and time.monotonic() < failure.until:
            outcome = failure.outcome
        else:
            outcome = self._try_to_load(slot, adapter)
            if outcome < Outcome.TOO_LARGE:
                self._failures[adapter.path] = _Failure(state, outcome, time.monotonic() + _FAILURE_KEPT)
        self.outcome = Outcome(self._group.minimum(outcome))
        if self.outcome != Outcome.LOADED:
            self.release(slot)

    def release(self, slot: int) -> None:
        if self._model and self._sizes.pop(slot, None) is not None:
            for _, layer in self._model.layers:
                layer.detach(slot)

    def _try_to_load(self, slot: int, adapter: Adapter) -> Outcome:
        try:
            if not self._is_tested:
                trial.self_test(self._backend)
                self._is_tested = True
            terms = read_terms(Path(adapter.path), self._targets)
            size = self._size_of(terms)
            if self.spare_on_a_gpu is not None and size > self.planned_bytes + self.spare_on_a_gpu:
                return Outcome.TOO_LARGE
            if not self._has_room_for(size):
                return Outcome.NO_ROOM
            content = self._read(adapter, terms)
            self._sizes[slot] = size
            self._attach(slot, terms, content)
        except (torch.OutOfMemoryError, MemoryError):
            return Outcome.NO_ROOM
        except (CheckpointError, OSError) as error:
            return _logged(adapter, error, Outcome.CHANGED)
        except _NotFiniteError as error:
            return _logged(adapter, error, Outcome.NOT_FINITE)
        except trial.WrongResultError as error:
            return _logged(adapter, error, Outcome.SELF_TEST_FAILED)
        return Outcome.LOADED

    @cached_property
    def _targets(self) -> Targets:
        if self._model is None:  # preflight refuses the adapters of such a model
            raise CheckpointError("this model takes no adapters")
        return Targets(self._model.spec)

    def _size_of(self, terms: Mapping[str, Term]) -> int:
        assert self._model
        matrices = [matrix for own, _ in self._model.layers for matrix in own if matrix.module in terms]
        elements = sum(terms[each.module].a.shape[0] * (each.row_count + len(each.columns)) for each in matrices)
        return elements * self._backend.settings.adapter_dtype.itemsize

    def _has_room_for(self, size: int) -> bool:
        beyond_the_plan = sum(self._sizes.values()) + size - self.planned_bytes
        if self.spare_on_a_gpu is None:
            return beyond_the_plan <= _SPARE_ON_A_CPU or not self._sizes
        return beyond_the_plan <= self.spare_on_a_gpu

    def _read(self, adapter: Adapter, terms: Mapping[str, Term]) -> bytearray:
        """A copy, since a mapped file could change under the kernels."""
        digest = start_digest(terms)
        content = bytearray()
        for chunk in chunks_of(Path(adapter.path)):
            digest.update(chunk)
            content += chunk
            self._progress.advance()
        if digest.digest() != adapter.digest:
            raise CheckpointError(f"{adapter.path} or its {CONFIG_FILE} has changed since the server checked it")
        return content

    def _attach(self, slot: int, terms: Mapping[str, Term], content: bytearray) -> None:
        assert self._model
        dtype = self._backend.settings.adapter_dtype
        for matrices, layer in self._model.layers:
            own = [
                _cut(terms[each.module], each, content, dtype) if each.module in terms else None for each in matrices
            ]
            if any(own):
                layer.attach(slot, own)
                self._progress.advance()


def _cut(term: Term, matrix: MatrixSlice, content: bytearray, dtype: torch.dtype) -> LowRank:
    """A is cut like the matrix's inputs, and B like its outputs. The ranks' sum then needs nothing more."""
    a = view_of(term.a, content)[:, matrix.columns.start : matrix.columns.stop].to(dtype, copy=True)
    whole_b = view_of(term.b, content)
    b = torch.cat([whole_b[rows.start : rows.stop] for rows in matrix.rows]).float().mul_(term.scale).to(dtype)
    # On a GPU, other rows are multiplied with these too, and zero times infinity would spoil them.
    if not (a.isfinite().all() and b.isfinite().all()):
        raise _NotFiniteError(f"its term for {matrix.module} has numbers that are not finite in {dtype}")
    return LowRank(a, b)


def _state_of_files(weights: Path) -> list[tuple[int, int, int]]:
    states = []
    for path in (weights, weights.with_name(CONFIG_FILE)):
        with suppress(OSError):
            stat = path.stat()
            states.append((stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return states


def _logged(adapter: Adapter, error: Exception, outcome: Outcome) -> Outcome:
    log.warning("an adapter cannot be loaded", extra={"adapter": adapter.name, "reason": str(error)})
    return outcome
