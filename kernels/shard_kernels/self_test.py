"""Creates a back end, and tests it against the reference before it is trusted with a request."""

import pkgutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from shard_kernels.interface import Attention, Backend, BackendSettings, Linear, Norm
from shard_kernels.reference import ReferenceBackend
from shard_kernels.selection import BACKENDS
from shard_kernels.weights import FORMS, FloatWeight

# The largest error allowed, as a fraction of the largest value.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Sizes that leave a remainder in every kernel's tiles.
_INPUTS = 72
_OUTPUTS = 40
_NORM_ROWS = 9
_FLOAT_CASES = ((torch.bfloat16, 1), (torch.bfloat16, 14), (torch.float16, 7), (torch.float32, 7))  # type, rows
_QUANTISED_ROWS = (1, 20)


class SelfTestError(Exception):
    pass


@dataclass(frozen=True)
class KernelsUsed:
    """What a model will ask of a back end, and so what the self-test runs."""

    attentions: Sequence[Attention]
    activations: Collection[str]
    weight_form: str = "float"


def create_backend(name: str, settings: BackendSettings) -> Backend:
    backend: Backend = pkgutil.resolve_name(BACKENDS[name].implementation)(settings)
    return backend


def self_test(name: str, settings: BackendSettings, used: KernelsUsed) -> None:
    """Runs each operation on random data, with the model's own head layouts. Raises if a result is wrong."""
    exact = replace(settings, dtype=torch.float32, weight_dtype=torch.float32)
    expected = _TestRun(ReferenceBackend(exact)).run(used)
    computed = _TestRun(create_backend(name, settings)).run(used)
    tolerance = _TOLERANCE[settings.dtype]
    for (operation, result), (_, reference) in zip(computed, expected, strict=True):
        error = float((result - reference).abs().max() / reference.abs().max())
        if not error <= tolerance:  # written so that a NaN fails too
            raise SelfTestError(
                f"back end {name} computes {operation} wrongly: it is off by {error:.2g} of the largest value, "
                f"and {tolerance:g} is allowed"
            )


class _Span(NamedTuple):
    start: int
    length: int
    pages: Sequence[int]


class _TestRun:
    """Runs the operations on one back end. Every run draws the same numbers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._generator = torch.Generator().manual_seed(0)
        self._results: list[tuple[str, Tensor]] = []

    def run(self, used: KernelsUsed) -> list[tuple[str, Tensor]]:
        """Each operation in words, with its result."""
        self._norms()
        for activation in used.activations:
            self._float_products(activation)
        if used.weight_form != "float":
            self._quantised_products(used.weight_form)
        for attention in used.attentions:
            self._attention(attention)
        return self._results

    def _norms(self) -> None:
        for name, centered in (("RMS norm", False), ("layer norm", True)):
            weight = self._random(_INPUTS)
            bias = self._random(_INPUTS) if centered else None
            norm = self._backend.norm(Norm(weight, bias, 1e-5, centered))
            self._keep(name, norm(self._random(_NORM_ROWS, _INPUTS), self._random(_NORM_ROWS, _INPUTS)))

    def _float_products(self, activation: str) -> None:
        for stored, rows in _FLOAT_CASES:
            weights = [FloatWeight((self._random(_OUTPUTS, _INPUTS) / 8).to(stored)) for _ in range(2)]
            biases = [self._random(_OUTPUTS) for _ in range(2)]
            product = self._backend.linear(Linear(weights, biases, activation, gated=True))
            self._keep(f"a product of {rows} rows with {stored}", product(self._random(rows, _INPUTS)))

    def _quantised_products(self, form: str) -> None:
        for rows in _QUANTISED_ROWS:
            weight = FORMS[form].from_floats(self._random(_OUTPUTS, _INPUTS))
            product = self._backend.linear(Linear([weight]))
            self._keep(f"the {form} product of {rows} rows", product(self._random(rows, _INPUTS)))

    def _attention(self, spec: Attention) -> None:
        """Two sequences go through three steps. The first crosses a page, and a window ends inside it."""
        page = self._backend.settings.page_size
        if spec.rotary is not None:
            spec = replace(spec, rotary=self._random(2 * page, spec.rotary.shape[1]).float() / 2)
        attention = self._backend.attention(replace(spec, window=min(spec.window, page // 2)))
        attention.allocate(4)
        long_pages = [3, 1]
        short_pages = [2]
        steps = {
            "prefill": [_Span(0, page + 3, long_pages), _Span(0, 2, short_pages)],
            "mixed": [_Span(page + 3, 1, long_pages), _Span(2, 5, short_pages)],
            "decode": [_Span(page + 4, 1, long_pages), _Span(7, 1, short_pages)],
        }
        for name, spans in steps.items():
            qkv = self._random(sum(span.length for span in spans), spec.qkv_width)
            self._keep(f"{name} attention", attention(qkv, self._backend.begin(spans)))

    def _random(self, *shape: int) -> Tensor:
        """Values that are exact in every type, so that both back ends get the same numbers."""
        values = torch.randint(-64, 64, shape, generator=self._generator) / 32
        return values.to(self._backend.settings.device, self._backend.settings.dtype)

    def _keep(self, operation: str, result: Tensor) -> None:
        self._results.append((operation, result.to("cpu", torch.float32, copy=True)))
