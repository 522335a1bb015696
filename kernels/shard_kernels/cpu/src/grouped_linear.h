// Many small linear layers in one call, each with its own rows of x. The threads meet once for all of their tasks.
//
// Each is computed by the products of linear.h, so a row's result has the same bits whatever else is in the call.
// The same holds for a layer whose rows have different adapters, which is at the end of this file.
#pragma once

#include <array>
#include <vector>

#include "linear.h"

// Fewer rows than this, in all, are prepared by the calling thread alone.
constexpr int kMinParallelGroupedRows = 32;

// The nth multiplication always gets the nth scratch, which never shrinks. So those with the most rows should be first.
inline void prepare_all(const ThreadPool& thread_pool, std::vector<Multiplication>& products) {
  static thread_local std::vector<std::array<Scratch, kMaxParts>> callers_scratches;
  auto& scratches = callers_scratches;  // on another thread, that name would mean the thread's own
  if (scratches.size() < products.size()) scratches.resize(products.size());

  auto prepare = [&](int64_t index, const Multiplication* earlier) {
    uint64_t unwatched_progress = 0;
    products[index].prepare(ThreadPool{1, &unwatched_progress}, scratches[index].data(), earlier);
  };
  int64_t rows = 0;
  for (const Multiplication& product : products) rows += product.rows();
  if (rows >= kMinParallelGroupedRows) {
    return thread_pool.parallel_for(products.size(), Runs::kSingle, [&](int64_t index) { prepare(index, nullptr); });
  }
  for (size_t index = 0; index < products.size(); index++) prepare(index, index ? &products[index - 1] : nullptr);
}

// There must be at least one.
inline void multiply_all(const ThreadPool& thread_pool, std::vector<Multiplication>& products) {
  prepare_all(thread_pool, products);

  // A thread takes a long run of tasks first, which must not be the costliest ones. So the products are dealt out
  // in turn, into a hand for each thread, and the hands then follow each other.
  std::vector<const Multiplication*> order;
  std::vector<int64_t> first_tasks{0};
  for (int64_t hand = 0; hand < thread_pool.threads; hand++) {
    for (size_t index = hand; index < products.size(); index += thread_pool.threads) {
      order.push_back(&products[index]);
      first_tasks.push_back(first_tasks.back() + products[index].task_count());
    }
  }
  thread_pool.parallel_for(first_tasks.back(), Runs::kShrinking, [&](int64_t task) {
    const int64_t index = std::upper_bound(first_tasks.begin(), first_tasks.end(), task) - first_tasks.begin() - 1;
    order[index]->run(task - first_tasks[index]);
  });
}

// A layer of one shape for each head.
struct HeadLinear {
  const ThreadPool* thread_pool;
  const Linear* heads;
  int64_t head_count;
};

// x is [rows][heads][inputs], and out is [rows][heads][outputs].
inline void head_linear(const HeadLinear& op, const float* x, float* out, int64_t rows) {
  if (rows == 0) return;
  std::vector<Multiplication> products;
  products.reserve(op.head_count);
  for (int64_t index = 0; index < op.head_count; index++) {
    const Linear& head = op.heads[index];
    const Inputs inputs{x + index * head.inputs, rows, head.inputs, op.head_count * head.inputs};
    products.emplace_back(head, inputs, out + index * head.outputs, op.head_count * head.outputs);
  }
  multiply_all(*op.thread_pool, products);
}

// The rows of a step that have an adapter, sorted by the slot that the adapter is in.
struct AdapterRows {
  struct Group {
    int64_t slot;
    int64_t first;  // in `rows`
    int64_t count;
  };
  const Group* groups;
  const int32_t* rows;
  int64_t group_count;
};

using SlotTerms = LowRank[kMaxParts];

// Cuts each group's rows into bands, for each matrix that its adapter changes. Returns the size of all inner results.
inline int64_t list_terms(const Linear& op, const SlotTerms* slots, const AdapterRows& adapted,
                          std::vector<TermRows>& uses) {
  constexpr int64_t kBandRows = 4 * kTileRows;
  int64_t inner_size = 0;
  for (int64_t index = 0; index < adapted.group_count; index++) {
    const AdapterRows::Group& group = adapted.groups[index];
    for (int64_t part = 0; part < op.part_count; part++) {
      const LowRank& term = slots[group.slot][part];
      for (int64_t row = 0; term.rank && row < group.count; row += kBandRows) {
        const int64_t count = std::min(kBandRows, group.count - row);
        uses.push_back({&term, part, adapted.rows + group.first + row, count, inner_size});
        inner_size += count * term.rank;
      }
    }
  }
  return inner_size;
}

// Like linear(), with each row's LoRA terms added before the activation. A row without any has the bits of linear().
inline void adapted_linear(const Linear& op, const SlotTerms* slots, const AdapterRows& adapted, const float* x,
                           float* out, int64_t rows) {
  static thread_local Scratch scratch;
  std::vector<TermRows> uses;
  float* const inner = scratch.take<float>(list_terms(op, slots, adapted, uses));
  if (uses.empty()) return linear(op, x, out, rows);

  const Inputs inputs{x, rows, op.inputs, op.inputs};
  op.thread_pool->parallel_for(uses.size(), Runs::kShrinking, [&](int64_t index) {
    const TermRows& use = uses[index];
    (use.term->type == kFloat32 ? go_down<float> : go_down<Bf16>)(use, inputs, inner);
  });
  const Terms terms{uses, inner};
  linear(op, x, out, rows, &terms);
}
