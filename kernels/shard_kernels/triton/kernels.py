"""Device code. Triton reads annotations as part of a kernel's signature, so only constants carry one.

Sums are in fp32. Offsets into the cache are 64-bit, since it can hold more than 2^31 elements.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


# These vary from step to step. Left alone, Triton would compile anew when one turns 1 or a multiple of 16.
@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["first_rows", "key_counts"])
def paged_attention(
    queries, keys, values, out, log_sums, tiles, first_rows, key_counts, page_table, query_stride, table_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, SPLIT: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one sequence's queries for one KV head, and one share of the keys that they see."""
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence, first_query = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    first_row = tl.load(first_rows + sequence)
    length = tl.load(first_rows + sequence + 1) - first_row
    key_count = tl.load(key_counts + sequence)

    index, dims = first_query + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
    row, head = (first_row + index // GROUP).to(tl.int64), kv_head * GROUP + index % GROUP
    position = key_count - length + index // GROUP
    real = index < length * GROUP
    inside = real[:, None] & (dims < DIM)[None, :]
    query = tl.load(queries + (row * query_stride + head * DIM)[:, None] + dims[None, :], mask=inside, other=0.0)

    end = tl.minimum(key_count, key_count - length + (first_query + BLOCK_Q - 1) // GROUP + 1)
    begin = end * 0
    if WINDOW > 0:
        begin = tl.maximum(begin, key_count - length + first_query // GROUP + 1 - WINDOW)
    share = tl.cdiv(tl.cdiv(end - begin, splits), BLOCK_K) * BLOCK_K
    begin += split * share
    end = tl.minimum(end, begin + share)

    peak = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite, so that a fully masked block gives no NaN
    total, result = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for start in range(begin, end, BLOCK_K):
        at = start + tl.arange(0, BLOCK_K)
        page = tl.load(page_table + sequence * table_stride + at // PAGE, mask=at < end, other=0).to(tl.int64)
        offsets = (((page * PAGE + at % PAGE) * KV_HEADS + kv_head) * DIM)[:, None] + dims[None, :]
        filled = (at < end)[:, None] & (dims < DIM)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + offsets, mask=filled, other=0.0))) * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * _tanh(scores / SOFTCAP)
        age = position[:, None] - at[None, :]
        seen = (age >= 0) & (at < end)[None, :]
        if WINDOW > 0:
            seen = seen & (age < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        value = tl.load(values + offsets, mask=filled, other=0.0)
        result = result * decay[:, None] + tl.dot(weights.to(value.dtype), value)
        total, peak = total * decay + tl.sum(weights, 1), new_peak

    total = tl.where(total == 0, 1.0, total)  # a share with no keys: its result is 0, and its weight too
    place = (row * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(out + (place * DIM)[:, None] + dims[None, :], result / total[:, None], mask=inside)
    if SPLIT:
        tl.store(log_sums + place, peak + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(parts, log_sums, out, splits, DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr):
    query, split, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    logs = tl.load(log_sums + query * splits + split, mask=split < splits, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = (split < splits)[:, None] & (dims < DIM)[None, :]
    values = tl.load(parts + ((query * splits + split) * DIM)[:, None] + dims[None, :], mask=inside, other=0.0)
    tl.store(out + query * DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0), mask=dims < DIM)


@triton.jit
def add_and_normalize(
    x, delta, weight, bias, out, eps, WIDTH: tl.constexpr, ADD: tl.constexpr, CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if ADD:
        row += tl.load(delta + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(x + at, row, mask=inside)
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row, 0) / WIDTH, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + eps) * tl.load(weight + columns, mask=inside, other=0.0)
    if CENTERED:
        row += tl.load(bias + columns, mask=inside, other=0.0)
    tl.store(out + at, row, mask=inside)


@triton.jit(do_not_specialize_on_alignment=["positions", "slots"])
def admit(
    qkv, queries, keys, values, positions, slots, rotary, query_weight, key_weight, eps, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr, NORMS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One head of one token: normalises and rotates it, then files a query, or a key and its value."""
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_D)
    source, inside = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM, dims < DIM
    turned = dims < ROTATED
    partner = tl.where(dims < ROTATED // 2, dims + ROTATED // 2, dims - ROTATED // 2)
    own = tl.load(source + dims, mask=inside, other=0.0).to(tl.float32)
    other = tl.load(source + partner, mask=turned, other=0.0).to(tl.float32)
    if NORMS:
        weight = query_weight if head < HEADS else key_weight
        scale = tl.rsqrt(tl.sum(own * own, 0) / DIM + eps)
        own *= scale * tl.load(weight + dims, mask=inside, other=0.0)
        other *= scale * tl.load(weight + partner, mask=turned, other=0.0)
    if ROTATED > 0:
        angles = rotary + tl.load(positions + row).to(tl.int64) * ROTATED + tl.minimum(dims, partner)
        cosine, sine = tl.load(angles, mask=turned, other=1.0), tl.load(angles + ROTATED // 2, mask=turned, other=0.0)
        own = own * cosine + tl.where(dims < partner, -other, other) * sine
    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * DIM + dims, own, mask=inside)
    else:
        slot = (tl.load(slots + row).to(tl.int64) * KV_HEADS + head - HEADS) * DIM + dims
        tl.store(keys + slot, own, mask=inside)
        tl.store(values + slot, tl.load(source + KV_HEADS * DIM + dims, mask=inside), mask=inside)


@triton.jit
def gate(x, out, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr):
    """out = silu or tanh-GELU of a row's first half, times its second half."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(x + row * 2 * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    second = tl.load(x + (row * 2 + 1) * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    steepness = 1.59576912 * (first + 0.044715 * first * first * first) if GELU else first
    tl.store(out + row * WIDTH + columns, first * tl.sigmoid(steepness) * second, mask=columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def int8_product(
    x, weight, scales, out, rows, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """For a few rows, where reading the weights is the cost: they are widened in registers."""
    row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        at = (start + tl.arange(0, BLOCK_K))[None, :]
        left = tl.load(x + row[:, None] * INPUTS + at, mask=(row < rows)[:, None] & (at < INPUTS), other=0.0)
        right = tl.load(
            weight + column[:, None] * INPUTS + at, mask=(column < OUTPUTS)[:, None] & (at < INPUTS), other=0
        )
        sums += tl.dot(left, tl.trans(right.to(left.dtype)))
    sums *= tl.load(scales + column, mask=column < OUTPUTS, other=0.0)[None, :]
    inside = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], sums, mask=inside)
