#include "kernel/kernel.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "tests/support/reference.h"

namespace gradbus {
namespace {

using test::Bytes;
using test::Draw;
using enum DataType;

// Runs on each instruction set that both the build and the processor have.
class KernelTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    UseKernelTarget(GetParam());
    ASSERT_EQ(KernelTarget(), GetParam());
  }

  // Gives each array an odd address and an allocation that ends with it, where ASan stands guard.
  // In every other run they are aligned instead, so that the results can stream.
  test::Expected Run(const OpSpec& spec, std::span<const Bytes> inputs, bool in_place = false) {
    const size_t count = inputs[0].size() / SizeOf(spec.input_type);
    const size_t output_bytes = count * SizeOf(spec.output_type);
    std::vector<Bytes> memory;
    const bool aligned = Draw(random, 1) == 0;
    const auto place = [&](size_t bytes) {
      const size_t offset = aligned ? 64 : 1 + Draw(random, 63);
      std::byte* start = memory.emplace_back(offset + bytes).data() + offset;
      return aligned ? start - (reinterpret_cast<uintptr_t>(start) % 64) : start;
    };
    std::vector<const std::byte*> sources;
    std::vector<std::byte*> destinations;
    for (const Bytes& input : inputs) {
      std::byte* source = place(input.size());
      std::ranges::copy(input, source);
      sources.push_back(source);
      destinations.push_back(in_place ? source : place(output_bytes));
    }
    test::Expected actual;
    KernelArgs args = {spec, sources, destinations, 0, count};
    args.bypass_cache = Draw(random, 3) != 0;
    RunKernel(args, actual.stats);
    actual.result.assign(destinations[0], destinations[0] + output_bytes);
    for (const std::byte* destination : destinations) {
      EXPECT_TRUE(std::ranges::equal(actual.result, std::span(destination, output_bytes)));
    }
    return actual;
  }

  void ExpectReference(const OpSpec& spec, std::span<const Bytes> inputs, bool in_place = false) {
    const size_t count = inputs[0].size() / SizeOf(spec.input_type);
    SCOPED_TRACE(fmt::format("{} {}: {} via {} to {}, times {}, {} ranks, {} elements", spec.kind,
                             spec.reduction, spec.input_type, spec.reduce_type, spec.output_type,
                             spec.scale, inputs.size(), count));
    const test::Expected expected = test::Reference(spec, inputs);
    const test::Expected actual = Run(spec, inputs, in_place);
    const auto wrong = std::ranges::mismatch(actual.result, expected.result).in1;
    EXPECT_EQ((wrong - actual.result.begin()) / SizeOf(spec.output_type), count);
    EXPECT_EQ(actual.stats.nonfinite_count, expected.stats.nonfinite_count);
    EXPECT_EQ(actual.stats.nonfinite_ranks, expected.stats.nonfinite_ranks);
    EXPECT_PRED3(test::SameSumOfSquares, actual.stats.sum_of_squares, expected.stats.sum_of_squares,
                 count);
  }

  // Reduces one value a rank, repeated so that both kernels see it, and returns the result's bits.
  uint64_t BitsOf(const OpSpec& spec, std::initializer_list<double> values) {
    std::vector<Bytes> inputs;
    for (const double value : values) {
      inputs.push_back(test::Encode(spec.input_type, std::vector<double>(129, value)));
    }
    const Bytes result = Run(spec, inputs).result;
    const size_t size = SizeOf(spec.output_type);
    EXPECT_TRUE(std::equal(result.begin() + size, result.end(), result.begin()));
    uint64_t bits = 0;
    std::memcpy(&bits, result.data(), size);
    return bits;
  }

  test::Random random{20261225};  // NOLINT(bugprone-random-generator-seed)
};

OpSpec Sum(DataType input, DataType reduce, DataType output, double scale = 1) {
  return {OpKind::kAllReduce, Reduction::kSum, input, reduce, output, {}, scale};
}

TEST_P(KernelTest, EveryTypeAndReductionEqualsTheReference) {
  for (OpSpec spec : test::EveryReduction()) {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      const size_t count = Draw(random, 7) == 0 ? Draw(random, 3) : Draw(random, 1200);
      if (IsFloat(spec.input_type)) {
        spec.scale = std::array{1.0, 1.0, 1.0 / 3, -7.5, 0.0, 1e-30}.at(Draw(random, 5));
      }
      std::vector<Bytes> inputs(ranks);
      for (Bytes& input : inputs) input = test::RandomElements(spec.input_type, count, random);
      const bool same_size = SizeOf(spec.input_type) == SizeOf(spec.output_type);
      ExpectReference(spec, inputs, same_size && Draw(random, 1) == 1);
      if (HasFailure()) return;
    }
  }
}

