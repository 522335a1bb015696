"""Packs a quantised matrix, or a rank's inputs of it, from tensors with one row for each output."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shard_kernels.packed.scheme import LEAST_GROUP, PANEL, PLANES, RUN, Scheme, round_up
from shard_kernels.packed.weight import PackedWeight, byte_mask

# So many weights are packed at a time. That bounds the memory, and on a CPU it stays in the cache.
_SLAB_WEIGHTS = {"cpu": 1 << 19, "cuda": 1 << 25}


@dataclass(frozen=True)
class Quantised:
    """Some outputs of a matrix, with a code in each byte. The scheme says which tensors there are."""

    scheme: Scheme
    codes: Tensor  # uint8 [output, input]
    scales: Tensor  # [output, group], like zeros and minimums; exact in the scheme's type
    zeros: Tensor | None = None  # from -128 to 127
    minimums: Tensor | None = None
    multipliers: Tensor | None = None  # from -128 to 127; [output, block], like minimum_multipliers
    minimum_multipliers: Tensor | None = None
    row_scales: Tensor | None = None  # [output, 1]
    groups: Tensor | None = None  # [input]: the group of each, if they are not consecutive. Then there are no blocks.


def pack(read: Callable[[range], Quantised], outputs: int, columns: range) -> PackedWeight:
    """`read` gives any range of the outputs. `columns` says which of the inputs that it gives are wanted.

    The result is on the device of what `read` gives.
    """
    sample = read(range(1))
    cut = _Cut(sample, columns)
    slab_rows = round_up(max(1, _SLAB_WEIGHTS[sample.codes.device.type] // sample.codes.shape[1]), PANEL)
    panels = round_up(outputs, PANEL) // PANEL
    whole: dict[str, Tensor] = {}
    for start in range(0, outputs, slab_rows):
        slab = read(range(start, min(outputs, start + slab_rows)))
        for name, rows in cut.pack_rows(slab).items():
            if name not in whole:
                whole[name] = rows.new_empty(panels, *rows.shape[1:], PANEL)
            in_panels = _in_panels(rows)
            whole[name][start // PANEL :][: len(in_panels)] = in_panels
    return PackedWeight(cut.scheme, outputs, len(columns), order=cut.order, **whole)


class _Cut:
    """Where each packed column, group and block comes from."""

    def __init__(self, sample: Quantised, columns: range) -> None:
        stored = sample.scheme
        self._columns = columns
        inputs = torch.arange(columns.start, columns.stop, device=sample.codes.device)
        groups = inputs // stored.group if stored.group else torch.zeros_like(inputs)
        is_scattered = False
        if sample.groups is not None and not torch.equal(sample.groups[inputs].long(), groups):
            groups = sample.groups[inputs].long()
            is_scattered = True

        self.order: Tensor | None = None
        if is_scattered or not stored.is_cut_cleanly(columns):
            has_whole_groups = is_scattered and bool((groups.bincount() % stored.group == 0).all())
            self.scheme = stored if has_whole_groups else stored.for_cut(columns, is_scattered=True)
            self.order = _gathering_order(inputs // stored.block if stored.block else groups)
            sources = self.order.long()
        else:
            self.scheme = stored.for_cut(columns)
            sources = torch.arange(round_up(len(columns), RUN), device=inputs.device)
        # Padding takes the last input's codes and scales, which are as good as any.
        sources = sources.clamp(max=len(columns) - 1)
        self._inputs = inputs[sources]
        self._groups = groups[sources][:: self.scheme.group or len(sources)]
        self._blocks = self._inputs[:: self.scheme.block] // stored.block if stored.block else self._groups

    def pack_rows(self, slab: Quantised) -> dict[str, Tensor]:
        """The tensors of a `PackedWeight`, still with one row for each output."""
        if self.order is None and len(self._columns) % RUN == 0:
            codes = slab.codes[:, self._columns.start : self._columns.stop]
        else:
            codes = slab.codes[:, self._inputs]
        tensors = {"codes": _pack_codes(codes, self.scheme.bits)}
        scale_type = getattr(torch, self.scheme.scale_type)
        for name, dtype, entries in (
            ("scales", scale_type, self._groups),
            ("zeros", torch.int8, self._groups),
            ("minimums", scale_type, self._groups),
            ("multipliers", torch.int8, self._blocks),
            ("minimum_multipliers", torch.int8, self._blocks),
        ):
            if (tensor := getattr(slab, name)) is not None:
                tensors[name] = tensor.index_select(1, entries).to(dtype)
        if slab.row_scales is not None:
            tensors["row_scales"] = slab.row_scales.float()
        return tensors


def _gathering_order(keys: Tensor) -> Tensor:
    """Brings the inputs with the same key together, and pads each such set to whole groups of the least size."""
    sorted_keys, by_key = keys.sort(stable=True)
    counts = torch.unique_consecutive(sorted_keys, return_counts=True)[1]
    padding = -counts % LEAST_GROUP
    padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
    order = keys.new_full((round_up(len(keys) + int(padding.sum()), RUN),), len(keys))
    order[torch.arange(len(keys), device=keys.device) + padding_before] = by_key
    return order.int()


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [row, width] to int32 [row, run, bits]."""
    quads = codes.clone(memory_format=torch.contiguous_format).view(torch.int32).view(len(codes), -1, RUN // 4)
    planes = []
    lowest_bit = 0
    for width in PLANES[bits]:
        by_word = torch.unflatten((quads >> lowest_bit) & byte_mask(width), 2, (width, -1))
        words = by_word[..., 0]
        for index in range(1, 8 // width):
            words = words | by_word[..., index] << index * width
        planes.append(words)
        lowest_bit += width
    return torch.cat(planes, dim=2)


def _in_panels(rows: Tensor) -> Tensor:
    """From [output, ...] to [panel, ..., PANEL]."""
    if missing := -len(rows) % PANEL:
        rows = torch.cat([rows, rows[-1:].expand(missing, *rows.shape[1:])])
    return torch.unflatten(rows, 0, (-1, PANEL)).movedim(1, -1)
