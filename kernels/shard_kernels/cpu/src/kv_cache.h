// The paged KV cache, and what happens to a token on its way in: the head norms and the rotary embedding.
//
// The cache is made of lines of kPage words. If a word holds two numbers (see cache_forms.h), those are two dimensions
// of a key, or two tokens of a value. For each KV head, a page holds
//   keys    [word of dimensions][kPage tokens]
//   values  [ceil(head_dim / kPage)][word of tokens][kPage dimensions]
//   scales  [of keys, of values][kPage tokens], if the form has any
// Both products thus read whole lines, and neither has to sum across the lanes of a vector.
#pragma once

#include "cache_forms.h"
#include "scratch.h"
#include "thread_pool.h"

constexpr int kPage = 16;  // tokens in a page; PAGE in native.py

struct Attention {
  const ThreadPool* thread_pool;
  float* cache;            // [page][kv_head][keys, values, scales]
  const Norm* query_norm;  // null if the model does not normalise its heads
  const Norm* key_norm;    // null whenever query_norm is
  const float* rotary;     // [position][rotary_dim / 2 cosines, then as many sines], or null
  int64_t rotary_dim;      // how many of a head's first dimensions are rotated
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t window;  // how many positions a query sees, counting its own; 0 for all
  int64_t rounds;  // whether the cache may be in the RoundedForm
  double scale;
  double softcap;  // scores become softcap * tanh(score / softcap); 0 for no cap

  // How many query heads share each KV head.
  int64_t group_size() const { return heads / kv_heads; }

  // head_dim rounded up to whole lines, as the values are stored.
  int64_t padded_dim() const { return ceil_div(head_dim, kPage) * kPage; }

  // A row of qkv is one token: its query heads, then its key heads, then its value heads.
  int64_t row_width() const { return (heads + 2 * kv_heads) * head_dim; }

  // Where the values and the scales of one head start in a page, and where it ends, in words.
  template <class Form>
  int64_t values_at() const {
    return kPage / Form::kPerWord * head_dim;
  }
  template <class Form>
  int64_t scales_at() const {
    return values_at<Form>() + kPage / Form::kPerWord * padded_dim();
  }
  template <class Form>
  int64_t head_words() const {
    return scales_at<Form>() + (Form::kIsScaled ? 2 * kPage : 0);
  }
};

// Returns body(form), for the form of this cache.
template <class Body>
INLINE auto with_form(const Attention& op, Body&& body) {
  return op.rounds && op.head_dim % RoundedForm::kPerWord == 0 ? body(RoundedForm{}) : body(FloatForm{});
}

inline int64_t page_words(const Attention& op) {
  return with_form(op, [&](auto form) { return op.kv_heads * op.head_words<decltype(form)>(); });
}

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

// `head` points to the KV head's part of the page.
template <class Form>
INLINE void write_token(const Attention& op, const float* float_key, const float* float_value, int64_t slot,
                        bool is_newest, float* head) {
  using T = typename Form::Number;
  constexpr int kPerWord = Form::kPerWord;
  static thread_local Scratch scratch;
  const int64_t room = op.head_dim + kPerWord * kLanes;
  T* const key = scratch.take<T>(2 * room);
  T* const value = key + room;
  const float key_scale = Form::round(float_key, op.head_dim, key);
  const float value_scale = Form::round(float_value, op.head_dim, value);
  if (Form::kIsScaled) {
    head[op.scales_at<Form>() + slot] = key_scale;
    head[op.scales_at<Form>() + kPage + slot] = value_scale;
  }

  for (int64_t word = 0; word < op.head_dim / kPerWord; word++) {
    std::memcpy(head + word * kPage + slot, key + word * kPerWord, sizeof(float));
  }
  float* values = head + op.values_at<Form>() + slot / kPerWord * kPage;
  // The other half of the newest token's words may hold another request's NaN, which a zero weight would not hide.
  const bool clears_next = kPerWord > 1 && is_newest && slot % kPerWord == 0;
  for (int64_t d = 0; d < op.head_dim; d += kPage, values += kPage / kPerWord * kPage) {
    if (clears_next) std::memset(values, 0, kPage * sizeof(float));
    for (int64_t i = 0; i < std::min<int64_t>(kPage, op.head_dim - d); i++) {
      store(reinterpret_cast<T*>(values + i) + slot % kPerWord, load_as<T>(value + d + i));
    }
  }
}

// For one token and KV head: normalises and rotates the queries and the key in qkv, and caches the key and the value.
template <class Form>
void rotate_and_cache(const Attention& op, const Step& step, const Span& span, int64_t token, int64_t kv_head,
                      float* qkv) {
  const int64_t dim = op.head_dim;
  const int64_t group_size = op.group_size();
  const int64_t position = span.first_position + token;
  float* row = qkv + (span.first_row + token) * op.row_width();
  for (int64_t head = kv_head * group_size; head < (kv_head + 1) * group_size; head++) {
    normalize_and_rotate(op, op.query_norm, position, row + head * dim);
  }
  float* key = row + (op.heads + kv_head) * dim;
  const float* value = key + op.kv_heads * dim;
  normalize_and_rotate(op, op.key_norm, position, key);

  const int64_t page = step.pages[span.first_page + position / kPage];
  float* head = op.cache + (page * op.kv_heads + kv_head) * op.head_words<Form>();
  const bool is_newest = token == span.length - 1;
  write_token<Form>(op, key, value, position % kPage, is_newest, head);
}
