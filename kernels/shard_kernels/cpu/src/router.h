// The choice of experts, which experts/definition.py defines.
//
// Order of summation: the logits are those of linear.h, and one thread does all the rest for a row. The softmax's
// divisor sums lane by lane and then across the lanes, and the chosen scores are added best first.
#pragma once

#include "linear.h"

struct Router {
  const Linear* logits;
  const float* choice_bias;  // [experts], or null
  const float* scales;       // [experts], or null
  int64_t top_k;
  int64_t is_softmax;  // otherwise a score is the sigmoid of its logit
  int64_t groups;
  int64_t top_groups;
  int64_t renormalizes;
};

// `scores` has room for whole vectors.
inline void score_experts(const Router& op, const float* logits, int64_t count, float* scores) {
  const int64_t padded = ceil_div(count, kLanes) * kLanes;
  std::copy_n(logits, count, scores);
  std::fill(scores + count, scores + padded, -INFINITY);
  if (!op.is_softmax) {
    for (int64_t i = 0; i < padded; i += kLanes) store(scores + i, sigmoid(load(scores + i)));
    return;
  }

  const float maximum = *std::max_element(logits, logits + count);
  Vec totals{};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec powers = exponential(load(scores + i) - maximum);
    store(scores + i, powers);
    totals += powers;
  }
  const float total = sum_lanes(totals);
  for (int64_t i = 0; i < padded; i += kLanes) store(scores + i, load(scores + i) / total);
}

// Writes the indices of the `wanted` largest merits, best first. Of equal ones it takes the first.
// Whatever the merits are, the indices are distinct and below `count`.
inline void find_best(const float* merits, int64_t count, int64_t wanted, int32_t* best) {
  for (int64_t index = 0; index < count; index++) {
    int64_t place = std::min(index, wanted);
    for (; place > 0 && merits[index] > merits[best[place - 1]]; place--) {
      if (place < wanted) best[place] = best[place - 1];
    }
    if (place < wanted) best[place] = index;
  }
}

// Gives the experts outside the best groups the lowest merit.
inline void keep_best_groups(const Router& op, float* merits, int64_t count) {
  const int64_t size = count / op.groups;
  std::vector<float> group_merits(op.groups);
  for (int64_t group = 0; group < op.groups; group++) {
    const float* own = merits + group * size;
    int32_t best[2];
    find_best(own, size, 2, best);
    group_merits[group] = own[best[0]] + own[best[1]];
  }
  std::vector<int32_t> kept(op.top_groups);
  find_best(group_merits.data(), op.groups, op.top_groups, kept.data());
  for (int64_t group = 0; group < op.groups; group++) {
    if (std::find(kept.begin(), kept.end(), group) == kept.end()) std::fill_n(merits + group * size, size, -INFINITY);
  }
}

inline void choose_experts(const Router& op, const float* logits, int32_t* experts, float* weights) {
  const int64_t count = op.logits->outputs;
  static thread_local Scratch scratch;
  float* const merits = scratch.take<float>(2 * count + kLanes);
  float* const scores = merits + count;
  score_experts(op, logits, count, scores);
  for (int64_t i = 0; i < count; i++) {
    const float merit = op.choice_bias ? scores[i] + op.choice_bias[i] : scores[i];
    merits[i] = std::isnan(merit) ? INFINITY : merit;  // a NaN is chosen, so that it shows in the result
  }
  if (op.top_groups < op.groups) keep_best_groups(op, merits, count);
  find_best(merits, count, op.top_k, experts);

  float total = 0;
  for (int64_t n = 0; n < op.top_k; n++) total += scores[experts[n]];
  const float divisor = op.renormalizes ? total + 1e-20f : 1.0f;
  for (int64_t n = 0; n < op.top_k; n++) {
    weights[n] = scores[experts[n]] / divisor;
    if (op.scales) weights[n] *= op.scales[experts[n]];
  }
}

// `experts` and `weights` are [rows][top_k].
inline void route(const Router& op, const float* x, int32_t* experts, float* weights, int64_t rows) {
  const int64_t count = op.logits->outputs;
  static thread_local Scratch scratch;
  float* const logits = scratch.take<float>(rows * count);
  linear(*op.logits, x, logits, rows);
  for_each_row(*op.logits->thread_pool, rows, [&](int64_t row) {
    choose_experts(op, logits + row * count, experts + row * op.top_k, weights + row * op.top_k);
  });
}
