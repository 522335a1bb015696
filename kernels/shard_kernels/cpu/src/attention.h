// Attention over the paged KV cache. No page is read that lies wholly before the windows of a span's queries.
//
// The queries that share a KV head are numbered token by token, and within a token head by head. The work is cut up so:
//   task   up to kTaskQueries consecutive queries of one span, for which the keys and values come from memory once.
//   block  kKeyBlock positions, from a multiple of that on. A task goes through them in order, with a running softmax.
//   tile   a block and up to kQueryRows queries.
//
// Order of summation: a score sums in order of dimension, and a result in order of position, rescaled at the start of
// each block. The softmax's divisor sums lane by lane and then across the lanes, and a position's lane is fixed.
// A masked position adds exactly zero and a masked block rescales by exactly one, so a query's result does not depend
// on which other queries share its task.
#pragma once

#include <cfloat>
#include <vector>

#include "activation.h"
#include "kv_cache.h"

constexpr int kLineVecs = kPage / kLanes;
constexpr int kTileWidth = kTileLines * kPage;
constexpr int kKeyBlock = 256;
constexpr int kTaskQueries = 10 * kQueryRows;
// From one query's scores to the next. The products write whole tiles, which may end past the block.
constexpr int kScoreStride = kKeyBlock + kTileWidth;

// The inner loop of both products. For each of `count` lines in order, at each of the places, and for each query r:
//   sums[r][place] += factors[r * query_step + line] * places[place][line]
// It meanwhile prefetches as many lines from each of the `upcoming` places.
template <class Form, int R>
INLINE void accumulate(Vec (&sums)[R][kTileLines * kLineVecs], const float* factors, int64_t query_step,
                       const float* const (&places)[kTileLines], const float* const (&upcoming)[kTileLines],
                       int64_t count) {
  constexpr int kVecs = kTileLines * kLineVecs;
  NO_UNROLL for (int64_t i = 0; i < count; i++) {
    UNROLL for (int place = 0; place < kTileLines; place++) prefetch_to_l2(upcoming[place] + i * kPage);
    Vec lines[kVecs];
    UNROLL for (int v = 0; v < kVecs; v++) {
      lines[v] = in_register(load(places[v / kLineVecs] + i * kPage + v % kLineVecs * kLanes));
    }
    UNROLL for (int r = 0; r < R; r++) {
      const Vec factor = in_register(repeat_word(factors + r * query_step + i));
      UNROLL for (int v = 0; v < kVecs; v++) sums[r][v] = in_register(Form::add_products(sums[r][v], factor, lines[v]));
    }
  }
}

// The part of a block that a tile reads: from the start of a page to the last position that it sees at most.
struct Context {
  const float* head;  // the KV head's part of page 0
  int64_t page_words;
  int64_t values_at;  // 0 for latents
  int64_t scales_at;
  int64_t value_scales_at;
  const int32_t* pages;  // from the first that is read
  int64_t tokens;
  int64_t last_page;  // of those that the task reads, counted from the first here; it may lie in a later block
  const float* latents;  // from latents_as_values(), for the same pages; or null
  int64_t latent_words;  // of each page

  int64_t page_count() const { return ceil_div(tokens, kPage); }

  // An index past the end gives the last page again. Results from that are masked.
  const float* page(int64_t index) const { return head + pages[std::min(index, last_page)] * page_words; }

  const float* values(int64_t index) const {
    return latents ? latents + index * latent_words : page(index) + values_at;
  }
};

// What all contexts of a KV head have in common.
template <class Form>
INLINE Context context_of_head(const Attention& op, int64_t kv_head) {
  Context context{};
  context.head = op.cache + kv_head * op.head_words<Form>();
  context.page_words = op.kv_heads * op.head_words<Form>();
  context.values_at = op.latent_dim ? 0 : op.values_at<Form>();
  context.scales_at = op.scales_at<Form>();
  context.value_scales_at = context.scales_at + (op.latent_dim ? 0 : kPage);
  context.latent_words = op.value_words<Form>();
  return context;
}

INLINE void prefetch_scales(const float* scales) {
  prefetch_to_l2(scales);
  prefetch_to_l2(scales + kPage);
}

// Of a scaled form's sums.
INLINE Vec to_floats(Vec sums) { return __builtin_convertvector((IntVec)sums, Vec); }

// The two products below are not inlined. Inside their caller, GCC runs short of registers for their inner loops.

