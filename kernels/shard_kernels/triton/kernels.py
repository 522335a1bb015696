"""The Triton kernels: the code that runs on the GPU.

Triton reads annotations as part of a kernel's signature, so only the compile-time constants carry one.

These hold for every kernel:
- Sums are in float32, whatever the type of the tensors.
- A BLOCK size is a power of two, as Triton requires. Masks hide the part of a block that lies outside a tensor.
- Keys and values are each laid out as [slot, KV_HEADS, DIM], and a token's slot is page * PAGE + position % PAGE.
  Offsets into them are 64-bit, since the cache can hold more than 2^31 elements.

Triton compiles a kernel again when an integer argument turns 1 or a multiple of 16, or a pointer's alignment changes.
The `do_not_specialize` options turn that off for the arguments that vary from step to step.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["first_rows", "key_counts"])
def paged_attention(
    queries,  # [row, head, DIM], with rows `query_stride` apart
    keys,
    values,
    out,  # [row, head, split, DIM]
    log_sums,  # [row, head, split], written only if SPLIT
    tiles,  # [tile, (sequence, first query)]
    first_rows,  # [sequence + 1]: the row at which each sequence starts, and then the number of rows
    key_counts,  # [sequence]: its tokens in the cache, with those of this step
    page_table,  # [sequence, page], with sequences `table_stride` apart
    query_stride,
    table_stride,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # how many query heads share each KV head
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,  # how many positions a query sees, counting its own; 0 for all
    SOFTCAP: tl.constexpr,  # scores become SOFTCAP * tanh(score / SOFTCAP); 0 for no cap
    SPLIT: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Causal attention over the paged cache, with an online softmax. The grid is (tile, KV head, split).

    The queries of a sequence that share a KV head are numbered token by token, and within a token head by head.
    A tile is BLOCK_Q consecutive ones, for which the keys and values are read once. The keys that a tile sees are
    divided among the splits. If there are several, `merge_splits` must combine their results.
    """
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)

    sequence = tl.load(tiles + 2 * tile)
    first_query = tl.load(tiles + 2 * tile + 1)
    first_row = tl.load(first_rows + sequence)
    new_tokens = tl.load(first_rows + sequence + 1) - first_row
    key_count = tl.load(key_counts + sequence)
    first_position = key_count - new_tokens

    # Load the tile's queries. A sequence's last tile may reach past its last query.
    query_index = first_query + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)
    token = query_index // GROUP
    row = (first_row + token).to(tl.int64)
    head = kv_head * GROUP + query_index % GROUP
    query_position = first_position + token
    is_query = query_index < new_tokens * GROUP
    dim_mask = (dims < DIM)[None, :]
    query_mask = is_query[:, None] & dim_mask
    query_offsets = row * query_stride + head * DIM
    query = tl.load(queries + query_offsets[:, None] + dims[None, :], mask=query_mask, other=0.0)

    # Some query of the tile sees each of the positions from `begin` up to `end`.
    last_token = (first_query + BLOCK_Q - 1) // GROUP
    end = tl.minimum(key_count, first_position + last_token + 1)
    begin = tl.zeros_like(end)
    if WINDOW > 0:
        first_token = first_query // GROUP
        begin = tl.maximum(begin, first_position + first_token + 1 - WINDOW)

    # Narrow those to this split's share, which is a whole number of blocks. The last splits may get no keys.
    keys_per_split = tl.cdiv(tl.cdiv(end - begin, splits), BLOCK_K) * BLOCK_K
    begin += split * keys_per_split
    end = tl.minimum(end, begin + keys_per_split)

    # After each block, both sums are over the keys so far, with the weights exp(score - max_score).
    # max_score starts finite, so that a block in which a query sees nothing gives no NaN.
    max_score = tl.full([BLOCK_Q], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_Q], tl.float32)
    value_sum = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for block_start in range(begin, end, BLOCK_K):
        key_position = block_start + tl.arange(0, BLOCK_K)
        page_entry = page_table + sequence * table_stride + key_position // PAGE
        # Slots from `end` on may hold another request's NaN, which a zero weight would not hide. They are never read.
        is_key = key_position < end
        page = tl.load(page_entry, mask=is_key, other=0).to(tl.int64)
        slot = page * PAGE + key_position % PAGE
        cache_offsets = ((slot * KV_HEADS + kv_head) * DIM)[:, None] + dims[None, :]
        cache_mask = is_key[:, None] & dim_mask

        key = tl.load(keys + cache_offsets, mask=cache_mask, other=0.0)
        scores = tl.dot(query, tl.trans(key)) * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * _tanh(scores / SOFTCAP)

        distance = query_position[:, None] - key_position[None, :]
        visible = (distance >= 0) & is_key[None, :]
        if WINDOW > 0:
            visible = visible & (distance < WINDOW)
        scores = tl.where(visible, scores, float("-inf"))

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        rescale = tl.exp(max_score - new_max_score)
        value = tl.load(values + cache_offsets, mask=cache_mask, other=0.0)
        value_sum = value_sum * rescale[:, None] + tl.dot(weights.to(value.dtype), value)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max_score

    # A query that saw no key in this split gets a result of 0, and a log sum so low that the merge ignores it.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    out_index = (row * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(out + (out_index * DIM)[:, None] + dims[None, :], value_sum / weight_sum[:, None], mask=query_mask)
    if SPLIT:
        tl.store(log_sums + out_index, max_score + tl.log(weight_sum), mask=is_query)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts,  # [query, split, DIM]
    log_sums,  # [query, split]: the logarithm of the sum of exp(score) over the split's keys
    out,  # [query, DIM]
    splits,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Averages the results of `paged_attention`'s splits, each by its share of the softmax. The grid is (query,)."""
    query = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, BLOCK_S)
    dims = tl.arange(0, BLOCK_D)
    is_split = split < splits

    log_sum = tl.load(log_sums + query * splits + split, mask=is_split, other=float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum, 0))

    is_dim = dims < DIM
    part_mask = is_split[:, None] & is_dim[None, :]
    part_offsets = (query * splits + split) * DIM
    part = tl.load(parts + part_offsets[:, None] + dims[None, :], mask=part_mask, other=0.0)

    destination = out + query * DIM + dims
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(destination, merged, mask=is_dim)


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
    positions,  # [row]
    slots,  # [row]
    rotary,  # [position, ROTATED / 2 cosines and then as many sines]
    query_weight,  # [DIM], like key_weight
    key_weight,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,  # how many of a head's first dimensions are rotated; 0 for none
    NORMS: tl.constexpr,  # whether each query and key head gets an RMS norm
    BLOCK_D: tl.constexpr,
):
    """Normalises and rotates one head of one token. The grid is (row, query heads then key heads).

    A query goes to `queries`. A key goes into the cache, and its value with it.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_D)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    is_dim = dims < DIM
    is_rotated = dims < ROTATED

    # The rotary embedding pairs dimension i with dimension i + ROTATED / 2. Each element also loads its partner.
    partner_dims = tl.where(dims < ROTATED // 2, dims + ROTATED // 2, dims - ROTATED // 2)
    element = tl.load(source + dims, mask=is_dim, other=0.0).to(tl.float32)
    partner = tl.load(source + partner_dims, mask=is_rotated, other=0.0).to(tl.float32)

    if NORMS:
        weight = query_weight if head < HEADS else key_weight
        mean_square = tl.sum(element * element, 0) / DIM
        scale = tl.rsqrt(mean_square + eps)
        element *= scale * tl.load(weight + dims, mask=is_dim, other=0.0)
        partner *= scale * tl.load(weight + partner_dims, mask=is_rotated, other=0.0)

    if ROTATED > 0:
        position = tl.load(positions + row).to(tl.int64)
        cosines = rotary + position * ROTATED + tl.minimum(dims, partner_dims)
        # A cosine of 1 and a sine of 0 leave the dimensions past ROTATED as they are.
        cosine = tl.load(cosines, mask=is_rotated, other=1.0)
        sine = tl.load(cosines + ROTATED // 2, mask=is_rotated, other=0.0)
        element = element * cosine + tl.where(dims < partner_dims, -partner, partner) * sine

    if head < HEADS:
        tl.store(queries + (row * HEADS + head) * DIM + dims, element, mask=is_dim)
    else:
        slot = tl.load(slots + row).to(tl.int64)
        cache_offsets = (slot * KV_HEADS + head - HEADS) * DIM + dims
        tl.store(keys + cache_offsets, element, mask=is_dim)
        value = tl.load(source + KV_HEADS * DIM + dims, mask=is_dim)
        tl.store(values + cache_offsets, value, mask=is_dim)


@triton.jit
def gate(
    x,  # [row, 2 * WIDTH]
    out,  # [row, WIDTH]
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,  # the tanh form of GELU if true, else SiLU
    BLOCK: tl.constexpr,
):
    """out = activation(the first half of a row) * its second half. The grid is (row, block of columns)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    first = tl.load(x + row * 2 * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    second = tl.load(x + (row * 2 + 1) * WIDTH + columns, mask=mask, other=0.0).to(tl.float32)

    # Both activations are x * sigmoid(u). For SiLU u is x, and for GELU it is 2 sqrt(2 / pi) (x + 0.044715 x^3).
    u = 1.59576912 * (first + 0.044715 * first * first * first) if GELU else first
    activated = first * tl.sigmoid(u)
    tl.store(out + row * WIDTH + columns, activated * second, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def int8_product(
    x,  # [rows, INPUTS]
    weight,  # [OUTPUTS, INPUTS], in int8
    scales,  # [OUTPUTS]
    out,  # [rows, OUTPUTS]
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """out = x weight^T * scales. The grid is (block of columns, block of rows).

    It is meant for few rows, where reading the weights is the main cost, so it widens them in registers.
    """
    row = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_row = row < rows
    is_column = column < OUTPUTS

    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for block_start in range(0, INPUTS, BLOCK_K):
        inputs = (block_start + tl.arange(0, BLOCK_K))[None, :]
        is_input = inputs < INPUTS
        x_block = tl.load(x + row[:, None] * INPUTS + inputs, mask=is_row[:, None] & is_input, other=0.0)
        weight_block = tl.load(weight + column[:, None] * INPUTS + inputs, mask=is_column[:, None] & is_input, other=0)
        sums += tl.dot(x_block, tl.trans(weight_block.to(x_block.dtype)))

    sums *= tl.load(scales + column, mask=is_column, other=0.0)[None, :]
    out_mask = is_row[:, None] & is_column[None, :]
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], sums, mask=out_mask)
