"""The Triton kernels of attention. kernels.py says what holds for all kernels, and work_list.py what a piece is."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl

from shard_kernels.triton import work_list

_PIECE_FIELDS = tl.constexpr(work_list.PIECE_FIELDS)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit(do_not_specialize=["table_stride", "window"])
def paged_attention(
    queries,  # [row, head, DIM], with rows `query_stride` apart
    keys,
    values,  # None if a key's last VALUE_DIM dimensions are its value
    sinks,  # [head] or None
    last_keys,  # [row], or None if no query sees past itself
    out,  # [row, head, VALUE_DIM], for the tiles that are one piece
    parts,  # [piece, KV head, BLOCK_Q, VALUE_DIM], for the others
    log_sums,  # [piece, KV head, BLOCK_Q]: the log2 of the sum of exp(score) over the piece's keys
    pieces,  # [piece, field]
    page_table,  # [seat, page], with seats `table_stride` apart
    query_stride,
    table_stride,
    scale,
    window,  # how many positions a query sees, counting its own; 0 for all
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # how many query heads share each KV head
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SOFTCAP: tl.constexpr,  # scores become SOFTCAP * tanh(score / SOFTCAP); 0 for no cap
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,  # at least VALUE_DIM
    BLOCK_F: tl.constexpr,  # at least FRONT
):
    """Causal attention over the paged cache, with an online softmax. The grid is (piece, KV head).

    The FRONT dimensions of a key that are not its value have a product of their own, since 576 would be padded to 1024.
    A piece that only pads the list is all zeros, so it has no queries and no keys.
    """
    FRONT: tl.constexpr = DIM - VALUE_DIM
    piece = tl.program_id(0)
    kv_head = tl.program_id(1)
    fields = pieces + piece * _PIECE_FIELDS
    seat = tl.load(fields)
    first_row = tl.load(fields + 1)  # these two are of the sequence's first token in this step
    first_position = tl.load(fields + 2)
    first_query = tl.load(fields + 3)
    end_query = tl.load(fields + 4)
    first_key = tl.load(fields + 5)
    end_key = tl.load(fields + 6)
    first_piece = tl.load(fields + 7)
    pieces_of_tile = tl.load(fields + 8)

    query_index = first_query + tl.arange(0, BLOCK_Q)
    dims = tl.arange(0, BLOCK_D)
    token = query_index // GROUP
    row = (first_row + token).to(tl.int64)
    head = kv_head * GROUP + query_index % GROUP
    is_query = query_index < end_query
    dim_mask = (dims < VALUE_DIM)[None, :]
    query_mask = is_query[:, None] & dim_mask
    own_queries = queries + (row * query_stride + head * DIM)[:, None]
    query = tl.load(own_queries + FRONT + dims[None, :], mask=query_mask, other=0.0)
    if FRONT > 0:
        front_dims = tl.arange(0, BLOCK_F)[None, :]
        query_front = tl.load(own_queries + front_dims, mask=is_query[:, None] & (front_dims < FRONT), other=0.0)

    # Each query sees the piece's keys from the first of these positions to the second.
    query_position = first_position + token
    first_visible = tl.where(window > 0, query_position + 1 - window, 0)
    last_visible = query_position if last_keys is None else tl.load(last_keys + row, mask=is_query, other=0)
    last_visible = tl.minimum(last_visible, end_key - 1)

    # Scores are in units of log2. After each block, both sums are over the keys so far, with the weights
    # exp2(score - max_score). max_score starts finite, so that a block in which a query sees nothing gives no NaN.
    max_score = tl.full([BLOCK_Q], -1e30, tl.float32)
    weight_sum = tl.zeros([BLOCK_Q], tl.float32)
    if sinks is not None:  # only a tile's first piece counts them, so that the merge counts them once
        max_score = tl.where(piece == first_piece, tl.load(sinks + head) * _LOG2_E, max_score)
        weight_sum = tl.where(piece == first_piece, 1.0, weight_sum)
    value_sum = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    own_pages = page_table + seat.to(tl.int64) * table_stride
    for block_start in range(first_key, end_key, BLOCK_K):
        key_position = block_start + tl.arange(0, BLOCK_K)
        # Later slots may hold another request's NaN, which a zero weight would not hide. They are never read.
        is_key = key_position < end_key
        page = tl.load(own_pages + key_position // PAGE, mask=is_key, other=0).to(tl.int64)
        slot = page * PAGE + key_position % PAGE
        head_offsets = ((slot * KV_HEADS + kv_head) * DIM)[:, None]
        cache_offsets = head_offsets + FRONT + dims[None, :]
        cache_mask = is_key[:, None] & dim_mask

        key = tl.load(keys + cache_offsets, mask=cache_mask, other=0.0)
        scores = tl.dot(query, tl.trans(key))
        if FRONT > 0:
            front_mask = is_key[:, None] & (front_dims < FRONT)
            key_front = tl.load(keys + head_offsets + front_dims, mask=front_mask, other=0.0)
            scores = tl.dot(query_front, tl.trans(key_front), scores)
        if SOFTCAP > 0:
            scores = _tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        visible = (key_position[None, :] >= first_visible[:, None]) & (key_position[None, :] <= last_visible[:, None])
        scores = tl.where(visible, scores, float("-inf"))

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        value = key if values is None else tl.load(values + cache_offsets, mask=cache_mask, other=0.0)
        value_sum = tl.dot(weights.to(value.dtype), value, value_sum * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max_score

    # A query that saw no key in this piece gets a result of 0, and a log sum so low that the merge ignores it.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    result = value_sum / weight_sum[:, None]
    if pieces_of_tile == 1:
        out_offsets = (row * (KV_HEADS * GROUP) + head) * VALUE_DIM
        tl.store(out + out_offsets[:, None] + dims[None, :], result, mask=query_mask)
    else:
        part = (piece.to(tl.int64) * KV_HEADS + kv_head) * BLOCK_Q + tl.arange(0, BLOCK_Q)
        tl.store(parts + (part * VALUE_DIM)[:, None] + dims[None, :], result, mask=query_mask)
        tl.store(log_sums + part, max_score + tl.log2(weight_sum), mask=is_query)


@triton.jit
def merge_pieces(
    parts,
    log_sums,
    pieces,
    out,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Averages the parts of each tile that has several pieces, each part by its share of the softmax.

    The arguments are as for `paged_attention`. The grid is (piece, KV head, share of the queries), and the programs
    of a tile's first piece do its work.
    """
    piece = tl.program_id(0)
    kv_head = tl.program_id(1)
    fields = pieces + piece * _PIECE_FIELDS
    first_piece = tl.load(fields + 7)
    pieces_of_tile = tl.load(fields + 8)
    if (piece == first_piece) & (pieces_of_tile > 1):
        first_row = tl.load(fields + 1)
        first_query = tl.load(fields + 3)
        end_query = tl.load(fields + 4)
        dims = tl.arange(0, BLOCK_D)
        is_dim = dims < VALUE_DIM

        for query_index in range(first_query + tl.program_id(2), end_query, tl.num_programs(2)):
            max_log_sum = tl.full([], -1e30, tl.float32)
            weight_sum = tl.zeros([], tl.float32)
            merged = tl.zeros([BLOCK_D], tl.float32)
            for block_start in range(0, pieces_of_tile, BLOCK_P):
                own_piece = block_start + tl.arange(0, BLOCK_P)
                is_part = own_piece < pieces_of_tile
                part = ((first_piece + own_piece).to(tl.int64) * KV_HEADS + kv_head) * BLOCK_Q
                part += query_index - first_query
                log_sum = tl.load(log_sums + part, mask=is_part, other=float("-inf"))
                part_mask = is_part[:, None] & is_dim[None, :]
                results = tl.load(parts + (part * VALUE_DIM)[:, None] + dims[None, :], mask=part_mask, other=0.0)

                new_max = tl.maximum(max_log_sum, tl.max(log_sum, 0))
                weights = tl.exp2(log_sum - new_max)
                rescale = tl.exp2(max_log_sum - new_max)
                merged = merged * rescale + tl.sum(results * weights[:, None], 0)
                weight_sum = weight_sum * rescale + tl.sum(weights, 0)
                max_log_sum = new_max

            row = (first_row + query_index // GROUP).to(tl.int64)
            head = kv_head * GROUP + query_index % GROUP
            tl.store(out + (row * (KV_HEADS * GROUP) + head) * VALUE_DIM + dims, merged / weight_sum, mask=is_dim)
