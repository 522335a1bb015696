"""The Triton kernels that choose tokens, as ../sampling/definition.py defines it, without sorting.

`rows` is `SamplingRequest.words`. ../cpu/src/sampling.h explains how top-p is met by drawing again.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl

from shard_kernels.sampling import request
from shard_kernels.sampling.request import column_of

_FIELDS = tl.constexpr(request.ROW.itemsize // 4)
_TEMPERATURE = tl.constexpr(column_of("temperature"))
_TOP_P = tl.constexpr(column_of("top_p"))
_MIN_P = tl.constexpr(column_of("min_p"))
_REPETITION_PENALTY = tl.constexpr(column_of("repetition_penalty"))
_PRESENCE_PENALTY = tl.constexpr(column_of("presence_penalty"))
_FREQUENCY_PENALTY = tl.constexpr(column_of("frequency_penalty"))
_TOP_K = tl.constexpr(column_of("top_k"))
_COUNTS_ROW = tl.constexpr(column_of("counts_row"))
_MASK_ROW = tl.constexpr(column_of("mask_row"))
_NOISE_OFFSET = tl.constexpr(column_of("noise_offset"))
_NOISE_SALT = tl.constexpr(column_of("noise_salt"))

_FIRST_FACTOR = tl.constexpr(request.NOISE_FACTORS[0])
_SECOND_FACTOR = tl.constexpr(request.NOISE_FACTORS[1])
_THIRD_FACTOR = tl.constexpr(request.NOISE_FACTORS[2])
_LARGEST_UNIFORM = tl.constexpr(request.LARGEST_UNIFORM)
_NO_TOKEN = tl.constexpr(request.NO_TOKEN)


@triton.jit
def _load_float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _load_logits(logits, tokens, VOCAB: tl.constexpr):
    return tl.load(logits + tokens, mask=tokens < VOCAB, other=float("-inf"))


@triton.jit(do_not_specialize=["mask_bytes"])
def penalize_and_mask(logits, rows, counts, masks, mask_bytes, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Changes the logits in place. The grid is (row, block of tokens)."""
    row = tl.program_id(0).to(tl.int64)
    fields = rows + row * _FIELDS
    counts_row = tl.load(fields + _COUNTS_ROW).to(tl.int64)
    mask_row = tl.load(fields + _MASK_ROW).to(tl.int64)
    if (counts_row >= 0) | (mask_row >= 0):
        tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        is_token = tokens < VOCAB
        x = _load_logits(logits + row * VOCAB, tokens, VOCAB)
        if counts_row >= 0:
            count = tl.load(counts + counts_row * VOCAB + tokens, mask=is_token, other=0).to(tl.int32)
            factor = _load_float(fields + _REPETITION_PENALTY)
            repeated = tl.where(x > 0, x / factor, x * factor)
            generated = (count >> 1).to(tl.float32)
            penalty = _load_float(fields + _PRESENCE_PENALTY) + generated * _load_float(fields + _FREQUENCY_PENALTY)
            x = tl.where(count > 0, repeated - tl.where(count > 1, penalty, 0.0), x)
        if mask_row >= 0:
            byte = tl.load(masks + mask_row * mask_bytes + tokens // 8, mask=is_token, other=0).to(tl.int32)
            x = tl.where(((byte >> (tokens % 8)) & 1) != 0, x, float("-inf"))
        tl.store(logits + row * VOCAB + tokens, x, mask=is_token)


@triton.jit
def _best_of_lanes(scores, tokens, VOCAB: tl.constexpr):
    """The largest score, and the first token that has it."""
    largest = tl.max(scores, 0)
    return largest, tl.min(tl.where(scores == largest, tokens, VOCAB), 0)


@triton.jit
def _find_likeliest(logits, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The largest logit and its token. A NaN counts as infinite."""
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = _load_logits(logits, tokens, VOCAB)
        x = tl.where(x == x, x, float("inf"))
        best_tokens = tl.where(x > best, tokens, best_tokens)
        best = tl.maximum(x, best)
    return _best_of_lanes(best, best_tokens, VOCAB)


@triton.jit
def _partition(logits, pivot, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """How many logits reach the pivot, the smallest of those, and the largest of the others."""
    count = tl.zeros([BLOCK], tl.int32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _load_logits(logits, start + tl.arange(0, BLOCK), VOCAB)
        reaches = x >= pivot
        count += reaches.to(tl.int32)
        above = tl.minimum(above, tl.where(reaches, x, float("inf")))
        below = tl.maximum(below, tl.where(reaches, float("-inf"), x))
    return tl.sum(count, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _find_kth_largest(logits, k, largest, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Or the smallest finite logit, if there are fewer. Both ends of the bisection are logits, so ties end it."""
    _, low, _ = _partition(logits, -3.4e38, VOCAB, BLOCK)
    high = largest
    while low < high:
        middle = low / 2 + high / 2
        count, above, below = _partition(logits, tl.where((middle > low) & (middle < high), middle, high), VOCAB, BLOCK)
        low = tl.where(count >= k, above, low)
        high = tl.where(count > k, high, tl.where(count == k, above, below))
    return low


@triton.jit
def _gumbel_noise(tokens, offset, salt):
    bits = tokens.to(tl.uint32) * _FIRST_FACTOR + offset
    bits = (bits ^ (bits >> 16)) * _SECOND_FACTOR
    bits = (bits ^ (bits >> 15) ^ salt) * _THIRD_FACTOR
    u = tl.minimum(((bits >> 1) | 1).to(tl.float32) * 2.0**-31, _LARGEST_UNIFORM)
    # This is -log(1 - u). The subtraction would round a small u away, so that takes the series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _best_noisy_token(logits, fields, largest, lowest, rejected, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Among the tokens whose logit is at least `lowest`, and more than `rejected`."""
    inverse_temperature = 1 / _load_float(fields + _TEMPERATURE)
    offset = tl.load(fields + _NOISE_OFFSET).to(tl.uint32, bitcast=True)
    salt = tl.load(fields + _NOISE_SALT).to(tl.uint32, bitcast=True)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = _load_logits(logits, tokens, VOCAB)
        scores = (x - largest) * inverse_temperature + _gumbel_noise(tokens, offset, salt)
        scores = tl.where((x >= lowest) & (x > rejected), scores, float("-inf"))
        best_tokens = tl.where(scores > best, tokens, best_tokens)
        best = tl.maximum(scores, best)
    _, token = _best_of_lanes(best, best_tokens, VOCAB)
    return token


@triton.jit
def _share_of_likelier(logits, fields, largest, last_of_top_k, logit, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Of the mass that top-k leaves, the share that lies above a logit."""
    inverse_temperature = 1 / _load_float(fields + _TEMPERATURE)
    total = tl.zeros([BLOCK], tl.float32)
    likelier = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _load_logits(logits, start + tl.arange(0, BLOCK), VOCAB)
        mass = tl.where(x >= last_of_top_k, tl.exp((x - largest) * inverse_temperature), 0.0)
        total += mass
        likelier += tl.where(x > logit, mass, 0.0)
    return tl.sum(likelier, 0) / tl.sum(total, 0)


@triton.jit
def _draw(logits, fields, largest, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    top_k = tl.load(fields + _TOP_K)
    top_p = _load_float(fields + _TOP_P)
    min_p = _load_float(fields + _MIN_P)
    last_of_top_k = tl.full([], float("-inf"), tl.float32)
    if (top_k > 0) & (top_k < VOCAB):
        last_of_top_k = _find_kth_largest(logits, top_k, largest, VOCAB, BLOCK)
    lowest = last_of_top_k
    if min_p > 0:
        lowest = tl.maximum(lowest, largest + _load_float(fields + _TEMPERATURE) * tl.minimum(tl.log(min_p), 0.0))

    # Each turn that goes on raises `rejected`, and the largest logit is never rejected.
    rejected = tl.full([], float("-inf"), tl.float32)
    token = tl.full([], _NO_TOKEN, tl.int32)
    while token == _NO_TOKEN:
        token = _best_noisy_token(logits, fields, largest, lowest, rejected, VOCAB, BLOCK)
        rejected = tl.load(logits + token)
        if (top_p < 1) & (rejected < largest):
            share = _share_of_likelier(logits, fields, largest, last_of_top_k, rejected, VOCAB, BLOCK)
            token = tl.where(share < top_p, token, _NO_TOKEN)
    return token


@triton.jit
def choose_tokens(logits, rows, out, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is (row,). A row's passes stay in one program, so how many it needs is never the host's concern."""
    row = tl.program_id(0).to(tl.int64)
    own_logits = logits + row * VOCAB
    fields = rows + row * _FIELDS
    largest, token = _find_likeliest(own_logits, VOCAB, BLOCK)
    is_finite = tl.abs(largest) < float("inf")
    if is_finite & (_load_float(fields + _TEMPERATURE) > 0):
        token = _draw(own_logits, fields, largest, VOCAB, BLOCK)
    tl.store(out + row, tl.where(is_finite, token, _NO_TOKEN))
