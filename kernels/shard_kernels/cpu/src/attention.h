// Causal attention over a paged cache, with the head norms, rotary embedding and cache write before it.
//
// A page holds kPage tokens of one KV head: keys as [head_dim][kPage], then values as
// [ceil(head_dim / kPage)][kPage tokens][kPage dimensions]. Both products then run along contiguous vectors and
// sum in order of dimension or position. A masked position adds exactly zero, so a query's result does not
// depend on which other queries share its tile.
#pragma once

#include <vector>

#include "activation.h"
#include "norm.h"
#include "simd.h"
#include "team.h"

constexpr int kPage = 16;
constexpr int kPageVecs = kPage / kLanes;
constexpr int kValueRun = 4;  // pages of values summed between spills of the running totals

struct Attention {
  const Team* team;
  float* cache;            // [page][kv_head]
  const Norm* query_norm;  // both null, or neither
  const Norm* key_norm;
  const float* rotary;     // [position][cosines, sines], or null
  int64_t rotary_dim, heads, kv_heads, head_dim, window;
  double scale, softcap;

  int64_t padded_dim() const { return ceil_div(head_dim, kPage) * kPage; }
  int64_t row_width() const { return (heads + 2 * kv_heads) * head_dim; }
  float* keys(int64_t page, int64_t kv_head) const {
    return cache + (page * kv_heads + kv_head) * kPage * (head_dim + padded_dim());
  }
  float* values(int64_t page, int64_t kv_head) const { return keys(page, kv_head) + kPage * head_dim; }
};

// Consecutive tokens of one sequence.
struct Span {
  int32_t first_row, length, first_position, first_page;
};

struct Step {
  const Span* spans;
  const int32_t* pages;
  int64_t span_count;
};

inline void prepare_head(const Attention& op, const Norm* norm, int64_t position, float* head) {
  if (norm) normalize_row(*norm, head, head);
  if (!op.rotary) return;
  const int64_t half = op.rotary_dim / 2;
  const float *cosines = op.rotary + position * op.rotary_dim, *sines = cosines + half;
  for (int64_t i = 0; i < half; i++) {
    const float a = head[i], b = head[half + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[half + i] = b * cosines[i] + a * sines[i];
  }
}

// Rotates one token's queries and key for a KV head in place, and stores its key and value.
inline void admit_token(const Attention& op, float* row, int64_t kv_head, int64_t position, const int32_t* pages) {
  const int64_t dim = op.head_dim, group = op.heads / op.kv_heads, slot = position % kPage;
  for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++)
    prepare_head(op, op.query_norm, position, row + head * dim);
  float* key = row + (op.heads + kv_head) * dim;
  const float* value = key + op.kv_heads * dim;
  prepare_head(op, op.key_norm, position, key);
  float *keys = op.keys(pages[position / kPage], kv_head), *values = op.values(pages[position / kPage], kv_head);
  for (int64_t d = 0; d < dim; d++) keys[d * kPage + slot] = key[d];
  for (int64_t d = 0; d < dim; d += kPage)
    std::copy_n(value + d, std::min<int64_t>(kPage, dim - d), values + (d + slot) * kPage);
}

// acc[r] += sum over i < count of factors[i * along + r * across] * block[i][kPage]
template <int R, class... Lines>
INLINE void accumulate(Vec (&acc)[R][kPageVecs], const float* factors, int64_t along, int64_t across,
                       const float* block, int64_t count, Lines... needed_next) {
  for (int64_t i = 0; i < count; i++) {
    (__builtin_prefetch(needed_next + i * kPage, 0, 2), ...);
    Vec line[kPageVecs];
    UNROLL for (int v = 0; v < kPageVecs; v++) line[v] = in_register(load(block + i * kPage + v * kLanes));
    UNROLL for (int r = 0; r < R; r++) {
      Vec factor = splat(factors[i * along + r * across]);
      UNROLL for (int v = 0; v < kPageVecs; v++) acc[r][v] = mul_add(factor, line[v], acc[r][v]);
    }
  }
}

