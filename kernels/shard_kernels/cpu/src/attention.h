// Causal attention over a paged KV cache, with the head norms, rotary embedding and cache write before it.
//
// Layout of a page. For each KV head in turn, a page holds kPage tokens:
//   keys    [head_dim][kPage tokens]
//   values  [ceil(head_dim / kPage)][kPage tokens][kPage dimensions]
// Both products thus read lines of kPage contiguous floats, and neither has to sum across the lanes of a vector.
//
// Layout of a tile. The queries that share a KV head are numbered token by token, and within a token head by head.
// A tile is up to kQueryRows consecutive queries of one span, for which the keys and values are read once.
//
// Order of summation: a score sums in order of dimension, and a result in order of position. The softmax's divisor
// sums lane by lane and then across the lanes, and a position's lane is fixed, since a tile starts at a page's start.
// A masked position adds exactly zero, so a query's result does not depend on which other queries share its tile.
#pragma once

#include <vector>

#include "activation.h"
#include "norm.h"
#include "simd.h"
#include "thread_pool.h"

constexpr int kPage = 16;  // tokens in a page; PAGE in native.py
constexpr int kLineVecs = kPage / kLanes;
constexpr int kPagesPerRun = 4;  // pages of values that are summed in registers before the totals go back to memory

struct Attention {
  const ThreadPool* thread_pool;
  float* cache;            // [page][kv_head][keys, values]
  const Norm* query_norm;  // null if the model does not normalise its heads
  const Norm* key_norm;    // null whenever query_norm is
  const float* rotary;     // [position][rotary_dim / 2 cosines, then as many sines], or null
  int64_t rotary_dim;      // how many of a head's first dimensions are rotated
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t window;  // how many positions a query sees, counting its own; 0 for all
  double scale;
  double softcap;  // scores become softcap * tanh(score / softcap); 0 for no cap

  // How many query heads share each KV head.
  int64_t group_size() const { return heads / kv_heads; }

  // head_dim rounded up to whole lines, as the values are stored.
  int64_t padded_dim() const { return ceil_div(head_dim, kPage) * kPage; }

  // A row of qkv is one token: its query heads, then its key heads, then its value heads.
  int64_t row_width() const { return (heads + 2 * kv_heads) * head_dim; }

  float* keys(int64_t page, int64_t kv_head) const {
    return cache + (page * kv_heads + kv_head) * kPage * (head_dim + padded_dim());
  }

  float* values(int64_t page, int64_t kv_head) const { return keys(page, kv_head) + kPage * head_dim; }
};

// The consecutive tokens of one sequence that this step computes.
struct Span {
  int32_t first_row;  // in qkv and in the output
  int32_t length;
  int32_t first_position;  // in the sequence, whose earlier tokens are in the cache
  int32_t first_page;      // where the sequence's row starts in Step::pages
};

struct Step {
  const Span* spans;
  const int32_t* pages;  // the page table; entry i of a sequence's row holds its positions from i * kPage on
  int64_t span_count;
};

// Works in place on one head. The rotary embedding pairs dimension i with dimension i + rotary_dim / 2.
inline void normalize_and_rotate(const Attention& op, const Norm* norm, int64_t position, float* head) {
  if (norm) normalize_row(*norm, head, head);
  if (!op.rotary) return;

  const int64_t half = op.rotary_dim / 2;
  const float* cosines = op.rotary + position * op.rotary_dim;
  const float* sines = cosines + half;
  for (int64_t i = 0; i < half; i++) {
    const float first = head[i];
    const float second = head[half + i];
    head[i] = first * cosines[i] - second * sines[i];
    head[half + i] = second * cosines[i] + first * sines[i];
  }
}

// For one token and KV head: normalises and rotates the queries and the key in `row`, and caches the key and the value.
inline void rotate_and_cache(const Attention& op, float* row, int64_t kv_head, int64_t position, const int32_t* pages) {
  const int64_t dim = op.head_dim;
  const int64_t group_size = op.group_size();
  for (int64_t head = kv_head * group_size; head < (kv_head + 1) * group_size; head++) {
    normalize_and_rotate(op, op.query_norm, position, row + head * dim);
  }
  float* key = row + (op.heads + kv_head) * dim;
  const float* value = key + op.kv_heads * dim;
  normalize_and_rotate(op, op.key_norm, position, key);

  const int64_t page = pages[position / kPage];
  const int64_t slot = position % kPage;
  float* keys = op.keys(page, kv_head);
  float* values = op.values(page, kv_head);
  for (int64_t d = 0; d < dim; d++) keys[d * kPage + slot] = key[d];
  for (int64_t d = 0; d < dim; d += kPage) {
    const int64_t count = std::min<int64_t>(kPage, dim - d);
    std::copy_n(value + d, count, values + (d + slot) * kPage);
  }
}

