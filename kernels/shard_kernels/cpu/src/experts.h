// A mixture of experts. The rows are grouped by the experts that they have chosen, and no other expert is read.
//
// Order of summation: an expert's result for a row is that of linear.h, whichever rows share the expert. A row's
// results are then weighted and added in the order of its choices.
#pragma once

#include <numeric>

#include "grouped_linear.h"

struct Experts {
  const ThreadPool* thread_pool;
  const Linear* ups;    // [count], gated
  const Linear* downs;  // [count]
  int64_t count;
  int64_t top_k;
};

// A step's choices, sorted by expert. Each has a *place* in that order.
struct SortedChoices {
  struct Group {
    int32_t expert;
    int32_t first_place;
    int32_t size;
  };
  std::vector<Group> groups;    // of the chosen experts, the largest first
  std::vector<int32_t> rows;    // of each place
  std::vector<int32_t> places;  // of each choice

  SortedChoices(const Experts& op, const int32_t* experts, int64_t choices) : rows(choices), places(choices) {
    std::vector<int32_t> next_places(op.count + 1);
    for (int64_t choice = 0; choice < choices; choice++) next_places[experts[choice] + 1]++;
    std::partial_sum(next_places.begin(), next_places.end(), next_places.begin());
    for (int32_t expert = 0; expert < op.count; expert++) {
      const int32_t size = next_places[expert + 1] - next_places[expert];
      if (size) groups.push_back({expert, next_places[expert], size});
    }
    std::sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) { return a.size > b.size; });

    for (int64_t choice = 0; choice < choices; choice++) {
      places[choice] = next_places[experts[choice]]++;
      rows[places[choice]] = choice / op.top_k;
    }
  }
};

// out[width] = the sum of the rows of `results` at these places, each times its weight.
inline void add_weighted(const float* results, int64_t width, const int32_t* places, const float* weights,
                         int64_t count, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec total{};
    for (int64_t n = 0; n < count; n++) {
      total = mul_add(load_padded(results + places[n] * width + i, width - i), splat(weights[n]), total);
    }
    store_up_to(out + i, total, width - i);
  }
}

// `experts` and `weights` are [rows][top_k]. If one of those experts does not exist, it only returns false.
inline bool mix_experts(const Experts& op, const float* x, const int32_t* experts, const float* weights, float* out,
                        int64_t rows) {
  const int64_t choices = rows * op.top_k;
  const auto exists = [&](int32_t expert) { return expert >= 0 && expert < op.count; };
  if (!std::all_of(experts, experts + choices, exists)) return false;
  if (choices == 0) return true;

  const SortedChoices sorted(op, experts, choices);
  const int64_t inputs = op.ups[0].inputs;
  const int64_t size = op.ups[0].outputs;
  const int64_t outputs = op.downs[0].outputs;
  static thread_local Scratch scratches[2];
  float* const activations = scratches[0].take<float>(choices * size);  // by place, like the results
  float* const results = scratches[1].take<float>(choices * outputs);

  std::vector<Multiplication> products;
  products.reserve(sorted.groups.size());
  for (const auto& group : sorted.groups) {
    const Inputs own_rows{x, group.size, inputs, inputs, &sorted.rows[group.first_place]};
    products.emplace_back(op.ups[group.expert], own_rows, activations + group.first_place * size, size);
  }
  multiply_all(*op.thread_pool, products);

  products.clear();
  for (const auto& group : sorted.groups) {
    const Inputs own_rows{activations + group.first_place * size, group.size, size, size};
    products.emplace_back(op.downs[group.expert], own_rows, results + group.first_place * outputs, outputs);
  }
  multiply_all(*op.thread_pool, products);

  for_each_row(*op.thread_pool, rows, [&](int64_t row) {
    const int64_t first = row * op.top_k;
    add_weighted(results, outputs, &sorted.places[first], weights + first, op.top_k, out + row * outputs);
  });
  return true;
}