// scores[R][kScoreStride] = the products of queries[R][query_step] with every key. It prefetches their values.
template <class Form, int R>
NO_INLINE void score_keys(const Context& context, int64_t dim, const float* queries, int64_t query_step,
                          const float* query_scales, float* scores) {
  const int64_t words = dim / Form::kPerWord;
  for (int64_t index = 0; index < context.page_count(); index += kTileLines) {
    const float* keys[kTileLines];
    const float* values[kTileLines];
    UNROLL for (int place = 0; place < kTileLines; place++) {
      keys[place] = context.page(index + place);
      values[place] = keys[place] + context.values_at;
    }
    Vec sums[R][kTileLines * kLineVecs] = {};
    accumulate<Form>(sums, queries, query_step, keys, values, words);
    if constexpr (Form::kIsScaled) {
      UNROLL for (int v = 0; v < kTileLines * kLineVecs; v++) {
        const Vec key_scales = load(keys[v / kLineVecs] + context.scales_at + v % kLineVecs * kLanes);
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = to_floats(sums[r][v]) * key_scales * query_scales[r];
      }
    }
    store_tile(sums, scores + index * kPage, kScoreStride);
  }
}

// totals[R][total_step] += the values, summed with weights[R][kScoreStride]. It prefetches the next block's keys.
template <class Form, int R>
NO_INLINE void sum_values(const Context& context, int64_t dim, const float* weights, const float* weight_scales,
                          float* totals, int64_t total_step) {
  constexpr int kPerWord = Form::kPerWord;
  constexpr int kPageLines = kPage / kPerWord;
  const int64_t last_line = (dim - 1) / kPage;
  const int64_t pages = context.page_count();
  for (int64_t line = 0; line <= last_line; line += kTileLines) {
    Vec sums[R][kTileLines * kLineVecs] = {};
    if (!Form::kIsScaled) load_tile(sums, totals + line * kPage, total_step);
    for (int64_t index = 0; index < pages; index++) {
      const float* page_values = context.values(index);
      const float* next_block = context.page(index + pages);
      if (Form::kIsScaled) prefetch_scales(next_block + context.scales_at);
      const float* values[kTileLines];
      const float* next_keys[kTileLines];
      UNROLL for (int place = 0; place < kTileLines; place++) {
        const int64_t offset = std::min(line + place, last_line) * kPageLines * kPage;
        values[place] = page_values + offset;
        next_keys[place] = next_block + offset;
      }
      // Slots past the newest token may hold another request's NaN, which a zero weight would not hide.
      const int64_t filled = ceil_div(std::min<int64_t>(kPage, context.tokens - index * kPage), kPerWord);
      accumulate<Form>(sums, weights + index * kPageLines, kScoreStride, values, next_keys, filled);
    }
    if constexpr (Form::kIsScaled) {
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int v = 0; v < kTileLines * kLineVecs; v++) {
          const Vec earlier = load(totals + r * total_step + line * kPage + v * kLanes);
          sums[r][v] = mul_add(to_floats(sums[r][v]), splat(weight_scales[r]), earlier);
        }
      }
    }
    store_tile(sums, totals + line * kPage, total_step);
  }
}

// A query's softmax over the blocks so far. Its weights are e^(score - maximum).
struct RunningSoftmax {
  Vec maximum = splat(-FLT_MAX);  // in every lane; it is finite, so that masked scores give weights of zero
  Vec divisor{};

  // Starts with one score that has no value.
  INLINE void start_with(float sink) {
    maximum = splat(std::max(sink, -FLT_MAX));
    divisor[0] = 1;
  }

  // Turns scores[0, length) into weights, which are exactly zero outside [first, last].
  // Returns by how much the sums of the earlier blocks must be multiplied. `length` is a whole number of pages.
  INLINE Vec add_block(float* scores, int64_t length, int64_t first, int64_t last, float cap) {
    if (cap != 0) {
      for (int64_t i = 0; i < length; i += kLanes) {
        store(scores + i, cap * hyperbolic_tangent(load(scores + i) / cap));
      }
    }
    // Masking overwrites a score, so it also removes a NaN that came from a stale key.
    std::fill(scores, scores + std::clamp<int64_t>(first, 0, length), -INFINITY);
    std::fill(scores + std::clamp<int64_t>(last + 1, 0, length), scores + length, -INFINITY);

    Vec maxima = maximum;
    for (int64_t i = 0; i < length; i += kLanes) maxima = max_each_lane(load(scores + i), maxima);
    maxima = across_lanes(maxima, [](Vec a, Vec b) { return max_each_lane(a, b); });
    const Vec rescaling = exponential(maximum - maxima);
    maximum = maxima;

    Vec total = divisor * rescaling;
    for (int64_t i = 0; i < length; i += kLanes) {
      const Vec weights = exponential(load(scores + i) - maxima);
      store(scores + i, weights);
      total += weights;
    }
    divisor = total;
    return rescaling;
  }
};