// The inner loop of both products. For each line i of lines[line_count][kPage] in order, and for each query r:
//   sums[r] += factors[i * line_step + r * query_step] * lines[i]
// It meanwhile prefetches as many lines from each of the `upcoming` addresses.
template <int R, class... Addresses>
INLINE void accumulate(Vec (&sums)[R][kLineVecs], const float* factors, int64_t line_step, int64_t query_step,
                       const float* lines, int64_t line_count, Addresses... upcoming) {
  for (int64_t i = 0; i < line_count; i++) {
    (prefetch_to_l2(upcoming + i * kPage), ...);
    Vec line[kLineVecs];
    UNROLL for (int v = 0; v < kLineVecs; v++) line[v] = in_register(load(lines + i * kPage + v * kLanes));
    UNROLL for (int r = 0; r < R; r++) {
      const Vec factor = splat(factors[i * line_step + r * query_step]);
      UNROLL for (int v = 0; v < kLineVecs; v++) sums[r][v] = mul_add(factor, line[v], sums[r][v]);
    }
  }
}

// Loads one line for each of R queries. In memory, those lines are `stride` floats apart.
template <int R>
INLINE void load_lines(Vec (&lines)[R][kLineVecs], const float* from, int64_t stride) {
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < kLineVecs; v++) lines[r][v] = load(from + r * stride + v * kLanes);
  }
}

template <int R>
INLINE void store_lines(const Vec (&lines)[R][kLineVecs], float* to, int64_t stride) {
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < kLineVecs; v++) store(to + r * stride + v * kLanes, lines[r][v]);
  }
}

// The softmax without its division. It turns scores[0, length) into weights, which are exactly zero outside
// [first, last], and returns their sum. `length` is a whole number of pages.
inline float scores_to_weights(const Attention& op, float* scores, int64_t length, int64_t first, int64_t last) {
  const float cap = op.softcap;
  if (cap != 0) {
    for (int64_t i = 0; i < length; i += kLanes) {
      store(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
    }
  }

  // Masking overwrites a score, so it also removes a NaN that came from a stale key.
  std::fill(scores, scores + first, -INFINITY);
  std::fill(scores + last + 1, scores + length, -INFINITY);

  Vec lane_maxima = splat(-INFINITY);
  for (int64_t i = 0; i < length; i += kLanes) lane_maxima = max_each_lane(load(scores + i), lane_maxima);
  float maximum = lane_maxima[0];
  for (int lane = 1; lane < kLanes; lane++) maximum = std::max(maximum, lane_maxima[lane]);

  Vec total{};
  for (int64_t i = 0; i < length; i += kLanes) {
    const Vec weights = exponential(load(scores + i) - maximum);
    store(scores + i, weights);
    total += weights;
  }
  return sum_lanes(total);
}

// The part of a sequence's cache that a tile reads: from the start of a page to the position of its last query.
struct Context {
  const int32_t* pages;
  int64_t kv_head;
  int64_t tokens;
  int64_t page_count;

  int64_t padded_tokens() const { return page_count * kPage; }

  // The page that comes `distance` after the one at `index`, or else the last. It is for prefetching.
  int64_t page_ahead(int64_t index, int64_t distance) const {
    return pages[std::min(index + distance, page_count - 1)];
  }
};

// The two products below are not inlined. Inside attend_tile(), GCC runs short of registers for their inner loops.

// scores[R][padded tokens] = the products of queries[head_dim][R] with every key.
template <int R>
NO_INLINE void score_keys(const Attention& op, const Context& context, const float* queries, int64_t dim,
                          float* scores) {
  for (int64_t index = 0; index < context.page_count; index++) {
    const float* keys = op.keys(context.pages[index], context.kv_head);
    const float* values = op.values(context.pages[index], context.kv_head);
    const float* next_keys = op.keys(context.page_ahead(index, 1), context.kv_head);
    Vec sums[R][kLineVecs] = {};
    accumulate<R>(sums, queries, /*line_step=*/R, /*query_step=*/1, keys, dim, next_keys, values);
    store_lines<R>(sums, scores + index * kPage, context.padded_tokens());
  }
}

// totals[R][padded_dim] = the values, summed with weights[R][padded tokens].
template <int R>
NO_INLINE void sum_values(const Attention& op, const Context& context, const float* weights, int64_t padded_dim,
                          float* totals) {
  std::fill_n(totals, R * padded_dim, 0.0f);
  for (int64_t run_start = 0; run_start < context.page_count; run_start += kPagesPerRun) {
    const int64_t run_end = std::min(run_start + kPagesPerRun, context.page_count);
    for (int64_t d = 0; d < padded_dim; d += kPage) {
      Vec sums[R][kLineVecs];
      load_lines<R>(sums, totals + d, padded_dim);
      for (int64_t index = run_start; index < run_end; index++) {
        // Slots past the newest token may hold another request's NaN, which a zero weight would not hide.
        const int64_t filled = std::min<int64_t>(kPage, context.tokens - index * kPage);
        const float* values = op.values(context.pages[index], context.kv_head) + d * kPage;
        const float* next_run = op.values(context.page_ahead(index, kPagesPerRun), context.kv_head) + d * kPage;
        accumulate<R>(sums, weights + index * kPage, /*line_step=*/1, /*query_step=*/context.padded_tokens(), values,
                      filled, next_run);
      }
      store_lines<R>(sums, totals + d, padded_dim);
    }
  }
}

// Computes a tile of R queries, whose keys and values must all be in the cache. `pages` is the span's page table.
template <int R>
void attend_tile(const Attention& op, const Span& span, const int32_t* pages, int64_t kv_head, int64_t first_query,
                 const float* qkv, float* out) {
  const int64_t dim = op.head_dim;
  const int64_t padded_dim = op.padded_dim();
  const int64_t group_size = op.group_size();

  // For the tile's query r: its token within the span, its head, and the newest and oldest positions that it sees.
  auto token = [&](int r) { return (first_query + r) / group_size; };
  auto head = [&](int r) { return kv_head * group_size + (first_query + r) % group_size; };
  auto newest = [&](int r) { return span.first_position + token(r); };
  auto oldest = [&](int r) { return op.window ? std::max<int64_t>(0, newest(r) + 1 - op.window) : 0; };

  const int64_t first_page = oldest(0) / kPage;
  const int64_t start = first_page * kPage;
  const int64_t tokens = newest(R - 1) + 1 - start;
  const Context context{pages + first_page, kv_head, tokens, ceil_div(tokens, kPage)};
  const int64_t padded_tokens = context.padded_tokens();

  // Each thread has one buffer that only grows, so a step seldom allocates.
  static thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), R * (dim + padded_dim + padded_tokens)));
  float* queries = scratch.data();          // [dim][R]
  float* totals = queries + R * dim;        // [R][padded_dim]
  float* scores = totals + R * padded_dim;  // [R][padded_tokens]

  for (int r = 0; r < R; r++) {
    const float* query = qkv + (span.first_row + token(r)) * op.row_width() + head(r) * dim;
    for (int64_t d = 0; d < dim; d++) queries[d * R + r] = query[d] * float(op.scale);
  }

  score_keys<R>(op, context, queries, dim, scores);

  float divisors[R];
  for (int r = 0; r < R; r++) {
    float* query_scores = scores + r * padded_tokens;
    divisors[r] = scores_to_weights(op, query_scores, padded_tokens, oldest(r) - start, newest(r) - start);
  }

  sum_values<R>(op, context, scores, padded_dim, totals);

  for (int r = 0; r < R; r++) {
    float* result = out + ((span.first_row + token(r)) * op.heads + head(r)) * dim;
    for (int64_t d = 0; d < dim; d++) result[d] = totals[r * padded_dim + d] / divisors[r];
  }
}

