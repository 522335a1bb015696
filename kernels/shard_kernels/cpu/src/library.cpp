// The C interface that native.py calls. It takes plain buffers and needs neither Python's headers nor torch's.
//
// native.py mirrors every structure that crosses this interface, field for field: change both together.
// Activations are contiguous float32 with one row for each token. Nothing here checks a shape.
//
// Every kernel is batch-invariant: a token's result has the same bits in any batch and with any number of threads.
// That is what makes a resumed stream exact. Each header states the order of summation that it must keep.
#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "grouped_linear.h"
#include "linear.h"
#include "norm.h"
#include "router.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// setup.py defines SOURCE_HASH, by which native.py refuses a library that was built from other sources.
EXPORT const char* sk_source_hash() { return SOURCE_HASH; }

EXPORT void sk_norm(const Norm* op, float* x, const float* delta, float* out, int rows) {
  add_and_normalize(*op, x, delta, out, rows);
}

EXPORT void sk_linear(const Linear* op, const float* x, float* out, int rows) {
  linear(*op, x, out, rows);
}

EXPORT void sk_adapted_linear(const Linear* op, const SlotTerms* slots, const AdapterRows* adapted, const float* x,
                              float* out, int rows) {
  adapted_linear(*op, slots, *adapted, x, out, rows);
}

EXPORT void sk_look_up(const Linear* op, const int64_t* indices, float* out, int rows) {
  look_up(*op, indices, out, rows);
}

EXPORT void sk_head_linear(const HeadLinear* op, const float* x, float* out, int rows) {
  head_linear(*op, x, out, rows);
}

EXPORT void sk_route(const Router* op, const float* x, int32_t* experts, float* weights, int rows) {
  route(*op, x, experts, weights, rows);
}

EXPORT bool sk_experts(const Experts* op, const float* x, const int32_t* experts, const float* weights, float* out,
                       int rows) {
  return mix_experts(*op, x, experts, weights, out, rows);
}

EXPORT void sk_delta_net(const DeltaNet* op, const Step* step, const float* qkv, const float* gates, float* out) {
  delta_net(*op, *step, qkv, gates, out);
}

EXPORT int64_t sk_page_words(const Attention* op) { return page_words(*op); }

EXPORT void sk_attention(const Attention* op, const Step* step, float* qkv, float* out) {
  attention(*op, *step, qkv, out);
}

EXPORT void sk_choose_tokens(const Sampling* op, float* logits, int64_t* tokens, int rows) {
  choose_tokens(*op, logits, tokens, rows);
}
