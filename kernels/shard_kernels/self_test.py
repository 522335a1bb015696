"""Creates a back end, and tests it against the reference before it is trusted with a request."""

import ctypes
import pkgutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shard_kernels.experts.definition import Choices, Experts, Router
from shard_kernels.experts.trial import random_choices, random_experts, random_router, rows_without_near_ties
from shard_kernels.interface import Attention, Backend, BackendSettings, Linear, Norm
from shard_kernels.packed.scheme import LEAST_GROUP, Scheme
from shard_kernels.packed.trial import pack_whole, random_quantised
from shard_kernels.page_table import PageTable, Span, Spans
from shard_kernels.paged import PagedBackend
from shard_kernels.recurrent.trial import random_delta_net
from shard_kernels.reference import ReferenceBackend
from shard_kernels.sampling import definition, trial
from shard_kernels.selection import BACKENDS
from shard_kernels.transfer import upload_array
from shard_kernels.weights import FloatWeight

# The largest error allowed, as a fraction of the largest value.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
# Sizes that leave a remainder in every kernel's tiles.
_INPUTS = 72
_PACKED_INPUTS = 336
_LARGEST_BYTE = 127
_OUTPUTS = 40
_NORM_ROWS = 9
_FLOAT_CASES = ((torch.bfloat16, 1), (torch.bfloat16, 14), (torch.float16, 7), (torch.float32, 7))  # type, rows
_QUANTISED_ROWS = (1, 20, 260)  # each takes another path on a GPU
_LONG_CONTEXT = 320  # keys, which a GPU splits among several programs
_LONG_CHUNK = 20
_WINDOW = 250
_IMAGE_TOKENS = 7
_ROUTED_ROWS = 16
_EXPERTS = 3
_TOP_K = 2
_EXPERT_WIDTH = 80
_EXPERT_SIZE = 48
_EXPERT_ROWS = (1, 26)  # each takes another path on a GPU
_RECURRENT_PROMPT = 67  # more than one chunk
_VOCABULARY = 9001


class SelfTestError(Exception):
    pass


@dataclass(frozen=True)
class ExpertsUsed:
    activation: str
    scheme: Scheme | None = None  # for floats
    has_biases: bool = False


@dataclass(frozen=True)
class DeltaNetUsed:
    key_dim: int
    value_dim: int
    taps: int


@dataclass(frozen=True)
class KernelsUsed:
    """What a model will ask of a back end, and so what the self-test runs.

    The tensors in its descriptions only say what there is, and how wide. The self-test draws its own.
    """

    attentions: Sequence[Attention]
    activations: Collection[str]
    schemes: Collection[Scheme] = ()  # of its packed matrices
    routers: Sequence[Router] = ()
    experts: Collection[ExpertsUsed] = ()
    delta_nets: Collection[DeltaNetUsed] = ()
    head_linear: bool = False


def create_backend(name: str, settings: BackendSettings) -> Backend:
    backend: Backend = pkgutil.resolve_name(BACKENDS[name].implementation)(settings)
    return backend


def self_test(name: str, settings: BackendSettings, used: KernelsUsed) -> None:
    """Runs each operation on random data, with the model's own head layouts. Raises if a result is wrong."""
    exact = replace(settings, dtype=torch.float32, weight_dtype=torch.float32, narrow_products=False)
    expected = _TestRun(ReferenceBackend(exact)).run(used)
    backend = create_backend(name, settings)
    computed = _TestRun(backend).run(used)
    for (operation, result), (_, reference) in zip(computed, expected, strict=True):
        # The inputs of a product are drawn so that rounding leaves them alone. The softmax's weights cannot be, nor
        # can the inputs of an expert's second product.
        is_rounded = settings.rounds_activations and operation.endswith(("attention", "through experts"))
        tolerance = _TOLERANCE[torch.bfloat16 if is_rounded else settings.coarsest_dtype]
        error = float((result - reference).abs().max() / reference.abs().max())
        if not error <= tolerance:  # written so that a NaN fails too
            raise SelfTestError(
                f"back end {name} computes {operation} wrongly: it is off by {error:.2g} of the largest value, "
                f"and {tolerance:g} is allowed"
            )
    _test_sampling(name, backend)