struct QueryTile {
  const Span* span;
  int64_t kv_head;
  int64_t first_query;
  int64_t query_count;
};

INLINE std::vector<QueryTile> cut_into_tiles(const Attention& op, const Step& step) {
  const int64_t group_size = op.group_size();
  std::vector<QueryTile> tiles;
  for (const Span* span = step.spans; span < step.spans + step.span_count; span++) {
    const int64_t span_queries = span->length * group_size;
    for (int64_t kv_head = 0; kv_head < op.kv_heads; kv_head++) {
      for (int64_t first_query = 0; first_query < span_queries; first_query += kQueryRows) {
        const int64_t query_count = std::min<int64_t>(kQueryRows, span_queries - first_query);
        tiles.push_back({span, kv_head, first_query, query_count});
      }
    }
  }
  return tiles;
}

// qkv is [rows][row_width], and is changed in place. out is [rows][heads][head_dim].
inline void attention(const Attention& op, const Step& step, float* qkv, float* out) {
  const int64_t group_size = op.group_size();
  const std::vector<QueryTile> tiles = cut_into_tiles(op, step);
  const int64_t tile_count = tiles.size();

  // All keys and values must be in the cache before any tile reads it.
  // A token's queries may lie in several tiles. It must be rotated once, so the tile with its first query does that.
  op.thread_pool->parallel_for(tile_count, Runs::kShrinking, [&](int64_t i) {
    const QueryTile& tile = tiles[i];
    const Span& span = *tile.span;
    const int64_t end_query = tile.first_query + tile.query_count;
    for (int64_t token = ceil_div(tile.first_query, group_size); token * group_size < end_query; token++) {
      float* row = qkv + (span.first_row + token) * op.row_width();
      rotate_and_cache(op, row, tile.kv_head, span.first_position + token, step.pages + span.first_page);
    }
  });

  // A tile's cost grows with its context, so threads take tiles one at a time.
  op.thread_pool->parallel_for(tile_count, Runs::kSingle, [&](int64_t i) {
    const QueryTile& tile = tiles[i];
    const int32_t* pages = step.pages + tile.span->first_page;
    with_constant<kQueryRows>(tile.query_count, [&](auto height) {
      attend_tile<height()>(op, *tile.span, pages, tile.kv_head, tile.first_query, qkv, out);
    });
  });
}
