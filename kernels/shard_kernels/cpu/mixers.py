"""The operations that mix tokens, and so remember them from step to step: attention and Gated DeltaNet."""

from ctypes import addressof
from functools import cached_property

import numpy
import torch
from torch import Tensor

from shard_kernels.cpu import native
from shard_kernels.cpu.binding import Binding
from shard_kernels.interface import Attention, AttentionOp, DeltaNet, RecurrentOp, lazy_zeros
from shard_kernels.page_table import Spans


class CpuMetadata:
    """A step's metadata. It owns the arrays that its structure points to."""

    def __init__(self, spans: Spans) -> None:
        self.spans = spans
        self._table = spans.table.host
        first_entries = spans.seats * spans.table.width
        columns = [spans.first_rows[:-1], spans.lengths, spans.starts, first_entries]  # as Span in src/kv_cache.h
        self._columns = numpy.array(columns, numpy.int32).T.copy()
        self.rows = int(spans.first_rows[-1])
        self._structure = native.Step(self._columns.ctypes.data, self._table.ctypes.data, len(spans), self.rows)
        self.address = addressof(self._structure)

    @cached_property
    def detailed_address(self) -> int:
        """Of the structure with the fields that most models never read, and so should not pay for."""
        names = ("rotary_positions", "last_keys", "state_slots")
        self._details = {name: numpy.ascontiguousarray(getattr(self.spans, name), numpy.int64) for name in names}
        for name, array in self._details.items():
            setattr(self._structure, name, array.ctypes.data)
        return self.address


class _Cache:
    """The pages of a layer, and of the later layers that read them."""

    def __init__(self) -> None:
        self._users: list[native.Attention] = []
        self._pages = torch.empty(0)

    def add_user(self, structure: native.Attention) -> None:
        self._users.append(structure)
        structure.cache = self._pages.data_ptr()

    def allocate(self, pages: int, page_words: int) -> None:
        self._pages = lazy_zeros((pages, page_words), torch.float32, torch.device("cpu"))
        for structure in self._users:
            structure.cache = self._pages.data_ptr()


class CpuAttention(AttentionOp):
    def __init__(self, binding: Binding, spec: Attention, cache: _Cache | None = None) -> None:
        self.spec = spec
        self._binding = binding
        self._out = binding.buffer("attention", spec.heads * spec.value_dim)
        self._needs_details = bool(spec.rotary_axes) or spec.sees_ahead
        structure = native.Attention(
            thread_pool=binding.thread_pool,
            query_norm=binding.keep_norm(spec.query_norm),
            key_norm=binding.keep_norm(spec.key_norm),
            value_norm=binding.keep_norm(spec.value_norm),
            sinks=binding.keep_floats(spec.sinks),
            rotary=binding.keep_floats(spec.rotary),
            rotary_axes=binding.keep_tensor(torch.tensor(spec.rotary_axes)) if spec.rotary_axes else None,
            rotary_dim=0 if spec.rotary is None else spec.rotary.shape[1],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            latent_dim=spec.latent_dim,
            window=spec.window,
            sees_ahead=spec.sees_ahead,
            queries_only=spec.queries_only,
            rounds=binding.settings.rounds_activations,
            scale=spec.scale,
            softcap=spec.softcap,
        )
        if spec.rotary_axes and 2 * len(spec.rotary_axes) != structure.rotary_dim:
            raise ValueError(f"{len(spec.rotary_axes)} axes do not fit {structure.rotary_dim // 2} rotated pairs")
        self._address = binding.keep_structure(structure)
        self._cache = cache or _Cache()
        self._cache.add_user(structure)

    def allocate(self, pages: int) -> None:
        self._cache.allocate(pages, self._binding.library.sk_page_words(self._address))

    def share(self, spec: Attention) -> AttentionOp:
        own = self.spec
        if (spec.kv_heads, spec.head_dim, spec.latent_dim) != (own.kv_heads, own.head_dim, own.latent_dim):
            raise ValueError("layers that share a cache must have the same number and size of KV heads")
        return CpuAttention(self._binding, spec, self._cache)

    def __call__(self, qkv: Tensor, metadata: CpuMetadata) -> Tensor:
        out = self._out
        if out.rows != metadata.rows:
            out.resize(metadata.rows)
        qkv = qkv.contiguous()
        step = metadata.detailed_address if self._needs_details else metadata.address
        self._binding.library.sk_attention(self._address, step, qkv.data_ptr(), out.address)
        return out.tensor


class CpuDeltaNet(RecurrentOp):
    def __init__(self, binding: Binding, spec: DeltaNet) -> None:
        super().__init__(spec, binding.settings)
        self._binding = binding
        self._out = binding.buffer("delta_net", spec.value_width)
        self._structure = native.DeltaNet(
            thread_pool=binding.thread_pool,
            convolution=binding.keep_floats(spec.convolution.T),
            decay_rates=binding.keep_floats(spec.decay_rates),
            step_biases=binding.keep_floats(spec.step_biases),
            norm=binding.keep_norm(spec.norm),
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            taps=spec.convolution.shape[1],
        )
        self._address = addressof(self._structure)

    def __call__(self, qkv: Tensor, gates: Tensor, metadata: CpuMetadata) -> Tensor:
        out = self._out
        if out.rows != metadata.rows:
            out.resize(metadata.rows)
        qkv = qkv.contiguous()
        gates = gates.contiguous()
        self._structure.states = self.states.data_ptr()
        step = metadata.detailed_address
        self._binding.library.sk_delta_net(self._address, step, qkv.data_ptr(), gates.data_ptr(), out.address)
        return out.tensor
