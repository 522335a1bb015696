"""The Triton kernels of a mixture of experts. experts/stacks.py explains the words, and kernels.py the conventions."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
import triton
import triton.language as tl

from shard_kernels.packed import scheme
from shard_kernels.triton.packed_kernels import _panels_and_lanes, _weights

_PANEL = tl.constexpr(scheme.PANEL)
_RUN = tl.constexpr(scheme.RUN)


@triton.jit
def choose_experts(
    logits,  # float32 [row, expert]
    choice_bias,  # [expert] or None, like scales
    scales,
    experts,  # [row, TOP_K], like weights
    weights,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,  # else a sigmoid
    RENORMALIZES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """As experts/definition.py has it. Even a row of NaN gets experts that exist. The grid is (row,)."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, BLOCK_G)
    member = tl.arange(0, BLOCK_E)[None, :]
    expert = group[:, None] * GROUP_SIZE + member
    is_expert = (group < GROUPS)[:, None] & (member < GROUP_SIZE)

    scores = tl.load(logits + row * EXPERTS + expert, mask=is_expert, other=float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merits = scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + expert, mask=is_expert, other=0.0)
    merits = tl.where(is_expert & (merits > float("-inf")), merits, float("-inf"))  # which NaN is not

    if TOP_GROUPS < GROUPS:
        best = tl.max(merits, 1)
        best_member = tl.min(tl.where(merits == best[:, None], member, BLOCK_E), 1)
        totals = best + tl.max(tl.where(member == best_member[:, None], float("-inf"), merits), 1)
        wins_a_tie = (totals[None, :] == totals[:, None]) & (group[None, :] < group[:, None])
        groups_ahead = tl.sum(((totals[None, :] > totals[:, None]) | wins_a_tie).to(tl.int32), 1)
        merits = tl.where((groups_ahead < TOP_GROUPS)[:, None], merits, float("-inf"))

    place = tl.arange(0, BLOCK_K)
    chosen = tl.zeros([BLOCK_K], tl.int32)
    chosen_scores = tl.zeros([BLOCK_K], tl.float32)
    is_free = is_expert
    for index in range(TOP_K):
        winner = tl.min(tl.where(is_free & (merits == tl.max(merits)), expert, EXPERTS))
        is_winner = is_expert & (expert == winner)
        chosen = tl.where(place == index, winner, chosen)
        chosen_scores = tl.where(place == index, tl.sum(tl.where(is_winner, scores, 0.0)), chosen_scores)
        is_free &= expert != winner
        merits = tl.where(is_free, merits, float("-inf"))

    if RENORMALIZES:
        chosen_scores /= tl.sum(chosen_scores, 0) + 1e-20
    if scales is not None:
        chosen_scores *= tl.load(scales + chosen)
    tl.store(experts + row * TOP_K + place, chosen, mask=place < TOP_K)
    tl.store(weights + row * TOP_K + place, chosen_scores, mask=place < TOP_K)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    experts,  # [pair]
    sorted_pairs,  # [pair]: those of the first expert, then those of the second, and so on
    ranges,  # [expert, 2]: where its pairs begin and end in `sorted_pairs`
    pairs,
    BLOCK: tl.constexpr,
):
    """A counting sort, which needs no atomics. The grid is (expert,)."""
    expert = tl.program_id(0)
    end = 0
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        end += tl.sum((tl.load(experts + pair, mask=pair < pairs, other=expert) < expert).to(tl.int32), 0)
    tl.store(ranges + 2 * expert, end)

    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_own = tl.load(experts + pair, mask=pair < pairs, other=-1) == expert
        tl.store(sorted_pairs + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, mask=is_own)
        end += tl.sum(is_own.to(tl.int32), 0)
    tl.store(ranges + 2 * expert + 1, end)


