"""The Triton kernels between attention and the matrix products.

Triton reads annotations as part of a kernel's signature, so only the compile-time constants carry one.

These hold for every kernel in this folder:
- Sums are in float32, whatever the type of the tensors.
- A BLOCK size is a power of two, as Triton requires. Masks hide the part of a block that lies outside a tensor.
- Keys and values are each laid out as [slot, KV_HEADS, DIM], and a token's slot is page * PAGE + position % PAGE.
  Offsets into them are 64-bit, since the cache can hold more than 2^31 elements.

Triton compiles a kernel again when an integer argument turns 1 or a multiple of 16, or a pointer's alignment changes.
The `do_not_specialize` options turn that off for the arguments that vary from step to step.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
import triton
import triton.language as tl

from shard_kernels import torch_ops

_SWIGLU_LIMIT = tl.constexpr(torch_ops.SWIGLU_LIMIT)
_SWIGLU_SLOPE = tl.constexpr(torch_ops.SWIGLU_SLOPE)


@triton.jit
def add_and_normalize(
    x,  # [row, WIDTH], like delta and out
    delta,
    weight,  # [WIDTH], like bias
    bias,
    out,
    eps,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
    CENTERED: tl.constexpr,  # layer norm with a bias if true, else RMS norm without one
    BLOCK: tl.constexpr,  # at least WIDTH
):
    """x += delta if ADD, and then out = norm(x). The grid is (row,)."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH

    row = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if ADD:
        row += tl.load(delta + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(x + offsets, row, mask=mask)
    if CENTERED:
        mean = tl.sum(row, 0) / WIDTH
        # The padding must stay zero, or it would count in the mean square.
        row = tl.where(mask, row - mean, 0.0)

    mean_square = tl.sum(row * row, 0) / WIDTH
    row *= tl.rsqrt(mean_square + eps)
    row *= tl.load(weight + columns, mask=mask, other=0.0)
    if CENTERED:
        row += tl.load(bias + columns, mask=mask, other=0.0)
    tl.store(out + offsets, row, mask=mask)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def rotate_and_cache(
    qkv,  # [row, query heads then key heads then value heads, DIM]
    queries,  # [row, HEADS, DIM]
    keys,
    values,
    positions,  # [axis, row]
    slots,  # [row]
    rotary,  # [position, ROTATED / 2 cosines and then as many sines]
    axes,  # [ROTATED]: the axis whose position turns each dimension, or None if there is only one
    query_weight,  # [DIM] for an RMS norm of each such head, or None; like the next two
    key_weight,
    value_weight,
    eps,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,  # 0 if there are only queries
    VALUE_HEADS: tl.constexpr,  # as many, or 0
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,  # how many of a head's first dimensions are rotated; 0 for none
    BLOCK_D: tl.constexpr,
):
    """Normalises and rotates one head of one token. The grid is (row, query heads then key heads).

    A query goes to `queries`. A key goes into the cache, and its value with it.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_D)
    source = qkv + (row * (HEADS + KEY_HEADS + VALUE_HEADS) + head) * DIM
    is_dim = dims < DIM

    angles = rotary
    if axes is not None:
        axis = tl.load(axes + dims, mask=dims < ROTATED, other=0)
        angles += tl.load(positions + axis * tl.num_programs(0) + row).to(tl.int64) * ROTATED
    elif ROTATED > 0:
        angles += tl.load(positions + row).to(tl.int64) * ROTATED

    if head < HEADS:
        query = _prepare_head(source, dims, query_weight, eps, angles, DIM, ROTATED)
        tl.store(queries + (row * HEADS + head) * DIM + dims, query, mask=is_dim)
    else:
        slot = tl.load(slots + row).to(tl.int64)
        cache_offsets = (slot * KEY_HEADS + head - HEADS) * DIM + dims
        key = _prepare_head(source, dims, key_weight, eps, angles, DIM, ROTATED)
        tl.store(keys + cache_offsets, key, mask=is_dim)
        if VALUE_HEADS > 0:
            value = _prepare_head(source + KEY_HEADS * DIM, dims, value_weight, eps, None, DIM, 0)
            tl.store(values + cache_offsets, value, mask=is_dim)


@triton.jit
def _prepare_head(source, dims, weight, eps, angles, DIM: tl.constexpr, ROTATED: tl.constexpr):
    """`angles` points to the row of the rotary table that turns each dimension."""
    is_dim = dims < DIM
    element = tl.load(source + dims, mask=is_dim, other=0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(element * element, 0) / DIM + eps)
        element *= scale * tl.load(weight + dims, mask=is_dim, other=0.0)

    if ROTATED > 0:
        # The rotary embedding pairs dimension i with dimension i + ROTATED / 2. Each element also loads its partner.
        is_rotated = dims < ROTATED
        partner_dims = tl.where(dims < ROTATED // 2, dims + ROTATED // 2, dims - ROTATED // 2)
        partner = tl.load(source + partner_dims, mask=is_rotated, other=0.0).to(tl.float32)
        if weight is not None:
            partner *= scale * tl.load(weight + partner_dims, mask=is_rotated, other=0.0)
        # A cosine of 1 and a sine of 0 leave the dimensions past ROTATED as they are.
        cosines = angles + tl.minimum(dims, partner_dims)
        cosine = tl.load(cosines, mask=is_rotated, other=1.0)
        sine = tl.load(cosines + ROTATED // 2, mask=is_rotated, other=0.0)
        element = element * cosine + tl.where(dims < partner_dims, -partner, partner) * sine
    return element


@triton.jit
def gate(
    x,  # [row, 2 * WIDTH]
    out,  # [row, WIDTH]
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,  # silu, gelu_tanh or clamped_swiglu
    BLOCK: tl.constexpr,
):
    """out = activation(the first half of a row) * its second half. The grid is (row, block of columns)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    first = tl.load(x + row * 2 * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    second = tl.load(x + (row * 2 + 1) * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)

    # Each activation is x * sigmoid(u). For SiLU u is x, and for GELU it is 2 sqrt(2 / pi) (x + 0.044715 x^3).
    u = first
    if ACTIVATION == "gelu_tanh":
        u = 1.59576912 * (first + 0.044715 * first * first * first)
    elif ACTIVATION == "clamped_swiglu":
        first = tl.minimum(first, _SWIGLU_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        second = tl.clamp(second, -_SWIGLU_LIMIT, _SWIGLU_LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
        u = _SWIGLU_SLOPE * first
    activated = first * tl.sigmoid(u)
    tl.store(out + row * WIDTH + columns, activated * second, mask=mask)
