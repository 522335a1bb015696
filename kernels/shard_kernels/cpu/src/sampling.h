// Chooses a token for each row of logits, as ../../sampling/definition.py defines it, without sorting.
//
// The token with the best noisy score is a draw from all tokens. If top-p keeps it, it is also the best of those that
// top-p keeps. If not, the draw is repeated among the likelier tokens, with the same noise. Each repeat halves their
// mass on average, so top-p usually costs one more pass over the row.
//
// Order of summation: one thread sums a whole row, lane by lane along it and then across the lanes.
#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "activation.h"
#include "simd.h"
#include "thread_pool.h"

// ROW in ../../sampling/request.py explains these fields.
struct SampledRow {
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t top_k;
  int32_t counts_row;
  int32_t mask_row;
  uint32_t noise_offset;
  uint32_t noise_salt;
};

struct Sampling {
  const ThreadPool* thread_pool;
  const SampledRow* rows;
  const int16_t* counts;        // [any][vocab_size]
  const uint8_t* masks;         // [any][mask_bytes]
  const int64_t* bias_indices;  // into all the logits, row after row
  const float* bias_values;
  int64_t bias_count;
  int64_t mask_bytes;
  int64_t vocab_size;
};

constexpr int64_t kNoToken = -1;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLn2 = 0.69314718f;
constexpr int kBlock = 64;  // logits that are ruled out together, with one look across the lanes

INLINE bool any_lane(IntVec flags) {
  uint64_t words[kLanes / 2];
  std::memcpy(words, &flags, sizeof flags);
  uint64_t any = 0;
  UNROLL for (uint64_t word : words) any |= word;
  return any;
}

struct Logits {
  float* values;
  int64_t count;

  // Calls visit(block, first token) for each block. The last is padded with tokens that cannot be chosen.
  template <class Visit>
  INLINE void for_each_block(Visit&& visit) const {
    float padded[kBlock];
    for (int64_t first = 0; first < count; first += kBlock) {
      const float* block = values + first;
      if (first + kBlock > count) {
        std::fill(std::copy(block, block + (count - first), padded), padded + kBlock, -kInfinity);
        block = padded;
      }
      visit(block, first);
    }
  }

  // The same, for the blocks in which some logit is at least `lowest`. The visitor may raise that.
  template <class Visit>
  INLINE void for_each_block_reaching(const float& lowest, Visit&& visit) const {
    for_each_block([&](const float* block, int64_t first) {
      if (lowest > -kInfinity) {
        IntVec reaches{};
        UNROLL for (int i = 0; i < kBlock; i += kLanes) reaches |= load(block + i) >= lowest;
        if (!any_lane(reaches)) return;
      }
      visit(block, first);
    });
  }
};