@triton.jit(do_not_specialize=["experts", "pairs_per_row", "outputs", "runs"])
def expert_product(
    x,  # [row, inputs]
    out,  # [pair, part, outputs]
    sorted_pairs,
    ranges,
    members,  # these three are of a `Stack`
    orders,
    tensors,  # float weights, or those of a packed matrix as `_weights` takes them
    biases,  # [expert, part, outputs] or None
    experts,
    pairs_per_row,
    inputs,
    outputs,
    runs,
    SCHEME: tl.constexpr,  # a `KernelScheme`, or None for floats
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """Multiplies a tile of BLOCK_M pairs with its expert's matrix. The grid is (tile, block of outputs, part).

    The grid has room for any choices. The programs of the tiles that are left over read no weights.
    """
    expert, first_pair, end_pair = _find_tile(ranges, experts, BLOCK_M, BLOCK_E)
    part = tl.program_id(2)
    parts = tl.num_programs(2)
    member = tl.load(members + expert * parts + part, mask=expert < experts, other=-1).to(tl.int64)
    if member >= 0:
        index = first_pair + tl.arange(0, BLOCK_M)
        is_pair = (index < end_pair)[None, :]
        pair = tl.load(sorted_pairs + index, mask=index < end_pair, other=0).to(tl.int64)[None, :]
        x_rows = x + pair // pairs_per_row * inputs
        first_output = tl.program_id(1) * BLOCK_N
        output = (first_output + tl.arange(0, BLOCK_N))[:, None]
        panel, lane = _panels_and_lanes(first_output, outputs, BLOCK_N)
        panel += member * tl.cdiv(outputs, _PANEL)

        columns = inputs
        if orders is not None:
            columns = runs * _RUN
        sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for offset in range(0, columns, BLOCK_K):
            start = tl.cast(offset, tl.int32)  # the interpreter counts in plain integers
            column = start + tl.arange(0, BLOCK_K)
            if SCHEME is None:
                offsets = (member * outputs + output) * inputs + column[None, :]
                weights = tl.load(tensors + offsets, mask=(output < outputs) & (column < inputs)[None, :], other=0.0)
            else:
                weights = _weights(tensors, panel, lane, start, runs, SCHEME, BLOCK_K)
            if orders is not None:
                column = tl.load(orders + member * columns + column, mask=column < columns, other=inputs)
            x_block = tl.load(x_rows + column[:, None], mask=is_pair & (column < inputs)[:, None], other=0.0)
            sums = tl.dot(weights.to(x_block.dtype), x_block, sums)

        if biases is not None:
            sums += tl.load(biases + (expert * parts + part) * outputs + output, mask=output < outputs, other=0.0)
        tl.store(out + (pair * parts + part) * outputs + output, sums, mask=is_pair & (output < outputs))


@triton.jit
def _find_tile(ranges, experts, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr):
    """This program's expert, where its tile begins among the sorted pairs, and where the expert's pairs end.

    For a tile that is left over, the expert is past the last.
    """
    tile = tl.program_id(0)
    each = tl.arange(0, BLOCK_E)
    firsts = tl.load(ranges + 2 * each, mask=each < experts, other=0)
    ends = tl.load(ranges + 2 * each + 1, mask=each < experts, other=0)
    tile_counts = (ends - firsts + (BLOCK_M - 1)) // BLOCK_M
    tile_ends = tl.cumsum(tile_counts, 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32), 0)
    first_pairs = firsts + (tile - (tile_ends - tile_counts)) * BLOCK_M
    return expert, tl.sum(tl.where(each == expert, first_pairs, 0), 0), tl.sum(tl.where(each == expert, ends, 0), 0)


@triton.jit(do_not_specialize=["top_k"])
def sum_choices(
    results,  # [row, top_k, width]
    weights,  # [row, top_k]
    out,  # [row, width]
    top_k,
    width,
    BLOCK: tl.constexpr,
):
    """Adds in a fixed order, which atomic additions would not. The grid is (row, block of columns)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for place in range(top_k):
        pair = row * top_k + place
        result = tl.load(results + pair * width + columns, mask=columns < width, other=0.0)
        sums += result.to(tl.float32) * tl.load(weights + pair)
    tl.store(out + row * width + columns, sums, mask=columns < width)