// The scale of each value of the context, and zeros up to the end of its last page.
INLINE void gather_value_scales(const Context& context, float* scales) {
  for (int64_t index = 0; index < context.page_count(); index++) {
    std::copy_n(context.page(index) + context.value_scales_at, kPage, scales + index * kPage);
  }
  std::fill(scales + context.tokens, scales + context.page_count() * kPage, 0.0f);
}

// Turns a query's weights into words, in place, and returns their scale. They take over the scales of the values.
template <class Form>
INLINE float round_weights(float* weights, int64_t length, const float* value_scales) {
  if constexpr (Form::kIsScaled) {
    Vec total{};
    for (int64_t i = 0; i < length; i += kLanes) {
      const Vec scaled = load(weights + i) * load(value_scales + i);
      store(weights + i, scaled);
      total += scaled;
    }
    // Each value may be near 2^15 in the same dimension, so it is the sum of the weights that must be below that.
    return Form::round_by_norm(weights, length, sum_lanes(total), weights);
  }
  return Form::round(weights, length, weights);
}

struct QueryTask {
  const Span* span;
  int64_t kv_head;
  int64_t first_query;
  int64_t query_count;
};

// The keys and values of the task's queries must all be in the cache.
template <class Form>
void attend(const Attention& op, const Step& step, const QueryTask& task, const float* qkv, float* out) {
  const Span& span = *task.span;
  const int64_t dim = op.head_dim;
  const int64_t value_dim = op.value_dim();
  const int64_t count = task.query_count;
  const int64_t group_size = op.group_size();

  // For each query: its token within the span, its head, and the newest and oldest positions that it sees.
  int64_t tokens[kTaskQueries];
  int64_t heads[kTaskQueries];
  for (int64_t q = 0; q < count; q++) {
    tokens[q] = (task.first_query + q) / group_size;
    heads[q] = task.kv_head * group_size + (task.first_query + q) % group_size;
  }
  auto position = [&](int64_t q) { return span.first_position + tokens[q]; };
  auto newest = [&](int64_t q) { return op.sees_ahead ? step.last_keys[span.first_row + tokens[q]] : position(q); };
  auto oldest = [&](int64_t q) { return op.window ? std::max<int64_t>(0, position(q) + 1 - op.window) : 0; };

  static thread_local Scratch scratch;
  const int64_t stride = ceil_div(dim, kTileWidth) * kTileWidth;
  const int64_t latent_words = op.latent_dim ? op.value_words<Form>() : 0;
  float* queries = scratch.take<float>(2 * count * stride + kKeyBlock / kPage * latent_words);
  float* totals = queries + count * stride;  // [count][stride], like the queries
  float* latents = totals + count * stride;  // the block's, as values
  std::fill_n(totals, count * stride, 0.0f);
  float query_scales[kTaskQueries];
  for (int64_t q = 0; q < count; q++) {
    const float* query = qkv + (span.first_row + tokens[q]) * op.row_width() + heads[q] * dim;
    for (int64_t d = 0; d < dim; d++) queries[q * stride + d] = query[d] * float(op.scale);
    query_scales[q] = Form::round(queries + q * stride, dim, queries + q * stride);
  }

  RunningSoftmax softmaxes[kTaskQueries];
  if (op.sinks) {
    for (int64_t q = 0; q < count; q++) softmaxes[q].start_with(op.sinks[heads[q]]);
  }
  alignas(kCacheLineBytes) float scores[kQueryRows * kScoreStride];
  alignas(kCacheLineBytes) float value_scales[kKeyBlock];
  float weight_scales[kQueryRows];
  const int32_t* pages = step.pages + span.first_page;
  const int64_t last_page = newest(count - 1) / kPage;
  Context context = context_of_head<Form>(op, task.kv_head);
  for (int64_t block = oldest(0) / kKeyBlock * kKeyBlock; block <= newest(count - 1); block += kKeyBlock) {
    auto latents_of = [&](int64_t page) { return latents + (page - block / kPage) * latent_words; };
    if (op.latent_dim) {
      const int64_t end_page = std::min((block + kKeyBlock) / kPage, last_page + 1);
      for (int64_t page = std::max(block, oldest(0)) / kPage; page < end_page; page++) {
        latents_as_values<Form>(op, context.head + pages[page] * context.page_words, latents_of(page));
      }
    }
    for (int64_t first = 0; first < count; first += kQueryRows) {
      const int64_t rows = std::min<int64_t>(kQueryRows, count - first);
      const int64_t first_page = std::max(block, oldest(first)) / kPage;
      const int64_t start = first_page * kPage;
      const int64_t end = std::min(block + kKeyBlock, newest(first + rows - 1) + 1);
      if (start >= end) continue;
      context.pages = pages + first_page;
      context.tokens = end - start;
      context.last_page = last_page - first_page;
      if (op.latent_dim) context.latents = latents_of(first_page);
      const int64_t length = context.page_count() * kPage;

      with_constant<kQueryRows>(rows, [&](auto height) {
        score_keys<Form, height()>(context, dim, queries + first * stride, stride, query_scales + first, scores);
      });
      if (Form::kIsScaled) gather_value_scales(context, value_scales);
      for (int64_t q = first; q < first + rows; q++) {
        float* weights = scores + (q - first) * kScoreStride;
        const Vec rescaling = softmaxes[q].add_block(weights, length, oldest(q) - start, newest(q) - start, op.softcap);
        weight_scales[q - first] = round_weights<Form>(weights, length, value_scales);
        for (float* total = totals + q * stride; total < totals + (q + 1) * stride; total += kLanes) {
          store(total, load(total) * rescaling);
        }
      }
      with_constant<kQueryRows>(rows, [&](auto height) {
        sum_values<Form, height()>(context, value_dim, scores, weight_scales, totals + first * stride, stride);
      });
    }
  }

  for (int64_t q = 0; q < count; q++) {
    float* result = out + ((span.first_row + tokens[q]) * op.heads + heads[q]) * value_dim;
    const float inverse = 1.0f / sum_lanes(softmaxes[q].divisor);
    for (int64_t d = 0; d < value_dim; d++) result[d] = totals[q * stride + d] * inverse;
  }
}

