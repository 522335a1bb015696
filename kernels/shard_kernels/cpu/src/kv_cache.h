// The paged KV cache, and what happens to a token on its way in: the head norms and the rotary embedding.
//
// The cache is made of lines of kPage words. If a word holds two numbers (see cache_forms.h), those are two dimensions
// of a key, or two tokens of a value. For each KV head, a page holds
//   keys    [word of dimensions][kPage tokens]
//   values  [ceil(head_dim / kPage)][word of tokens][kPage dimensions]
//   scales  [of keys, of values][kPage tokens], if the form has any
// Both products thus read whole lines, and neither has to sum across the lanes of a vector.
//
// With latent attention a page holds only the keys and their scales. Their last dimensions are the values, which
// latents_as_values() lays out anew when they are needed.
#pragma once

#include "cache_forms.h"
#include "scratch.h"
#include "thread_pool.h"

constexpr int kPage = 16;  // tokens in a page; PAGE in native.py

struct Attention {
  const ThreadPool* thread_pool;
  float* cache;            // [page][kv_head][keys, values, scales]
  const Norm* query_norm;  // this and the next five may be null
  const Norm* key_norm;
  const Norm* value_norm;
  const float* sinks;          // [heads]: a score in each softmax, which has no value
  const float* rotary;         // [position][rotary_dim / 2 cosines, then as many sines]
  const int64_t* rotary_axes;  // [rotary_dim / 2]: which of Step::rotary_positions turns each pair
  int64_t rotary_dim;          // how many of a head's first dimensions are rotated
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t latent_dim;    // if not 0, so many of a key's last dimensions are its value
  int64_t window;        // how many positions a query sees, counting back from its own; 0 for all
  int64_t sees_ahead;    // whether a query sees up to Step::last_keys
  int64_t queries_only;  // whether another layer fills the cache
  int64_t rounds;        // whether the cache may be in the RoundedForm
  double scale;
  double softcap;  // scores become softcap * tanh(score / softcap); 0 for no cap

  // How many query heads share each KV head.
  int64_t group_size() const { return heads / kv_heads; }

  int64_t value_dim() const { return latent_dim ? latent_dim : head_dim; }

  // How many vectors a KV head caches for each token.
  int64_t cached_vectors() const { return latent_dim ? 1 : 2; }

  // A row of qkv is one token: its query heads, then any key heads, then any value heads.
  int64_t row_width() const { return (heads + (queries_only ? 0 : cached_vectors() * kv_heads)) * head_dim; }

  // Of one head's values for a page, which are whole lines.
  template <class Form>
  int64_t value_words() const {
    return kPage / Form::kPerWord * ceil_div(value_dim(), kPage) * kPage;
  }

  // Where the values and the scales of one head start in a page, and where it ends, in words.
  template <class Form>
  int64_t values_at() const {
    return kPage / Form::kPerWord * head_dim;
  }
  template <class Form>
  int64_t scales_at() const {
    return values_at<Form>() + (latent_dim ? 0 : value_words<Form>());
  }
  template <class Form>
  int64_t head_words() const {
    return scales_at<Form>() + (Form::kIsScaled ? cached_vectors() * kPage : 0);
  }
};

// Returns body(form), for the form of this cache.
template <class Body>
INLINE auto with_form(const Attention& op, Body&& body) {
  const bool fills_words = op.head_dim % RoundedForm::kPerWord == 0 && op.latent_dim % RoundedForm::kPerWord == 0;
  return op.rounds && fills_words ? body(RoundedForm{}) : body(FloatForm{});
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
  int64_t rows;
  // These three are set only for the layers that read them. page_table.py explains them.
  const int64_t* rotary_positions;  // [3][rows]
  const int64_t* last_keys;         // [rows]
  const int64_t* state_slots;       // [span_count]
};

// A token's cosines and then its sines, or null.
inline const float* angles_of(const Attention& op, const Step& step, int64_t row, int64_t position) {
  if (!op.rotary) return nullptr;
  if (!op.rotary_axes) return op.rotary + position * op.rotary_dim;

  static thread_local Scratch scratch;
  float* const angles = scratch.take<float>(op.rotary_dim);
  const int64_t half = op.rotary_dim / 2;
  for (int64_t i = 0; i < half; i++) {
    const float* of_axis = op.rotary + step.rotary_positions[op.rotary_axes[i] * step.rows + row] * op.rotary_dim;
    angles[i] = of_axis[i];
    angles[half + i] = of_axis[half + i];
  }
  return angles;
}

// Works in place on one head. The rotary embedding pairs dimension i with dimension i + rotary_dim / 2.
inline void normalize_and_rotate(const Attention& op, const Norm* norm, const float* angles, float* head) {
  if (norm) normalize_row(*norm, head, head);
  if (!angles) return;

  const int64_t half = op.rotary_dim / 2;
  const float* cosines = angles;
  const float* sines = angles + half;
  for (int64_t i = 0; i < half; i++) {
    const float first = head[i];
    const float second = head[half + i];
    head[i] = first * cosines[i] - second * sines[i];
    head[half + i] = second * cosines[i] + first * sines[i];
  }
}

// Where a token is cached.
struct Slot {
  float* head;  // the KV head's part of the page
  int64_t index;
  // Whether its values share their words with a slot that nothing has been written to. That may hold another
  // request's NaN, which a zero weight would not hide.
  bool clears_next;
};