// Turns scores[0, length) into unnormalised weights, zero outside [first, last]. Returns their sum.
inline float soften(const Attention& op, float* scores, int64_t length, int64_t first, int64_t last) {
  if (const float cap = op.softcap) {
    for (int64_t i = 0; i < length; i += kLanes) store(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
  }
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + last + 1, scores + length, -INFINITY);
  Vec peaks = splat(-INFINITY), total{};
  for (int64_t i = 0; i < length; i += kLanes) peaks = larger(load(scores + i), peaks);
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; lane++) peak = std::max(peak, peaks[lane]);
  for (int64_t i = 0; i < length; i += kLanes) {
    Vec weight = exponential(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  return sum(total);
}

// R queries that share a KV head, which is read once for all of them. Queries count token by token, head by head.
template <int R>
void attend_tile(const Attention& op, const Span& span, const int32_t* pages, int64_t kv_head, int64_t first_query,
                 const float* qkv, float* out) {
  const int64_t dim = op.head_dim, padded = op.padded_dim(), group = op.heads / op.kv_heads;
  auto token = [&](int r) { return (first_query + r) / group; };
  auto head = [&](int r) { return kv_head * group + (first_query + r) % group; };
  auto newest = [&](int r) { return span.first_position + token(r); };
  auto oldest = [&](int r) { return op.window ? std::max<int64_t>(0, newest(r) + 1 - op.window) : 0; };
  const int64_t start = oldest(0) / kPage * kPage, count = newest(R - 1) + 1 - start;
  const int64_t page_count = ceil_div(count, kPage), length = page_count * kPage;
  pages += start / kPage;

  static thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), R * (dim + padded + length)));
  float *queries = scratch.data(), *totals = queries + R * dim, *scores = totals + R * padded;
  for (int r = 0; r < R; r++) {
    const float* query = qkv + (span.first_row + token(r)) * op.row_width() + head(r) * dim;
    for (int64_t d = 0; d < dim; d++) queries[d * R + r] = query[d] * float(op.scale);
  }

  for (int64_t page = 0; page < page_count; page++) {
    const float* next = op.keys(pages[std::min(page + 1, page_count - 1)], kv_head);
    Vec acc[R][kPageVecs] = {};
    accumulate<R>(acc, queries, R, 1, op.keys(pages[page], kv_head), dim, next, op.values(pages[page], kv_head));
    UNROLL for (int r = 0; r < R; r++)
      UNROLL for (int v = 0; v < kPageVecs; v++) store(scores + r * length + page * kPage + v * kLanes, acc[r][v]);
  }
  float divisors[R];
  for (int r = 0; r < R; r++)
    divisors[r] = soften(op, scores + r * length, length, oldest(r) - start, newest(r) - start);

  std::fill_n(totals, R * padded, 0.0f);
  for (int64_t run = 0; run < page_count; run += kValueRun) {
    for (int64_t d = 0; d < padded; d += kPage) {
      Vec acc[R][kPageVecs];
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < kPageVecs; v++) acc[r][v] = load(totals + r * padded + d + v * kLanes);
      for (int64_t page = run; page < std::min(run + kValueRun, page_count); page++) {
        // Slots past the newest token may hold another request's NaN, which a zero weight would not hide.
        const int64_t filled = std::min<int64_t>(kPage, count - page * kPage);
        const float* next = op.values(pages[std::min(page + kValueRun, page_count - 1)], kv_head);
        accumulate<R>(acc, scores + page * kPage, 1, length, op.values(pages[page], kv_head) + d * kPage, filled,
                      next + d * kPage);
      }
      UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int v = 0; v < kPageVecs; v++) store(totals + r * padded + d + v * kLanes, acc[r][v]);
    }
  }
  for (int r = 0; r < R; r++) {
    float* to = out + ((span.first_row + token(r)) * op.heads + head(r)) * dim;
    for (int64_t d = 0; d < dim; d++) to[d] = totals[r * padded + d] / divisors[r];
  }
}

inline void attention(const Attention& op, const Step& step, float* qkv, float* out) {
  struct Tile {
    const Span* span;
    int64_t kv_head, first_query, queries;
  };
  const int64_t group = op.heads / op.kv_heads;
  std::vector<Tile> tiles;
  for (const Span* span = step.spans; span < step.spans + step.span_count; span++) {
    for (int64_t kv_head = 0; kv_head < op.kv_heads; kv_head++)
      for (int64_t query = 0; query < span->length * group; query += kQueryRows)
        tiles.push_back({span, kv_head, query, std::min<int64_t>(kQueryRows, span->length * group - query)});
  }
#pragma omp parallel num_threads(op.team->threads)
  {
#pragma omp for schedule(static)
    for (size_t i = 0; i < tiles.size(); i++) {  // a token is admitted by the tile that holds its first query
      const auto& [span, kv_head, first, queries] = tiles[i];
      for (int64_t token = ceil_div(first, group); token * group < first + queries; token++)
        admit_token(op, qkv + (span->first_row + token) * op.row_width(), kv_head, span->first_position + token,
                    step.pages + span->first_page);
    }
#pragma omp for schedule(dynamic) nowait
    for (size_t i = 0; i < tiles.size(); i++) {
      const Tile& tile = tiles[i];
      with_constant<kQueryRows>(tile.queries, [&](auto r) {
        attend_tile<r()>(op, *tile.span, step.pages + tile.span->first_page, tile.kv_head, tile.first_query, qkv, out);
      });
      op.team->advance();
    }
  }
}