INLINE BitVec lane_numbers() {
  BitVec numbers;
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE IntVec load_counts(const int16_t* from) {
  IntVec counts;
  UNROLL for (int lane = 0; lane < kLanes; lane++) counts[lane] = from[lane];
  return counts;
}

inline void penalize(Logits logits, const int16_t* counts, const SampledRow& row) {
  constexpr int kPrefetchDistance = 768;  // tokens; both rows come from memory, and waiting for that is most of the cost
  float* values = logits.values;
  const float factor = row.repetition_penalty;
  const float presence = row.presence_penalty;
  const float frequency = row.frequency_penalty;
  const float inverse = 1 / factor;
  const auto penalized = [&](Vec x, IntVec count) {
    const Vec repeated = x * (x > 0 ? splat(inverse) : splat(factor));
    const Vec penalty = mul_add(__builtin_convertvector(count >> 1, Vec), splat(frequency), splat(presence));
    return count > 0 ? repeated - (count > 1 ? penalty : Vec{}) : x;
  };
  int64_t token = 0;
  for (; token + kLanes <= logits.count; token += kLanes) {
    prefetch_to_l1(values + token + kPrefetchDistance);
    prefetch_to_l1(counts + token + kPrefetchDistance);
    store(values + token, penalized(load(values + token), load_counts(counts + token)));
  }
  for (; token < logits.count; token++) {
    values[token] = penalized(splat(values[token]), IntVec{} + counts[token])[0];
  }
}

inline void apply_mask(Logits logits, const uint8_t* mask) {
  constexpr int kWordBits = 32;
  int64_t token = 0;
  for (; token + kWordBits <= logits.count; token += kWordBits) {
    const BitVec word = BitVec{} + load_as<uint32_t>(mask + token / 8);
    UNROLL for (int bit = 0; bit < kWordBits; bit += kLanes) {
      float* values = logits.values + token + bit;
      const BitVec own_bit = (BitVec{} + 1) << (lane_numbers() + bit);
      store(values, (word & own_bit) != 0 ? load(values) : splat(-kInfinity));
    }
  }
  for (; token < logits.count; token++) {
    if (!(mask[token / 8] >> token % 8 & 1)) logits.values[token] = -kInfinity;
  }
}

inline void add_biases(Logits logits, const Sampling& op, int64_t row) {
  const int64_t start = row * op.vocab_size;
  const int64_t* end = op.bias_indices + op.bias_count;
  for (auto index = std::lower_bound(op.bias_indices, end, start); index < end; index++) {
    if (*index >= start + op.vocab_size) return;
    logits.values[*index - start] += op.bias_values[index - op.bias_indices];
  }
}

// The first of the likeliest tokens, or kNoToken.
inline int64_t find_likeliest(Logits logits) {
  int64_t best = kNoToken;
  float largest = -kInfinity;
  bool has_nan = false;
  logits.for_each_block([&](const float* block, int64_t first) {
    IntVec is_no_larger = ~IntVec{};  // which is false for a NaN too
    UNROLL for (int i = 0; i < kBlock; i += kLanes) is_no_larger &= load(block + i) <= largest;
    if (!any_lane(~is_no_larger)) return;
    for (int i = 0; i < kBlock; i++) {
      has_nan |= std::isnan(block[i]);
      if (block[i] > largest) {
        largest = block[i];
        best = first + i;
      }
    }
  });
  return has_nan || largest == kInfinity ? kNoToken : best;
}

// The k-th largest logit. Candidates gather until there are twice too many, and the worse half then raises the bar.
inline float find_kth_largest(Logits logits, int64_t k) {
  static thread_local std::vector<float> storage;
  std::vector<float>& candidates = storage;
  candidates.clear();
  float bar = -kInfinity;
  const auto keep_the_best = [&] {
    std::nth_element(candidates.begin(), candidates.begin() + (k - 1), candidates.end(), std::greater<>());
    bar = candidates[k - 1];
    candidates.resize(k);
  };
  logits.for_each_block_reaching(bar, [&](const float* block, int64_t) {
    std::copy_if(block, block + kBlock, std::back_inserter(candidates), [&](float x) { return x > bar; });
    if (int64_t(candidates.size()) >= 2 * k) keep_the_best();
  });
  if (int64_t(candidates.size()) >= k) keep_the_best();
  return bar;
}

// The draw for one row.
class Draw {
 public:
  Draw(Logits logits, const SampledRow& row, int64_t likeliest)
      : logits_(logits),
        row_(row),
        likeliest_(likeliest),
        largest_(logits.values[likeliest]),
        inverse_temperature_(1 / row.temperature) {}

  int64_t run() const {
    const bool has_top_k = row_.top_k > 0 && row_.top_k < logits_.count;
    const float last_of_top_k = has_top_k ? find_kth_largest(logits_, row_.top_k) : -kInfinity;
    float lowest = std::max(last_of_top_k, largest_ + row_.temperature * std::log(row_.min_p));
    for (;;) {
      const int64_t token = best_noisy_token(lowest);
      const float logit = logits_.values[token];
      if (row_.top_p >= 1 || logit == largest_ || is_inside_top_p(logit, last_of_top_k)) return token;
      lowest = std::nextafter(logit, kInfinity);
    }
  }

 private:
  static constexpr uint32_t kNoiseFactors[] = {0x9E3779B1, 0x7FEB352D, 0x846CA68B};

  // Odd numbers below 2^31, which stand for uniform numbers between 0 and 1.
  template <class Bits>
  INLINE Bits random_numbers(Bits tokens_times_first_factor) const {
    Bits bits = tokens_times_first_factor + row_.noise_offset;
    bits = (bits ^ (bits >> 16)) * kNoiseFactors[1];
    bits = (bits ^ (bits >> 15) ^ row_.noise_salt) * kNoiseFactors[2];
    return (bits >> 1) | 1;
  }

  float score(int64_t token) const {
    const float number = random_numbers(uint32_t(token) * kNoiseFactors[0]);
    const float uniform = std::min(number * 0x1p-31f, 1 - 0x1p-24f);
    return (logits_.values[token] - largest_) * inverse_temperature_ - std::log(-std::log1p(-uniform));
  }

  // Among the tokens whose logit is at least `lowest`. Only the few that could beat the best so far get their exact
  // score. A token's noise is at most -ln(uniform), and the bits of a float are at most its scaled and shifted log2.
  int64_t best_noisy_token(float lowest) const {
    constexpr float kLnPerBit = kLn2 / (1 << 23);
    constexpr float kLnOfBitsOfOne = (127 + 31) * kLn2 + 1e-3f;  // of 2^31, with a margin for rounding
    int64_t best = likeliest_;
    float best_score = score(best);
    logits_.for_each_block_reaching(lowest, [&](const float* block, int64_t first) {
      BitVec tokens_times_factor = lane_numbers() * kNoiseFactors[0] + uint32_t(first) * kNoiseFactors[0];
      IntVec could_win[kBlock / kLanes];
      IntVec any_could_win{};
      const float bar = best_score - kLnOfBitsOfOne;
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Vec x = load(block + i);
        const Vec number = __builtin_convertvector((IntVec)random_numbers(tokens_times_factor), Vec);
        const Vec bits = __builtin_convertvector((IntVec)number, Vec);
        const Vec bound = mul_add(bits, splat(-kLnPerBit), (x - largest_) * inverse_temperature_);
        could_win[i / kLanes] = (bound > bar) & (x >= lowest);
        any_could_win |= could_win[i / kLanes];
        tokens_times_factor += kLanes * kNoiseFactors[0];
      }
      if (!any_lane(any_could_win)) return;
      for (int i = 0; i < kBlock; i++) {
        if (!could_win[i / kLanes][i % kLanes]) continue;
        const float own_score = score(first + i);
        if (own_score <= best_score) continue;
        best_score = own_score;
        best = first + i;
      }
    });
    return best;
  }

  // Whether the likelier tokens have less than top_p of the mass that top-k leaves. A rough sum nearly always tells.
  bool is_inside_top_p(float logit, float last_of_top_k) const {
    constexpr float kRoughError = 1.07f;
    const auto rough = split_mass(logit, last_of_top_k, [&](Vec x, IntVec is_kept) { return rough_mass(x, is_kept); });
    if (is_less_than_top_p(rough.likelier * kRoughError, rough.rest)) return true;
    if (!is_less_than_top_p(rough.likelier, rough.rest * kRoughError)) return false;
    const auto exact = split_mass(logit, last_of_top_k, [&](Vec x, IntVec is_kept) { return exact_mass(x, is_kept); });
    return is_less_than_top_p(exact.likelier, exact.rest);
  }

  bool is_less_than_top_p(float likelier, float rest) const { return likelier * (1 - row_.top_p) < rest * row_.top_p; }

  // Relative to the likeliest token's, and 0 for a token that is not kept.
  INLINE Vec exact_mass(Vec logits, IntVec is_kept) const {
    return (Vec)((IntVec)exponential((logits - largest_) * inverse_temperature_) & is_kept);
  }

  // From the exact mass to 1.062 times that: a float whose bits grow evenly with the logit.
  INLINE Vec rough_mass(Vec logits, IntVec is_kept) const {
    const Vec bits = mul_add(logits - largest_, splat(inverse_temperature_ * ((1 << 23) / kLn2)), splat(127 << 23));
    return (Vec)__builtin_convertvector((Vec)((IntVec)bits & is_kept), IntVec);
  }

  struct Masses {
    float likelier;
    float rest;
  };

  template <class Mass>
  INLINE Masses split_mass(float logit, float last_of_top_k, Mass mass_of) const {
    constexpr float kNegligible = -40;  // the ln of a token's mass over the likeliest one's
    const float lowest = std::max(last_of_top_k, largest_ + kNegligible * row_.temperature);
    Vec likelier{};
    Vec rest{};
    logits_.for_each_block_reaching(last_of_top_k, [&](const float* block, int64_t) {
      Vec likelier_in_block{};
      Vec rest_in_block{};
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Vec x = load(block + i);
        const IntVec mass = (IntVec)mass_of(x, x >= lowest);
        const Vec likelier_mass = in_register((Vec)(mass & (x > logit)));
        likelier_in_block = in_register(likelier_in_block + likelier_mass);
        rest_in_block = in_register(rest_in_block + (Vec)(mass ^ (IntVec)likelier_mass));
      }
      likelier += likelier_in_block;
      rest += rest_in_block;
    });
    return {sum_lanes(likelier), sum_lanes(rest)};
  }

  const Logits logits_;
  const SampledRow row_;
  const int64_t likeliest_;
  const float largest_;
  const float inverse_temperature_;
};

// Overwrites the logits, which are [rows][vocab_size].
inline void choose_tokens(const Sampling& op, float* all_logits, int64_t* tokens, int64_t rows) {
  op.thread_pool->parallel_for(rows, Runs::kSingle, [&](int64_t index) {
    const SampledRow& row = op.rows[index];
    const Logits logits{all_logits + index * op.vocab_size, op.vocab_size};
    if (row.counts_row >= 0) penalize(logits, op.counts + row.counts_row * op.vocab_size, row);
    if (row.mask_row >= 0) apply_mask(logits, op.masks + row.mask_row * op.mask_bytes);
    add_biases(logits, op, index);
    const int64_t likeliest = find_likeliest(logits);
    const bool draws = likeliest != kNoToken && row.temperature > 0;
    tokens[index] = draws ? Draw(logits, row, likeliest).run() : likeliest;
  });
}
