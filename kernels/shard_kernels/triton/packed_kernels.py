"""The Triton kernels that read packed matrices. packed/weight.py defines the layout, and kernels.py the conventions.

Codes are unpacked with shifts and masks, so FP8 and FP4 need no support from the card. A weight is put together in
float32 and rounded once, so no factor of it can overflow or underflow 16 bits by itself.

A matrix's sizes are no compile-time constants, so all matrices of a scheme share a few compiled kernels.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
import triton
import triton.language as tl

from shard_kernels.packed import scheme

_PANEL = tl.constexpr(scheme.PANEL)
_RUN = tl.constexpr(scheme.RUN)
_EACH_BYTE = tl.constexpr(0x01010101)
# The float32 with these bits is that number. Its low bits count ones, which converts far quicker than a cast does.
_MAGIC_BITS = tl.constexpr(0x4B000000)
_MAGIC = tl.constexpr(float(1 << 23))


@triton.jit(do_not_specialize=["rows", "outputs", "runs", "inputs_per_split"])
def packed_product(
    x,  # [rows, inputs], already in the matrix's order
    out,  # [split, rows, outputs]
    rows,
    inputs,
    outputs,
    runs,
    inputs_per_split,  # a multiple of BLOCK_K
    tensors,  # those of the matrix, as `_weights` takes them
    SCHEME: tl.constexpr,  # a `KernelScheme`
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """out = x weights^T, over one split of the inputs. The grid is (block of rows, block of outputs, split).

    The weights are the left operand, which tensor cores take from registers, and whose side may not be short.
    """
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    first_output = tl.program_id(1) * BLOCK_N
    panel, lane = _panels_and_lanes(first_output, outputs, BLOCK_N)
    split = tl.program_id(2)
    is_row = (row < rows)[None, :]

    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    first = split * inputs_per_split
    for offset in range(0, tl.minimum(inputs_per_split, inputs - first), BLOCK_K):
        start = tl.multiple_of(first + offset, BLOCK_K)
        column = (start + tl.arange(0, BLOCK_K))[:, None]
        x_block = tl.load(x + row[None, :] * inputs + column, mask=is_row & (column < inputs), other=0.0)
        weights = _weights(tensors, panel, lane, start, runs, SCHEME, BLOCK_K)
        sums = tl.dot(weights.to(x_block.dtype), x_block, sums)

    stored = (first_output + tl.arange(0, BLOCK_N))[:, None]
    out_rows = (split * rows + row).to(tl.int64)[None, :]
    tl.store(out + out_rows * outputs + stored, sums, mask=is_row & (stored < outputs))


@triton.jit(do_not_specialize=["count", "splits"])
def sum_splits(
    parts,  # float32 [splits, count]
    out,  # [count]
    count,
    splits,
    BLOCK: tl.constexpr,
):
    """Adds in a fixed order, which atomic additions would not. The grid is (block,)."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    sums = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        sums += tl.load(parts + split * count + offsets, mask=mask, other=0.0)
    tl.store(out + offsets, sums, mask=mask)


