// Prints the kernels' outputs for fixed inputs, so that a build for another CPU can be compared under emulation.
#include <cstdio>

#include "attention.h"
#include "linear.h"

// Both leave a remainder for every size of vector, panel and task, and the inputs take more than one block.
constexpr int kInputs = 2085;
constexpr int kOutputs = 37;

static uint64_t progress = 0;
static const ThreadPool thread_pool{/*threads=*/2, &progress};

// A linear congruential generator, which gives the same numbers with every compiler and library.
static uint32_t random_bits() {
  static uint32_t state = 1;
  state = state * 1664525 + 1013904223;
  return state >> 8;
}

// Numbers from -1 to 1.
static std::vector<float> random_floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(random_bits() % 2001) - 1000) / 1000.0f;
  return values;
}

// These have a fixed exponent, so they are small numbers whether they are read as bfloat16 or as float16.
static std::vector<uint16_t> random_halves(size_t count) {
  constexpr uint16_t kSignAndMantissa = 0x83ff;
  constexpr uint16_t kExponent = 0x3800;
  std::vector<uint16_t> values(count);
  for (uint16_t& bits : values) bits = (random_bits() & kSignAndMantissa) | kExponent;
  return values;
}

static void print(const std::vector<float>& values) {
  for (float value : values) std::printf("%.7g\n", value);
}

// Rounding these loses nothing, so a build that rounds its inputs must agree with one that cannot.
static std::vector<float> random_inputs(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(random_bits() % 3) - 1) / 8.0f;
  return values;
}

static void print_products(const Matrix& matrix, int64_t activation) {
  for (int64_t rounds_inputs : {0, 1}) {
    const Linear op{&thread_pool, {matrix, matrix}, /*part_count=*/2, kInputs, kOutputs, activation, /*gated=*/1,
                    rounds_inputs};
    for (int rows : {1, 3, 23, matrix.type == kBfloat16 && rounds_inputs ? 150 : 7}) {
      const auto x = random_inputs(rows * kInputs);
      auto out = random_floats(rows * kOutputs);
      linear(op, x.data(), out.data(), rows);
      print(out);
    }
  }
}

static void print_float_products() {
  const auto floats = random_floats(kOutputs * kInputs);
  const auto halves = random_halves(kOutputs * kInputs);
  const auto bias = random_floats(kOutputs);
  for (int64_t type : {kFloat32, kBfloat16, kFloat16}) {
    Matrix matrix{halves.data(), /*packed=*/nullptr, bias.data(), type, kOutputs, /*stride=*/kInputs};
    if (type == kFloat32) matrix.data = floats.data();
    print_products(matrix, type % 2 == 0 ? kSilu : kGeluTanh);
  }
}

static void print_packed_products() {
  constexpr int kWidth = ceil_div(kInputs, kRun) * kRun;
  constexpr int kWeights = 2 * kTaskColumns * kWidth;
  std::vector<uint32_t> codes(kWeights / 4);
  for (uint32_t& word : codes) word = random_bits() << 16 ^ random_bits();
  std::vector<int8_t> small_numbers(kWeights);
  for (int8_t& number : small_numbers) number = random_bits() % 7 - 3;
  auto scales = random_floats(kWeights);
  for (float& scale : scales) scale /= 256;

  // A table that spans 128 or more takes other instructions, as 8 bits do.
  const struct { int bits, table_step, block; } cases[] = {{8, 0, 0}, {4, 0, 32}, {4, 3, 0}, {4, 15, 16}, {3, 0, 16}};
  for (const auto& each : cases) {
    Packed packed{codes.data(), scales.data()};
    packed.width = kWidth;
    packed.bits = each.bits;
    packed.group = 64;
    packed.block = each.block;
    packed.has_table = each.table_step != 0;
    for (int code = 0; code < 16; code++) packed.table[code] = (code * 5 % 16 - 8) * each.table_step;
    if (each.block) {
      packed.multipliers = small_numbers.data();
      packed.zeros = small_numbers.data() + 1;
    }
    print_products({/*data=*/nullptr, &packed, /*bias=*/nullptr, /*type=*/0, kOutputs, /*stride=*/0}, kSilu);
  }
}

static void print_norm() {
  constexpr int kRows = kMinParallelNormRows + 1;
  constexpr int kWidth = kOutputs;
  const auto weight = random_floats(kWidth);
  const auto bias = random_floats(kWidth);
  const Norm op{&thread_pool, weight.data(), bias.data(), kWidth, /*centered=*/1, /*eps=*/1e-5};

  auto x = random_floats(kRows * kWidth);
  const auto delta = random_floats(kRows * kWidth);
  auto out = random_floats(kRows * kWidth);
  add_and_normalize(op, x.data(), delta.data(), out.data(), kRows);
  print(out);
}

static void print_attention(bool rounds) {
  constexpr int kPages = 6;
  const int32_t page_table[kPages] = {4, 1, 5, 0, 3, 2};

  Attention op{};
  op.thread_pool = &thread_pool;
  op.rotary_dim = 16;
  op.heads = 6;
  op.kv_heads = 2;
  op.head_dim = 24;
  op.window = 70;
  op.rounds = rounds;
  op.scale = 0.2;
  op.softcap = 3.0;
  std::vector<float> cache(kPages * page_words(op), NAN);
  const auto rotary = random_floats(kPages * kPage * op.rotary_dim);
  op.cache = cache.data();
  op.rotary = rotary.data();

  const Span prefill{/*first_row=*/0, /*length=*/83, /*first_position=*/0, /*first_page=*/0};
  const Span decode{/*first_row=*/0, /*length=*/1, /*first_position=*/83, /*first_page=*/0};
  for (const Span& span : {prefill, decode}) {
    const Step step{&span, page_table, /*span_count=*/1};
    auto qkv = random_floats(span.length * op.row_width());
    auto out = random_floats(span.length * op.heads * op.head_dim);
    attention(op, step, qkv.data(), out.data());
    print(out);
  }
}

// With an argument, it prints only attention, over the narrowest cache that the build has.
int main(int argument_count, char**) {
  if (argument_count > 1) {
    print_attention(/*rounds=*/true);
    return 0;
  }
  print_float_products();
  print_packed_products();
  print_norm();
  print_attention(/*rounds=*/false);
}
