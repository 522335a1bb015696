// The C interface that native.py calls. It takes plain buffers and needs neither Python's headers nor torch's.
#include "attention.h"
#include "linear.h"
#include "norm.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT const char* sk_source_hash() { return SOURCE_HASH; }

EXPORT void sk_norm(const Norm* op, float* x, const float* delta, float* out, int rows) {
  add_and_normalize(*op, x, delta, out, rows);
}

EXPORT void sk_linear(const Linear* op, const float* x, float* out, int rows) { linear(*op, x, out, rows); }

EXPORT void sk_attention(const Attention* op, const Step* step, float* qkv, float* out) {
  attention(*op, *step, qkv, out);
}
