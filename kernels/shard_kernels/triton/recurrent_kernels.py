"""The Triton kernels of Gated DeltaNet. recurrent/definition.py lays out a state, and kernels.py has the conventions.

The numbers of heads are no compile-time constants, so the self-test's small layer compiles what a model's takes.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
import triton
import triton.language as tl

from shard_kernels.recurrent import definition

_L2_EPS = tl.constexpr(definition.L2_EPS)


@triton.jit
def _load_span(spans, span):
    """Its first row, its length, whether it has a past, and its state's slot."""
    fields = spans + 4 * span
    return tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2) > 0, tl.load(fields + 3).to(tl.int64)


@triton.jit
def convolve(
    qkv,  # [row, channels]
    mixed,  # float32 [row, channels]
    taps,  # [channels, TAPS]
    histories,  # [slot, TAPS - 1, channels], with slots `state_stride` apart
    spans,  # [span, field]
    span_of_row,
    channels,
    state_stride,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The causal convolution and its SiLU. The grid is (row, block of channels)."""
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel = channel < channels
    first_row, _, has_past, slot = _load_span(spans, tl.load(span_of_row + row))
    history = histories + slot * state_stride

    sums = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        token = row - first_row + tap - (TAPS - 1)
        x = _input(qkv, history, first_row, has_past, token, channel, channels, is_channel, TAPS)
        sums += x * tl.load(taps + channel * TAPS + tap, mask=is_channel, other=0.0)
    tl.store(mixed + row * channels + channel, sums * tl.sigmoid(sums), mask=is_channel)


@triton.jit
def keep_latest_inputs(
    qkv, histories, spans, channels, state_stride, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK: tl.constexpr
):
    """It follows `convolve`, and has the same arguments. The grid is (span, block of channels)."""
    first_row, length, has_past, slot = _load_span(spans, tl.program_id(0))
    history = histories + slot * state_stride
    age = tl.arange(0, BLOCK_T)[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (age < TAPS - 1) & (channel < channels)
    latest = _input(qkv, history, first_row, has_past, length - (TAPS - 1) + age, channel, channels, mask, TAPS)
    tl.debug_barrier()  # a short span moves inputs within the history, so all threads must have read before any writes
    tl.store(history + age * channels + channel, latest, mask=mask)


@triton.jit
def _input(qkv, history, first_row, has_past, token, channel, channels, mask, TAPS: tl.constexpr):
    """Of a span's token. Those before its first have negative numbers."""
    own = tl.load(qkv + (first_row + token) * channels + channel, mask=mask & (token >= 0), other=0.0)
    past = tl.load(history + (token + (TAPS - 1)) * channels + channel, mask=mask & (token < 0) & has_past, other=0.0)
    return own.to(tl.float32) + past


@triton.jit(do_not_specialize=["key_heads", "value_heads"])
def delta_rule(
    mixed,
    gates,  # [row, z then b then a]
    results,  # float32 [row, value head, VALUE_DIM]
    states,
    decay_rates,
    step_biases,
    spans,
    key_heads,
    value_heads,
    state_stride,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Keeps some columns of a memory in registers over all tokens. The grid is (span, value head, block of columns)."""
    first_row, length, has_past, slot = _load_span(spans, tl.program_id(0))
    head = tl.program_id(1)
    key_head = head // (value_heads // key_heads)
    key_dims = tl.arange(0, BLOCK_K)
    value_dims = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key = key_dims < KEY_DIM
    is_value = value_dims < VALUE_DIM
    key_width = key_heads * KEY_DIM
    value_width = value_heads * VALUE_DIM

    cells = states + slot * state_stride + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    memory = tl.load(cells, mask=is_cell & has_past, other=0.0)
    decay_rate = tl.load(decay_rates + head)
    step_bias = tl.load(step_biases + head)

    for token in range(length):
        row = first_row + token
        inputs = mixed + row * (2 * key_width + value_width)
        query = _unit(tl.load(inputs + key_head * KEY_DIM + key_dims, mask=is_key, other=0.0))
        key = _unit(tl.load(inputs + key_width + key_head * KEY_DIM + key_dims, mask=is_key, other=0.0))
        value = tl.load(inputs + 2 * key_width + head * VALUE_DIM + value_dims, mask=is_value, other=0.0)
        b = gates + row * (value_width + 2 * value_heads) + value_width + head
        strength = tl.sigmoid(tl.load(b).to(tl.float32))
        step = _softplus(tl.load(b + value_heads).to(tl.float32) + step_bias)

        memory *= tl.exp(-decay_rate * step)
        correction = (value - tl.sum(memory * key[:, None], 0)) * strength
        memory += key[:, None] * correction[None, :]
        result = tl.sum(memory * query[:, None], 0) * KEY_DIM**-0.5
        tl.store(results + row * value_width + head * VALUE_DIM + value_dims, result, mask=is_value)
    tl.store(cells, memory, mask=is_cell)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0) + _L2_EPS)


@triton.jit
def _softplus(x):
    """Where 1 + small would round most of it away, the series of the logarithm takes over."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit(do_not_specialize=["heads"])
def gated_norm(
    results,
    gates,
    weight,  # [VALUE_DIM]
    out,  # [row, head, VALUE_DIM]
    heads,
    eps,
    VALUE_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """out = the RMS norm of each value head's result, times SiLU(z). The grid is (row, block of heads)."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    dims = tl.arange(0, BLOCK_V)[None, :]
    mask = (head < heads) & (dims < VALUE_DIM)
    offsets = (row * heads + head) * VALUE_DIM + dims
    result = tl.load(results + offsets, mask=mask, other=0.0)
    result *= tl.rsqrt(tl.sum(result * result, 1) / VALUE_DIM + eps)[:, None]
    result *= tl.load(weight + dims, mask=dims < VALUE_DIM, other=0.0)
    z = tl.load(gates + row * heads * (VALUE_DIM + 2) + head * VALUE_DIM + dims, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + offsets, result * z * tl.sigmoid(z), mask=mask)