@triton.jit(do_not_specialize=["first", "count", "runs"], do_not_specialize_on_alignment=["indices"])
def unpack_rows(
    out,  # [count, columns]
    indices,  # [count]: the outputs that are wanted. If None, they are those from `first` on, the first of a panel.
    first,
    count,
    columns,
    runs,
    tensors,
    SCHEME: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """The weights of some outputs, as floats. The grid is (block of outputs, block of columns)."""
    first_row = tl.program_id(0) * BLOCK_N
    row = first_row + tl.arange(0, BLOCK_N)
    if indices is None:
        panel, lane = _panels_and_lanes(first + first_row, first + count, BLOCK_N)
    else:
        output = tl.load(indices + row, mask=row < count, other=0).to(tl.int32)
        panel = output // _PANEL
        lane = output % _PANEL
    start = tl.program_id(1) * BLOCK_K
    column = (start + tl.arange(0, BLOCK_K))[None, :]
    weights = _weights(tensors, panel, lane, start, runs, SCHEME, BLOCK_K)
    mask = (row < count)[:, None] & (column < columns)
    tl.store(out + row.to(tl.int64)[:, None] * columns + column, weights, mask=mask)


@triton.jit
def _panels_and_lanes(first, end, BLOCK_N: tl.constexpr):
    """Of a block of outputs. Panels past the end repeat the last one, so that no load needs a mask for them."""
    index = tl.arange(0, BLOCK_N)
    return tl.minimum(first // _PANEL + index // _PANEL, (end - 1) // _PANEL), index % _PANEL


@triton.jit
def _weights(tensors, panel, lane, start, runs, SCHEME: tl.constexpr, BLOCK_K: tl.constexpr):
    """float32 [output, BLOCK_K columns from `start` on]. Past the matrix's width they are finite."""
    codes, scales, zeros, minimums, multipliers, minimum_multipliers, row_scales = tensors
    OUTPUTS: tl.constexpr = panel.shape[0]
    STRETCH: tl.constexpr = min(SCHEME.stretch, BLOCK_K)
    width = runs * _RUN
    column = tl.minimum(start + tl.arange(0, BLOCK_K // STRETCH) * STRETCH, width - 1)
    by_group = _entries(panel, lane, column, width, SCHEME.group)
    by_block = _entries(panel, lane, column, width, SCHEME.block)

    factors = _load_scales(scales + by_group, SCHEME)
    if multipliers is not None:
        factors *= tl.load(multipliers + by_block).to(tl.float32)
    if row_scales is not None:
        row_scale = tl.load(row_scales + _entries(panel, lane, column, width, 0))
        factors *= row_scale

    words = codes + panel.to(tl.int64) * (runs * (SCHEME.bits * _PANEL)) + lane
    levels, centre = _levels(words, start, runs, SCHEME, BLOCK_K)
    if zeros is not None:
        centre = centre + tl.load(zeros + by_group).to(tl.float32)[:, :, None]
    weights = (levels.reshape(OUTPUTS, BLOCK_K // STRETCH, STRETCH) - centre) * factors[:, :, None]

    if minimums is not None:
        offsets = _load_scales(minimums + by_group, SCHEME)
        if minimum_multipliers is not None:
            offsets *= tl.load(minimum_multipliers + by_block).to(tl.float32)
        if row_scales is not None:
            offsets *= row_scale
        weights -= offsets[:, :, None]
    return weights.reshape(OUTPUTS, BLOCK_K)


@triton.jit
def _entries(panel, lane, column, width, SIZE: tl.constexpr):
    """[output, column]: offsets into a tensor with an entry for so many columns, or with one for all if SIZE is 0."""
    entry = panel[:, None]
    if SIZE > 0:
        entry = entry * tl.cdiv(width, SIZE) + (column // SIZE)[None, :]
    return entry * _PANEL + lane[:, None]


@triton.jit
def _load_scales(pointers, SCHEME: tl.constexpr):
    stored = tl.load(pointers)
    return _from_fp8(stored.to(tl.int32)) if SCHEME.has_fp8_scales else stored.to(tl.float32)


@triton.jit
def _levels(words, start, runs, SCHEME: tl.constexpr, BLOCK_K: tl.constexpr):
    """float32 [output, quad, 2, 2], and what must be taken off them. `words` points to each output's first."""
    LOW_BITS: tl.constexpr = SCHEME.low_bits
    quads = _plane(words, start, runs, SCHEME.bits, LOW_BITS, BLOCK_K)
    if SCHEME.bits > LOW_BITS:
        high = _plane(words + LOW_BITS * _PANEL, start, runs, SCHEME.bits, SCHEME.bits - LOW_BITS, BLOCK_K)
        quads |= high << LOW_BITS
    if SCHEME.has_table:
        quads = _look_up(quads, SCHEME)

    halves = tl.join(quads, quads >> 16)
    codes = tl.join(halves, halves >> 8) & 255
    if SCHEME.is_fp8:
        levels = _from_fp8(codes)
        centre = 0.0
    else:
        levels = (codes | _MAGIC_BITS).to(tl.float32, bitcast=True)
        centre = _MAGIC + SCHEME.centre
    return levels, centre


@triton.jit
def _plane(words, start, runs, BITS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr):
    """int32 [output, quad], with WIDTH bits of a code in each byte. Neighbouring outputs load neighbouring words."""
    index = tl.arange(0, BLOCK_K // _RUN * WIDTH)
    word = tl.minimum(start // _RUN + index // WIDTH, runs - 1) * BITS + index % WIDTH
    quads = tl.load(words[:, None] + (word * _PANEL)[None, :])
    # A join stays in a thread's own registers, where broadcasting would share a word out among threads.
    if WIDTH <= 4:
        quads = tl.join(quads, quads >> 4)
    if WIDTH <= 2:
        quads = tl.join(quads, quads >> 2)
    if WIDTH == 1:
        quads = tl.join(quads, quads >> 1)
    if WIDTH < 8:
        quads = quads.reshape(words.shape[0], BLOCK_K // 4) & (_EACH_BYTE * ((1 << WIDTH) - 1))
    return quads


@triton.jit
def _look_up(quads, SCHEME: tl.constexpr):
    """Replaces four codes at once with their bytes of the table, and touches no memory.

    Multiplications take the two low bits and masks the two high ones, which shares the work between two units.
    """
    bit_0 = quads & _EACH_BYTE
    bit_1 = (quads >> 1) & _EACH_BYTE
    has_bit_2 = ((quads >> 2) & _EACH_BYTE) * 255
    has_bit_3 = ((quads >> 3) & _EACH_BYTE) * 255
    low = _choose(has_bit_2, _one_of_four(bit_0, bit_1, SCHEME, 4), _one_of_four(bit_0, bit_1, SCHEME, 0))
    high = _choose(has_bit_2, _one_of_four(bit_0, bit_1, SCHEME, 12), _one_of_four(bit_0, bit_1, SCHEME, 8))
    return _choose(has_bit_3, high, low)


@triton.jit
def _one_of_four(bit_0, bit_1, SCHEME: tl.constexpr, FIRST: tl.constexpr):
    """Each byte's sum is an entry of the table, so whatever the terms carry into the next byte cancels out."""
    A: tl.constexpr = SCHEME.table[FIRST]
    B: tl.constexpr = SCHEME.table[FIRST + 1]
    C: tl.constexpr = SCHEME.table[FIRST + 2]
    D: tl.constexpr = SCHEME.table[FIRST + 3]
    first = tl.full(bit_0.shape, _EACH_BYTE, tl.int32) * A
    return first + bit_0 * (B - A) + bit_1 * (C - A) + (bit_0 & bit_1) * (D - C - B + A)


@triton.jit
def _choose(mask, where_set, elsewhere):
    return elsewhere ^ ((where_set ^ elsewhere) & mask)


@triton.jit
def _from_fp8(codes):
    """Puts the bits where float16 has them. That is the same number, subnormal or not, but for the exponent's bias."""
    bits = ((codes & 0x7F) << 7) | ((codes & 0x80) << 8)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