// All queries of latent attention share a KV head, so full tasks would leave threads idle in a small step.
INLINE int64_t queries_per_task(const Attention& op, const Step& step) {
  if (!op.latent_dim) return kTaskQueries;
  const int64_t tiles = ceil_div(step.rows * op.heads, op.thread_pool->threads * kQueryRows);
  return std::clamp<int64_t>(tiles * kQueryRows, kQueryRows, kTaskQueries);
}

INLINE std::vector<QueryTask> cut_into_tasks(const Attention& op, const Step& step) {
  const int64_t task_queries = queries_per_task(op, step);
  const int64_t group_size = op.group_size();
  std::vector<QueryTask> tasks;
  for (const Span* span = step.spans; span < step.spans + step.span_count; span++) {
    const int64_t span_queries = span->length * group_size;
    for (int64_t kv_head = 0; kv_head < op.kv_heads; kv_head++) {
      for (int64_t first_query = 0; first_query < span_queries; first_query += task_queries) {
        const int64_t query_count = std::min(task_queries, span_queries - first_query);
        tasks.push_back({span, kv_head, first_query, query_count});
      }
    }
  }
  return tasks;
}

template <class Form>
void attention_in_form(const Attention& op, const Step& step, float* qkv, float* out) {
  const int64_t group_size = op.group_size();
  const std::vector<QueryTask> tasks = cut_into_tasks(op, step);
  const int64_t task_count = tasks.size();

  // All keys and values must be in the cache before any task reads it.
  // A token's queries may lie in several tasks. It must be rotated once, so the task with its first query does that.
  op.thread_pool->parallel_for(task_count, Runs::kShrinking, [&](int64_t i) {
    const QueryTask& task = tasks[i];
    const int64_t end_query = task.first_query + task.query_count;
    for (int64_t token = ceil_div(task.first_query, group_size); token * group_size < end_query; token++) {
      rotate_and_cache<Form>(op, step, *task.span, token, task.kv_head, qkv);
    }
  });

  // A task's cost grows with its context, so threads take tasks one at a time.
  const auto run_task = [&](int64_t i) { attend<Form>(op, step, tasks[i], qkv, out); };
  op.thread_pool->parallel_for(task_count, Runs::kSingle, run_task);
}

// qkv is [rows][row_width], and is changed in place. out is [rows][heads][value_dim].
inline void attention(const Attention& op, const Step& step, float* qkv, float* out) {
  with_form(op, [&](auto form) { attention_in_form<decltype(form)>(op, step, qkv, out); });
}
