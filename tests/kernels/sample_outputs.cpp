// Prints the kernels' outputs for fixed inputs, so that a build for another CPU can be compared under emulation.
#include <cstdio>

#include "attention.h"
#include "linear.h"

static uint32_t state = 1;
static uint32_t next() { return (state = state * 1664525 + 1013904223) >> 8; }

static std::vector<float> reals(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(next() % 2001) - 1000) / 1000.0f;
  return values;
}

static void print(const std::vector<float>& values) {
  for (float value : values) std::printf("%.7g\n", value);
}

int main() {
  uint64_t work = 0;
  const Team team{2, &work};
  const int inputs = 1061, outputs = 37;
  const auto floats = reals(outputs * inputs), bias = reals(outputs), scales = reals(outputs);
  std::vector<uint16_t> halves(floats.size());  // small numbers, whether read as bf16 or as fp16
  for (uint16_t& bits : halves) bits = (next() & 0x83ff) | 0x3800;
  for (int64_t type : {kFloat32, kBfloat16, kFloat16, kInt8}) {
    for (int rows : {1, 3, 7, 23}) {
      const Matrix matrix{type == kFloat32 ? (const void*)floats.data() : halves.data(), bias.data(),
                          type == kInt8 ? scales.data() : nullptr, type, outputs, inputs};
      auto x = reals(rows * inputs), out = reals(rows * outputs);
      for (float& value : x) value *= type == kInt8 ? 0.002f : 0.1f;
      linear({&team, {matrix, matrix}, 2, inputs, outputs, rows % 2 + type % 2, 1}, x.data(), out.data(), rows);
      print(out);
    }
  }

  auto x = reals(9 * outputs), delta = reals(9 * outputs), out = reals(9 * outputs);
  add_and_normalize({&team, scales.data(), bias.data(), outputs, 1, 1e-5}, x.data(), delta.data(), out.data(), 9);
  print(out);

  auto cache = reals(6 * 2 * kPage * 56), rotary = reals(96 * 16);
  const Attention op{&team, cache.data(), nullptr, nullptr, rotary.data(), 16, 6, 2, 24, 70, 0.2, 3.0};
  const int32_t pages[] = {4, 1, 5, 0, 3, 2};
  for (const Span span : {Span{0, 83, 0, 0}, Span{0, 1, 83, 0}}) {
    auto qkv = reals(span.length * op.row_width()), attended = reals(span.length * 6 * 24);
    attention(op, {&span, pages, 1}, qkv.data(), attended.data());
    print(attended);
  }
}
