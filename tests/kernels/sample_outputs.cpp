// Prints the kernels' outputs for fixed inputs, so that a build for another CPU can be compared under emulation.
#include <cstdio>

#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "linear.h"
#include "router.h"

// Both leave a remainder for every size of vector, panel and task, and the inputs take more than one block.
constexpr int kInputs = 2085;
constexpr int kOutputs = 37;

constexpr Span kPrefill{/*first_row=*/0, /*length=*/83, /*first_position=*/0, /*first_page=*/0};
constexpr Span kDecode{/*first_row=*/0, /*length=*/1, /*first_position=*/83, /*first_page=*/0};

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

static void print_mixture() {
  constexpr int kExperts = 6;
  constexpr int kTopK = 2;
  constexpr int kRows = 21;
  constexpr int kWidth = kOutputs;
  constexpr int kElements = kWidth * kWidth;
  const auto floats = random_floats(3 * kExperts * kElements);
  auto matrix = [&](int index, int rows) {
    return Matrix{floats.data() + index * kElements, /*packed=*/nullptr, /*bias=*/nullptr, kFloat32, rows, kWidth};
  };
  std::vector<Linear> ups;
  std::vector<Linear> downs;
  for (int first = 0; first < 3 * kExperts; first += 3) {
    ups.push_back({&thread_pool, {matrix(first, kWidth), matrix(first + 1, kWidth)}, /*part_count=*/2, kWidth, kWidth,
                   kClampedSwiglu, /*gated=*/1});
    downs.push_back({&thread_pool, {matrix(first + 2, kWidth)}, /*part_count=*/1, kWidth, kWidth});
  }
  const Experts mixture{&thread_pool, ups.data(), downs.data(), kExperts, kTopK};
  const Linear logits{&thread_pool, {matrix(0, kExperts)}, /*part_count=*/1, kWidth, kExperts};

  for (int64_t is_softmax : {0, 1}) {
    const Router router{&logits, /*choice_bias=*/nullptr, /*scales=*/nullptr, kTopK, is_softmax, /*groups=*/3,
                        /*top_groups=*/2, /*renormalizes=*/1};
    const auto x = random_floats(kRows * kWidth);
    std::vector<int32_t> experts(kRows * kTopK);
    std::vector<float> weights(kRows * kTopK);
    std::vector<float> out(kRows * kWidth);
    route(router, x.data(), experts.data(), weights.data(), kRows);
    mix_experts(mixture, x.data(), experts.data(), weights.data(), out.data(), kRows);
    print(out);
  }
}

static void print_delta_net() {
  DeltaNet op{};
  op.thread_pool = &thread_pool;
  op.key_heads = 1;
  op.value_heads = 2;
  op.key_dim = 21;
  op.value_dim = kOutputs;
  op.taps = 4;
  const auto convolution = random_floats(op.taps * op.channels());
  const auto norm_weight = random_floats(op.value_dim);
  const Norm norm{&thread_pool, norm_weight.data(), /*bias=*/nullptr, op.value_dim, /*centered=*/0, /*eps=*/1e-3};
  const float decay_rates[] = {0.1f, 2.0f};
  const float step_biases[] = {0.5f, -1.0f};
  std::vector<float> state(op.memory_elements() + (op.taps - 1) * op.channels(), NAN);
  op.states = state.data();
  op.convolution = convolution.data();
  op.decay_rates = decay_rates;
  op.step_biases = step_biases;
  op.norm = &norm;

  const int64_t slot = 0;
  for (const Span& span : {kPrefill, kDecode}) {
    Step step{&span, /*pages=*/nullptr, /*span_count=*/1, span.length};
    step.state_slots = &slot;
    const auto qkv = random_floats(span.length * op.channels());
    const auto gates = random_floats(span.length * (op.value_width() + 2 * op.value_heads));
    std::vector<float> out(span.length * op.value_width());
    delta_net(op, step, qkv.data(), gates.data(), out.data());
    print(out);
  }
}

static void print_attention(bool rounds, int64_t latent_dim) {
  constexpr int kPages = 6;
  const int32_t page_table[kPages] = {4, 1, 5, 0, 3, 2};

  Attention op{};
  op.thread_pool = &thread_pool;
  op.rotary_dim = 16;
  op.heads = 6;
  op.kv_heads = 2;
  op.head_dim = 24;
  op.latent_dim = latent_dim;
  op.window = 70;
  op.rounds = rounds;
  op.scale = 0.2;
  op.softcap = 3.0;
  std::vector<float> cache(kPages * page_words(op), NAN);
  const auto rotary = random_floats(kPages * kPage * op.rotary_dim);
  op.cache = cache.data();
  op.rotary = rotary.data();
  const auto sinks = random_floats(op.heads);
  if (latent_dim) op.sinks = sinks.data();

  for (const Span& span : {kPrefill, kDecode}) {
    const Step step{&span, page_table, /*span_count=*/1, span.length};
    auto qkv = random_floats(span.length * op.row_width());
    auto out = random_floats(span.length * op.heads * op.value_dim());
    attention(op, step, qkv.data(), out.data());
    print(out);
  }
}

// With an argument, it prints only attention, over the narrowest cache that the build has.
int main(int argument_count, char**) {
  if (argument_count > 1) {
    for (int64_t latent_dim : {0, 18}) print_attention(/*rounds=*/true, latent_dim);
    return 0;
  }
  print_float_products();
  print_packed_products();
  print_norm();
  print_mixture();
  print_delta_net();
  for (int64_t latent_dim : {0, 18}) print_attention(/*rounds=*/false, latent_dim);
}
