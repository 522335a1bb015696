// Gated DeltaNet, which recurrent/definition.py defines, with the states laid out as they are there.
//
// The convolution runs first, for each span and each head of queries, keys or values. Then each value head of a span
// advances its memory, [key_dim][value_dim]. Its columns do not depend on each other, so a *strip* of them goes
// through a *stretch* of tokens while it stays in the L1 cache.
//
// Order of summation: the convolution adds its taps from the oldest, and a product with the memory runs in order of
// key dimension. Every token takes the same arithmetic, and nothing but the float32 state passes from one to the next.
// So a result does not depend on how a sequence is cut into spans, nor on the batch or the threads.
#pragma once

#include "activation.h"
#include "kv_cache.h"

struct DeltaNet {
  const ThreadPool* thread_pool;
  float* states;             // [slot][the memories, and then the latest inputs as [age][channel], oldest first]
  const float* convolution;  // [tap][channel]
  const float* decay_rates;  // [value_heads], like the step biases
  const float* step_biases;
  const Norm* norm;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  int64_t taps;

  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  int64_t channels() const { return 2 * key_width() + value_width(); }
  int64_t memory_elements() const { return value_width() * key_dim; }

  float* state(const Step& step, int64_t span) const {
    return states + step.state_slots[span] * (memory_elements() + (taps - 1) * channels());
  }
};

// The channels of one head of queries, keys or values.
struct Channels {
  int64_t first;
  int64_t count;
  float length;  // of the head, once it is normalised; 0 if it is not

  // The heads are numbered as they stand in a row.
  Channels(const DeltaNet& op, int64_t head) {
    const int64_t value_head = head - 2 * op.key_heads;
    first = value_head < 0 ? head * op.key_dim : 2 * op.key_width() + value_head * op.value_dim;
    count = value_head < 0 ? op.key_dim : op.value_dim;
    length = head < op.key_heads ? 1 / std::sqrt(float(op.key_dim)) : value_head < 0 ? 1 : 0;
  }

  // The convolution's results lie as [head][row][channel], so that a head reads its own in order.
  int64_t mixed_at(const Step& step, int64_t row) const { return first * step.rows + row * count; }
};

inline void scale_to_length(float* head, int64_t dim, float length) {
  constexpr float kEps = 1e-6f;
  const float factor = length / std::sqrt(mean_square_of(head, dim) * dim + kEps);
  for (int64_t i = 0; i < dim; i++) head[i] *= factor;
}

// Convolves, activates and normalises one head of a span, and keeps its latest inputs in the state.
inline void convolve(const DeltaNet& op, const Step& step, int64_t span_index, Channels head, const float* qkv,
                     float* mixed) {
  constexpr int kLeadRows = 4;
  const Span& span = step.spans[span_index];
  const int64_t stride = op.channels();
  const int64_t kept = op.taps - 1;
  float* const history = op.state(step, span_index) + op.memory_elements() + head.first;
  const float* const inputs = qkv + span.first_row * stride + head.first;
  const float* const weights = op.convolution + head.first;
  // The inputs are numbered from the oldest in the state.
  auto input = [&](int64_t n) { return n < kept ? history + n * stride : inputs + (n - kept) * stride; };
  if (span.first_position == 0) {
    for (int64_t n = 0; n < kept; n++) std::fill_n(history + n * stride, head.count, 0.0f);
  }

  for (int64_t token = 0; token < span.length; token++) {
    float* const out = mixed + head.mixed_at(step, span.first_row + token);
    for (int64_t i = 0; i < head.count; i += kLanes) {
      prefetch_to_l2(inputs + std::min<int64_t>(token + kLeadRows, span.length - 1) * stride + i);
      const int64_t left = head.count - i;
      Vec sum{};
      for (int64_t tap = 0; tap <= kept; tap++) {
        sum = mul_add(load_padded(input(token + tap) + i, left), load_padded(weights + tap * stride + i, left), sum);
      }
      store_up_to(out + i, activate(sum, kSilu), left);
    }
    if (head.length) scale_to_length(out, head.count, head.length);
  }
  for (int64_t n = 0; n < kept; n++) std::copy_n(input(span.length + n), head.count, history + n * stride);
}

constexpr int kStripVecs = 2;
constexpr int kStripWidth = kStripVecs * kLanes;
constexpr int kStretchTokens = 64;

// Some consecutive tokens, as one value head sees them.
struct Stretch {
  int64_t length;
  const float* queries;  // [length][key_dim], like the keys
  const float* keys;
  const float* values;            // [length][value_dim]
  float decays[kStretchTokens];   // how much of the memory is kept
  float updates[kStretchTokens];  // how far what the key recalls moves towards the value
};