def _test_sampling(name: str, backend: Backend) -> None:
    logits, request = trial.make_trial(len(trial.CASES), _VOCABULARY, backend.settings.device)
    expected = definition.choose_tokens(logits, request)
    chosen = backend.choose_tokens(upload_array(logits, backend.settings.device), request).tolist()
    for case, token, right_token in zip(trial.CASES, chosen, expected, strict=True):
        if token != right_token:
            raise SelfTestError(f"back end {name} samples wrongly with {case}: it took {token}, and not {right_token}")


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
        for scheme in used.schemes:
            self._packed_products(scheme)
        for attention in used.attentions:
            self._attention(attention)
        for router in used.routers:
            self._router(router)
        for experts in used.experts:
            self._experts(experts)
        for delta_net in used.delta_nets:
            self._delta_net(delta_net)
        if used.head_linear:
            self._head_linear()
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

    def _packed_products(self, scheme: Scheme) -> None:
        weight = pack_whole(random_quantised(scheme, _OUTPUTS, _PACKED_INPUTS, self._generator))
        product = self._backend.linear(Linear([weight]))
        for rows in _QUANTISED_ROWS:
            x = self._random(rows, _PACKED_INPUTS)
            x[:, ::LEAST_GROUP] = _LARGEST_BYTE / 64  # so that each stretch of x is exact in 8 bits
            self._keep(f"a product of {rows} rows with {scheme}", product(x.clamp_(min=-_LARGEST_BYTE / 64)))

    def _attention(self, spec: Attention) -> None:
        """Two sequences go through a step of each kind. A window, if there is one, ends inside the long contexts."""
        page = self._backend.settings.page_size
        # A long context is the same two full pages many times over, unevenly, which saves computing one.
        repeats = max(3, _LONG_CONTEXT // page)
        long_pages = [3] * (repeats // 3) + [1] * (repeats - repeats // 3) + [4, 5]
        long = repeats * page
        short_pages = [2]
        steps = {
            "prefill": [Span(0, 2 * page + 3, [3, 1, 0]), Span(0, 2, short_pages)],
            "mixed": [Span(2 * page + 3, 1, [3, 1, 0]), Span(2, 5, short_pages)],
            "long prefill": [Span(long, _LONG_CHUNK, long_pages)],
            "decode": [Span(long + _LONG_CHUNK, 1, long_pages), Span(7, 1, short_pages)],
        }

        spec = self._with_random_weights(spec, positions=long + 2 * page)
        owner_spec = replace(spec, queries_only=False, key_norm=spec.query_norm) if spec.queries_only else spec
        owner = self._backend.attention(owner_spec)
        owner.allocate(6)
        attention = owner.share(spec) if spec.queries_only else owner
        for name, layout in steps.items():
            spans = _with_images(Spans.of(layout, page, self._backend.settings.device))
            metadata = self._backend.begin(spans)
            if spec.queries_only:
                owner(self._random(len(spans.positions), owner_spec.qkv_width), metadata)
            qkv = self._random(len(spans.positions), spec.qkv_width)
            self._keep(f"{name} attention", attention(qkv.clone(), metadata))

        elsewhere = Spans(spans.table, [1, 1], [8, 9], [1, 1])
        metadata = self._as_in_a_graph(spans, elsewhere, lambda recorded: attention(qkv.clone(), recorded))
        self._keep("replayed attention", attention(qkv, metadata))

    def _as_in_a_graph(self, spans: Spans, recorded: Spans, run: Callable[[Any], Tensor]) -> Any:
        """Metadata for a decode step, which was made and first used for other spans."""
        if not isinstance(self._backend, PagedBackend):
            return self._backend.begin(spans)
        metadata = self._backend.begin_replayed(recorded)
        run(metadata)
        metadata.refill(spans)
        return metadata

    def _with_random_weights(self, spec: Attention, positions: int) -> Attention:
        if spec.rotary is not None:
            spec = replace(spec, rotary=self._random(positions, spec.rotary.shape[1]).float() / 2)
        if spec.sinks is not None:  # high enough to matter beside a long context
            spec = replace(spec, sinks=self._random(spec.heads) + 5)
        norms: dict[str, Any] = {
            name: replace(value, weight=self._random(spec.head_dim))
            for name, value in vars(spec).items()
            if isinstance(value, Norm)
        }
        scale = min(spec.scale, spec.head_dim**-0.5)  # with more, random scores are so large that rounding shows
        return replace(spec, scale=scale, window=min(spec.window, _WINDOW), **norms)

    def _router(self, like: Router) -> None:
        settings = self._backend.settings
        spec = random_router(like, _INPUTS, self._generator)
        x = rows_without_near_ties(spec, self._random(_ROUTED_ROWS, _INPUTS).cpu())
        experts, weights = self._backend.router(spec)(x.to(settings.device))
        is_chosen = experts[:, :, None] == torch.arange(len(spec.weight), device=settings.device)
        self._keep("the choice of experts", (is_chosen * weights[:, :, None]).sum(dim=1))

    def _experts(self, used: ExpertsUsed) -> None:
        schemes = [used.scheme] * _EXPERTS
        experts = random_experts(schemes, _EXPERT_WIDTH, _EXPERT_SIZE, self._generator, has_biases=used.has_biases)
        mix = self._backend.experts(Experts(experts, used.activation, _TOP_K))
        for rows in _EXPERT_ROWS:
            choices = random_choices(rows, _EXPERTS, _TOP_K, self._generator)
            on_the_device = Choices(*(each.to(self._backend.settings.device) for each in choices))
            result = mix(self._random(rows, _EXPERT_WIDTH), on_the_device)
            self._keep(f"{rows} rows with {used.scheme or 'float weights'} through experts", result)

    def _delta_net(self, used: DeltaNetUsed) -> None:
        """Two sequences go through a step of each kind, in slots that are not their seats."""
        settings = self._backend.settings
        spec = random_delta_net(2, 4, used.key_dim, used.value_dim, used.taps, self._generator)
        recurrence = self._backend.delta_net(spec)
        recurrence.allocate(3)
        recurrence.states.fill_(torch.nan)
        table = PageTable(2, 2 * _RECURRENT_PROMPT, settings.page_size, settings.device)
        padding = Spans(table, [0, 0], [0, 0], [1, 1], state_slots=[1, 1])

        def inputs(rows: int) -> tuple[Tensor, Tensor]:
            return self._random(rows, spec.channels), self._random(rows, spec.value_width + 2 * spec.value_heads)

        for name, starts, lengths in (
            ("prefill", [0, 0], [_RECURRENT_PROMPT, 2]),
            ("mixed", [_RECURRENT_PROMPT, 2], [1, 5]),
        ):
            spans = Spans(table, [0, 1], starts, lengths, state_slots=[2, 0])
            self._keep(f"{name} recurrence", recurrence(*inputs(sum(lengths)), self._backend.begin(spans)))

        spans = Spans(table, [1, 0], [7, _RECURRENT_PROMPT + 1], [1, 1], state_slots=[0, 2])
        qkv, gates = inputs(2)
        metadata = self._as_in_a_graph(
            spans, padding, lambda recorded: recurrence(qkv.clone(), gates.clone(), recorded)
        )
        self._keep("replayed recurrence", recurrence(qkv, gates, metadata))

    def _head_linear(self) -> None:
        heads = 3
        product = self._backend.head_linear(self._random(heads, _OUTPUTS, _INPUTS) / 8)
        for rows in (1, 14):
            self._keep(f"a product of {rows} rows head by head", product(self._random(rows, heads * _INPUTS)))

    def _random(self, *shape: int) -> Tensor:
        """Values that are exact in every type, so that both back ends get the same numbers."""
        values = torch.randint(-64, 64, shape, generator=self._generator) / 32
        return values.to(self._backend.settings.device, self._backend.settings.dtype)

    def _keep(self, operation: str, result: Tensor) -> None:
        self._results.append((operation, result.to("cpu", torch.float32, copy=True)))
        if address := self._backend.settings.progress_address:  # each operation may have taken seconds to compile
            ctypes.c_uint64.from_address(address).value += 1


def _with_images(spans: Spans) -> Spans:
    """Each few positions see each other, and a row's three rotary positions differ. Other attention reads neither."""
    positions = spans.positions
    ends = (spans.starts + spans.lengths).repeat(spans.lengths)
    last_keys = (positions - positions % _IMAGE_TOKENS + _IMAGE_TOKENS).clip(max=ends) - 1
    rotary_positions = [positions // 2, positions // _IMAGE_TOKENS, positions % _IMAGE_TOKENS]
    return Spans(
        spans.table, spans.seats, spans.starts, spans.lengths, rotary_positions=rotary_positions, last_keys=last_keys
    )