// Returns a head's numbers in the cache's form, until the next call, and writes their scale if there is one.
template <class Form>
INLINE const typename Form::Number* round_head(const Attention& op, const float* floats, float* scales, int64_t slot) {
  static thread_local Scratch scratch;
  auto* const numbers = scratch.take<typename Form::Number>(op.head_dim + Form::kPerWord * kLanes);
  const float scale = Form::round(floats, op.head_dim, numbers);
  if (Form::kIsScaled) scales[slot] = scale;
  return numbers;
}

template <class Form>
INLINE void write_key(const Attention& op, const float* floats, Slot slot) {
  const auto* key = round_head<Form>(op, floats, slot.head + op.scales_at<Form>(), slot.index);
  const int64_t words = op.head_dim / Form::kPerWord;
  for (int64_t word = 0; word < words; word++) {
    std::memcpy(slot.head + word * kPage + slot.index, key + word * Form::kPerWord, sizeof(float));
  }
  if (!op.latent_dim || !slot.clears_next) return;
  for (int64_t word = 0; word < words; word++) slot.head[word * kPage + slot.index + 1] = 0;
}

template <class Form>
INLINE void write_value(const Attention& op, const float* floats, Slot slot) {
  using T = typename Form::Number;
  constexpr int kPerWord = Form::kPerWord;
  const T* value = round_head<Form>(op, floats, slot.head + op.scales_at<Form>() + kPage, slot.index);
  float* values = slot.head + op.values_at<Form>() + slot.index / kPerWord * kPage;
  for (int64_t d = 0; d < op.head_dim; d += kPage, values += kPage / kPerWord * kPage) {
    if (slot.clears_next) std::memset(values, 0, kPage * sizeof(float));
    for (int64_t i = 0; i < std::min<int64_t>(kPage, op.head_dim - d); i++) {
      store(reinterpret_cast<T*>(values + i) + slot.index % kPerWord, load_as<T>(value + d + i));
    }
  }
}

// For one token and KV head: normalises and rotates its heads in qkv, and caches any key and value.
template <class Form>
void rotate_and_cache(const Attention& op, const Step& step, const Span& span, int64_t token, int64_t kv_head,
                      float* qkv) {
  const int64_t dim = op.head_dim;
  const int64_t group_size = op.group_size();
  const int64_t position = span.first_position + token;
  const float* angles = angles_of(op, step, span.first_row + token, position);
  float* row = qkv + (span.first_row + token) * op.row_width();
  for (int64_t head = kv_head * group_size; head < (kv_head + 1) * group_size; head++) {
    normalize_and_rotate(op, op.query_norm, angles, row + head * dim);
  }
  if (op.queries_only) return;

  const int64_t page = step.pages[span.first_page + position / kPage];
  const bool is_newest = token == span.length - 1;
  const Slot slot{op.cache + (page * op.kv_heads + kv_head) * op.head_words<Form>(), position % kPage,
                  is_newest && (position + 1) % Form::kPerWord != 0};
  float* key = row + (op.heads + kv_head) * dim;
  normalize_and_rotate(op, op.key_norm, angles, key);
  write_key<Form>(op, key, slot);
  if (op.latent_dim) return;

  float* value = key + op.kv_heads * dim;
  if (op.value_norm) normalize_row(*op.value_norm, value, value);
  write_value<Form>(op, value, slot);
}

struct AlternateLanes {
  static constexpr int of(int lane) { return lane + lane % 2 * kLanes; }
};

// Two neighbouring lanes hold a square of 16-bit numbers. This transposes each.
INLINE Vec transpose_halves(Vec v) {
  const BitVec own = (BitVec)v;
  const BitVec other = pick_lanes<Partner<1>>(own, own);
  const BitVec lower_halves = (own & 0xffff) | other << 16;
  const BitVec upper_halves = other >> 16 | (own & 0xffff0000);
  return (Vec)pick_lanes<AlternateLanes>(lower_halves, upper_halves);
}

// From one head's keys in a page, writes the latents as the values of a page are laid out.
template <class Form>
NO_INLINE void latents_as_values(const Attention& op, const float* keys, float* values) {
  constexpr int kPerWord = Form::kPerWord;
  constexpr int kSide = kLanes / kPerWord;  // of a square, in lines; it has kLanes dimensions of kLanes tokens
  const float* latents = keys + (op.head_dim - op.latent_dim) / kPerWord * kPage;
  const int64_t dim = op.latent_dim;
  const int64_t last_word = dim / kPerWord - 1;  // which also pads the last line
  for (int64_t d = 0; d < ceil_div(dim, kPage) * kPage; d += kLanes) {
    float* lines = values + d / kPage * (kPage / kPerWord) * kPage + d % kPage;
    for (int token = 0; token < kPage; token += kLanes) {
      Vec square[kSide];
      UNROLL for (int i = 0; i < kSide; i++) {
        square[i] = load(latents + std::min(d / kPerWord + i, last_word) * kPage + token);
        if constexpr (kPerWord == 2) square[i] = transpose_halves(square[i]);
      }
      transpose_squares<kSide, kPerWord>(square);
      UNROLL for (int i = 0; i < kSide; i++) store(lines + (token / kPerWord + i) * kPage, square[i]);
    }
  }
}