// Takes the memory's columns from `column` on through the tokens, and writes those of results[length][value_dim].
NO_INLINE inline void advance_strip(const DeltaNet& op, const Stretch& stretch, int64_t column, float* memory,
                                    Vec* strip, float* results) {
  constexpr int kLeadRows = 8;
  const int64_t key_dim = op.key_dim;
  const int64_t value_dim = op.value_dim;
  int64_t counts[kStripVecs];  // the columns from each vector on
  UNROLL for (int v = 0; v < kStripVecs; v++) counts[v] = std::max<int64_t>(0, value_dim - column - v * kLanes);

  // In the state, a strip's rows would meet in a few sets of the cache.
  Vec recalled[kStripVecs] = {};
  for (int64_t k = 0; k < key_dim; k++) {
    const float* row = memory + k * value_dim + column;
    if (column == 0) {
      for (int64_t i = 0; i < value_dim; i += kLineWords) prefetch_to_l2(row + kLeadRows * value_dim + i);
    }
    UNROLL for (int v = 0; v < kStripVecs; v++) {
      const Vec loaded = load_padded(row + v * kLanes, counts[v]);
      strip[k * kStripVecs + v] = loaded;
      recalled[v] = mul_add(loaded, splat(stretch.keys[k]), recalled[v]);
    }
  }

  // One pass writes a token into the memory, reads its result, and recalls with the next token's key.
  for (int64_t token = 0; token < stretch.length; token++) {
    const float* query = stretch.queries + token * key_dim;
    const float* key = stretch.keys + token * key_dim;
    const float* next_key = token + 1 < stretch.length ? key + key_dim : key;
    const Vec decay = splat(stretch.decays[token]);
    Vec corrections[kStripVecs];
    Vec sums[kStripVecs] = {};
    UNROLL for (int v = 0; v < kStripVecs; v++) {
      const Vec value = load_padded(stretch.values + token * value_dim + column + v * kLanes, counts[v]);
      corrections[v] = (value - recalled[v] * decay) * stretch.updates[token];
      recalled[v] = Vec{};
    }
    for (int64_t k = 0; k < key_dim; k++) {
      const Vec of_query = splat(query[k]);
      const Vec of_key = splat(key[k]);
      const Vec of_next_key = splat(next_key[k]);
      UNROLL for (int v = 0; v < kStripVecs; v++) {
        const Vec updated = mul_add(strip[k * kStripVecs + v], decay, of_key * corrections[v]);
        strip[k * kStripVecs + v] = updated;
        sums[v] = mul_add(updated, of_query, sums[v]);
        recalled[v] = mul_add(updated, of_next_key, recalled[v]);
      }
    }
    UNROLL for (int v = 0; v < kStripVecs; v++) {
      store_up_to(results + token * value_dim + column + v * kLanes, sums[v], counts[v]);
    }
  }

  for (int64_t k = 0; k < key_dim; k++) {
    UNROLL for (int v = 0; v < kStripVecs; v++) {
      store_up_to(memory + k * value_dim + column + v * kLanes, strip[k * kStripVecs + v], counts[v]);
    }
  }
}

INLINE float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Advances one value head through a span, and writes its part of the span's rows in out.
inline void advance_head(const DeltaNet& op, const Step& step, int64_t span_index, int64_t head, const float* mixed,
                         const float* gates, float* out) {
  const Span& span = step.spans[span_index];
  const int64_t dim = op.value_dim;
  const int64_t gates_width = op.value_width() + 2 * op.value_heads;
  const int64_t key_head = head / (op.value_heads / op.key_heads);
  float* const memory = op.state(step, span_index) + head * op.key_dim * dim;
  if (span.first_position == 0) std::fill_n(memory, op.key_dim * dim, 0.0f);
  static thread_local Scratch scratches[2];
  Vec* const strip = scratches[0].take<Vec>(op.key_dim * kStripVecs);
  float* const results = scratches[1].take<float>(kStretchTokens * dim);

  const int64_t end_row = span.first_row + span.length;
  for (int64_t first_row = span.first_row; first_row < end_row; first_row += kStretchTokens) {
    Stretch stretch;
    stretch.length = std::min<int64_t>(kStretchTokens, end_row - first_row);
    stretch.queries = mixed + Channels(op, key_head).mixed_at(step, first_row);
    stretch.keys = mixed + Channels(op, op.key_heads + key_head).mixed_at(step, first_row);
    stretch.values = mixed + Channels(op, 2 * op.key_heads + head).mixed_at(step, first_row);
    for (int64_t token = 0; token < stretch.length; token++) {
      const float* b = gates + (first_row + token) * gates_width + op.value_width();
      const float* a = b + op.value_heads;
      stretch.updates[token] = sigmoid(splat(b[head]))[0];
      stretch.decays[token] = exponential(splat(-op.decay_rates[head] * softplus(a[head] + op.step_biases[head])))[0];
    }
    for (int64_t column = 0; column < dim; column += kStripWidth) {
      advance_strip(op, stretch, column, memory, strip, results);
    }

    for (int64_t token = 0; token < stretch.length; token++) {
      float* result = results + token * dim;
      const float* z = gates + (first_row + token) * gates_width + head * dim;
      float* gated = out + (first_row + token) * op.value_width() + head * dim;
      normalize_row(*op.norm, result, result);
      for (int64_t i = 0; i < dim; i += kLanes) {
        store_up_to(gated + i, gate(load_padded(z + i, dim - i), load_padded(result + i, dim - i), kSilu), dim - i);
      }
    }
  }
}

// qkv is [rows][channels], gates is [rows][z, b, a], and out is [rows][value_width].
inline void delta_net(const DeltaNet& op, const Step& step, const float* qkv, const float* gates, float* out) {
  static thread_local Scratch scratch;
  float* const mixed = scratch.take<float>(step.rows * op.channels());

  // The spans differ in length, so the tasks go head by head: any run of them then has some of each span.
  const int64_t spans = step.span_count;
  op.thread_pool->parallel_for((2 * op.key_heads + op.value_heads) * spans, Runs::kShrinking, [&](int64_t task) {
    convolve(op, step, task % spans, Channels(op, task / spans), qkv, mixed);
  });
  op.thread_pool->parallel_for(op.value_heads * spans, Runs::kShrinking, [&](int64_t task) {
    advance_head(op, step, task % spans, task / spans, mixed, gates, out);
  });
}