TEST_P(KernelTest, EverySixteenBitValueCastsExactly) {
  Bytes all(size_t{2} << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i] = std::byte(i % 2 == 0 ? i / 2 : i / 512);
  for (const DataType narrow : {kBFloat16, kFloat16}) {
    for (const DataType other : test::kFloatTypes) {
      ExpectReference({OpKind::kBroadcast, Reduction::kSum, narrow, narrow, other}, {&all, 1});
      ExpectReference(Sum(narrow, other, narrow), {&all, 1});
    }
  }
}

TEST_P(KernelTest, EveryTieAndItsNeighboursRoundToNearestEven) {
  // Floats with 12 zero bits hold every tie of both 16-bit types.
  std::vector<uint32_t> bits;
  for (uint32_t tie = 1 << 12; tie < 0x7F800000; tie += 1 << 12) {
    const bool in_float16 = tie >= 0x32000000 && tie <= 0x48000000;
    if (in_float16 || tie % (1 << 15) == 0) bits.insert(bits.end(), {tie - 1, tie, tie + 1});
  }
  const auto bytes = std::as_bytes(std::span(bits));
  const Bytes input(bytes.begin(), bytes.end());
  for (const DataType narrow : {kBFloat16, kFloat16}) {
    ExpectReference(Sum(kFloat32, kFloat32, narrow), {&input, 1});
    ExpectReference(Sum(kFloat32, narrow, kFloat32), {&input, 1});
  }
}

TEST_P(KernelTest, AddsInRankOrder) {
  const OpSpec spec = Sum(kFloat32, kFloat32, kFloat32);
  EXPECT_EQ(BitsOf(spec, {1e8, 1, -1e8}), std::bit_cast<uint32_t>(0.0F));
  EXPECT_EQ(BitsOf(spec, {1e8, -1e8, 1}), std::bit_cast<uint32_t>(1.0F));
}

TEST_P(KernelTest, AddsSixteenBitValuesInFloat32) {
  // In bfloat16, 256 + 1 is 256.
  EXPECT_EQ(BitsOf(Sum(kBFloat16, kBFloat16, kBFloat16), {256, 1, 1}), 0x4381);
}

TEST_P(KernelTest, ScalesBeforeItRounds) {
  // The sum overflows float16, but half of it does not.
  EXPECT_EQ(BitsOf(Sum(kFloat16, kFloat16, kFloat16, 0.5), {65504, 65504}), 0x7BFF);
  EXPECT_EQ(BitsOf(Sum(kFloat16, kFloat16, kFloat16), {65504, 65504}), 0x7C00);
}

TEST_P(KernelTest, AddsEveryPairOfFloat8ValuesAndOverflowsAsPyTorchDoes) {
  std::vector<Bytes> inputs(2);
  for (int pair = 0; pair < 1 << 16; ++pair) {
    inputs[0].push_back(static_cast<std::byte>(pair));
    inputs[1].push_back(static_cast<std::byte>(pair >> 8));
  }
  for (const DataType type : {kFloat8E4M3, kFloat8E5M2})
    ExpectReference(Sum(type, type, type, 0.37), inputs);
  EXPECT_EQ(BitsOf(Sum(kFloat8E4M3, kFloat8E4M3, kFloat8E4M3), {1, 0.5}), 0x3C);
  EXPECT_EQ(BitsOf(Sum(kFloat8E4M3, kFloat8E4M3, kFloat8E4M3), {-448, -448}), 0xFE);
  EXPECT_EQ(BitsOf(Sum(kFloat8E5M2, kFloat8E5M2, kFloat8E5M2), {57344, 57344}), 0x7C);
}

TEST_P(KernelTest, RoundsADoubleOnlyOnce) {
  // By way of float32 this would become a tie, and then 1.
  EXPECT_EQ(BitsOf(Sum(kFloat64, kFloat64, kBFloat16), {1 + 0x1p-8 + 0x1p-40}), 0x3F81);
}

TEST_P(KernelTest, EveryNanComesOutAsTheQuietOne) {
  EXPECT_EQ(BitsOf(Sum(kFloat32, kFloat32, kFloat32), {INFINITY, -INFINITY}), 0x7FC00000);
  OpSpec max = Sum(kFloat16, kFloat16, kFloat16);
  max.reduction = Reduction::kMax;
  EXPECT_EQ(BitsOf(max, {1, NAN, 2}), 0x7E00);
}

TEST_P(KernelTest, AveragesSmallIntegersOverManyRanks) {
  const std::vector<Bytes> inputs(kMaxWorldSize, Bytes(70, std::byte{0x85}));
  for (const DataType type : {kInt8, kUint8}) {
    ExpectReference({OpKind::kAllReduce, Reduction::kAverage, type, type, type}, inputs);
  }
}

INSTANTIATE_TEST_SUITE_P(Simd, KernelTest, testing::ValuesIn(KernelTargets()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace gradbus
