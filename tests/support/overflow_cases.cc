#include "tests/support/overflow_cases.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

namespace gradbus::test {
namespace {

using enum DataType;
using enum Reduction;

struct OverflowCase {
  OpSpec spec;
  std::vector<Bytes> inputs;  // One element for each rank.
  Bytes result;
  // What host memory gets across nodes instead, if the result travels in a narrower type.
  Bytes rounded{};  // NOLINT(readability-redundant-member-init)
};

OverflowCase Floats(Reduction reduction, DataType type, DataType output, double scale,
                    const std::vector<double>& values, double result) {
  OverflowCase made = {{OpKind::kAllReduce, reduction, type, type, output, {}, scale},
                       {},
                       Encode(output, {&result, 1})};
  for (const double& value : values) made.inputs.push_back(Encode(type, {&value, 1}));
  return made;
}

template <class T>
void AddIntegerCases(DataType type, int ranks, std::vector<OverflowCase>& cases) {
  const auto add = [&](const std::vector<T>& values, T result) {
    const auto encode = [](const T& value) {
      const auto bytes = std::as_bytes(std::span(&value, 1));
      return Bytes(bytes.begin(), bytes.end());
    };
    cases.push_back({{OpKind::kAllReduce, kAverage, type, type, type}, {}, encode(result)});
    for (const T value : values) cases.back().inputs.push_back(encode(value));
  };
  constexpr T kTop = std::numeric_limits<T>::max();
  constexpr T kBottom = std::numeric_limits<T>::min();
  add(std::vector<T>(ranks, kTop), kTop);
  add({kTop, kTop, kTop, kTop - 1}, kTop - 1);
  if constexpr (std::is_signed_v<T>) {
    add(std::vector<T>(ranks, kBottom), kBottom);
    add({kBottom, kBottom, kBottom, kBottom + 1}, kBottom + 1);
    add({kTop, kTop, kBottom, kBottom}, 0);
  }
}

std::vector<OverflowCase> OverflowCases(int ranks) {
  std::vector<OverflowCase> cases = {
      Floats(kAverage, kFloat16, kFloat16, 1, std::vector<double>(ranks, 40000), 40000),
      Floats(kSum, kFloat16, kFloat32, 1, {40000, 40000, 40000, 40000}, 160000),
      // In float16, the first two would round up and the total would be infinite.
      Floats(kSum, kFloat16, kFloat16, 1, {32768, 17, 32720, 0}, 65504),
      Floats(kMax, kFloat16, kFloat32, 4, {1, 40000, 2, 3}, 160000),
  };
  struct Limits {
    DataType type;
    int exponent;  // Of the largest power of two.
    int digits;
  };
  for (const auto [type, exponent, digits] :
       {Limits{kFloat16, 15, 11}, Limits{kBFloat16, 127, 8}, Limits{kFloat32, 127, 24},
        Limits{kFloat64, 1023, 53}}) {
    const double big = std::ldexp(1.5, exponent);
    const double largest = std::ldexp(2 - std::ldexp(1, 1 - digits), exponent);
    const double high = std::ldexp(1, exponent - 1);
    cases.insert(
        cases.end(),
        {Floats(kAverage, type, type, 1, {big, big, big, big}, big),
         Floats(kAverage, type, type, 1, {-largest, -largest, -largest, -largest}, -largest),
         Floats(kSum, type, type, 0x1p-10, {big, big, big, big}, big / 256),
         Floats(kSum, type, type, 1, {big, big, -big, -big / 2}, big / 2),
         Floats(kSum, type, type, 1, {big, -big, big, -big / 2}, big / 2),
         Floats(kSum, type, type, 1, {big, big, big, -big}, INFINITY),
         Floats(kSum, type, type, 1, {big, big, -INFINITY, 1}, -INFINITY),
         Floats(kAverage, type, type, 1, {big, big, 1, NAN}, NAN),
         Floats(kProduct, type, type, 1, {1 / high, 1, high, high}, high),
         Floats(kProduct, type, type, 1, {high, 1 / high, high, 1 / high}, 1)});
  }
  // In bfloat16, the first two would round up and the total would be infinite.
  cases.push_back(
      Floats(kSum, kBFloat16, kBFloat16, 1, {0x1p127, 0x1.2p119, 0x1.FAp126, 0}, 0x1.FEp127));
  // The result fits float32, but bfloat16 would round it up to infinity.
  cases.push_back(Floats(kSum, kBFloat16, kFloat32, 1, {0x1.FEp127, 0, 0x1.8p119, 0}, 0x1.FF8p127));
  cases.back().rounded = Encode(kFloat32, std::array{0x1.FEp127});
  // A seventh rounds up in float32.
  constexpr double kLargestFloat = std::numeric_limits<float>::max();
  cases.push_back(Floats(kAverage, kFloat32, kFloat32, 1, std::vector<double>(7, kLargestFloat),
                         kLargestFloat));
  AddIntegerCases<int8_t>(kInt8, ranks, cases);
  AddIntegerCases<uint8_t>(kUint8, ranks, cases);
  AddIntegerCases<int16_t>(kInt16, ranks, cases);
  AddIntegerCases<uint16_t>(kUint16, ranks, cases);
  AddIntegerCases<int32_t>(kInt32, ranks, cases);
  AddIntegerCases<uint32_t>(kUint32, ranks, cases);
  AddIntegerCases<int64_t>(kInt64, ranks, cases);
  AddIntegerCases<uint64_t>(kUint64, ranks, cases);
  std::erase_if(cases, [&](const OverflowCase& each) {
    return std::cmp_not_equal(each.inputs.size(), ranks);
  });
  return cases;
}

// Returns `elements` of an array that has `value` here and there in its second half.
Bytes Spread(const Bytes& value, const Bytes& filler, size_t count, Range elements) {
  Bytes bytes;
  for (size_t i = elements.begin; i < elements.end; ++i) {
    const Bytes& element = i >= count / 2 && i % 3 != 0 ? value : filler;
    bytes.insert(bytes.end(), element.begin(), element.end());
  }
  return bytes;
}

// Runs in place where it can. A `level` makes it a gradient reduction that accumulates and syncs.
void RunOverflowCase(Group& group, const std::function<std::unique_ptr<Memory>(size_t)>& allocate,
                     const OverflowCase& each, OpKind kind, uint32_t level, size_t count) {
  const OpSpec& spec = each.spec;
  // The other elements are the smallest subnormal, which the large ones must not harm.
  Bytes smallest(SizeOf(spec.input_type));
  smallest[0] = std::byte{1};
  const Bytes filler = Reference(spec, std::vector(group.world_size(), smallest)).result;
  const size_t chunk = count / group.world_size();
  const Range own = kind == OpKind::kAllReduce
                        ? Range{0, count}
                        : Range{group.rank() * chunk, (group.rank() + 1) * chunk};
  const Bytes expected = Spread(each.result, filler, count, own);
  const auto make = [&](const Bytes& bytes) {
    std::unique_ptr<Memory> memory = allocate(bytes.size());
    memory->Write(bytes);
    return memory;
  };
  const auto input = make(Spread(each.inputs[group.rank()], smallest, count, {0, count}));
  const auto separate = make(Bytes(expected.size()));
  const auto accumulator = make(Bytes(count * SizeOf(spec.reduce_type)));
  const bool in_place = kind == OpKind::kAllReduce && spec.input_type == spec.output_type;
  Memory& output = in_place ? *input : *separate;

  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.input = input->data();
  tensor.output = output.data();
  tensor.count = count;
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = static_cast<uint32_t>(kind);
  op.reduction = static_cast<uint32_t>(spec.reduction);
  op.input_type = static_cast<uint32_t>(spec.input_type);
  op.output_type = static_cast<uint32_t>(spec.output_type);
  op.scale = spec.scale;
  op.tensors = &tensor;
  op.tensor_count = 1;
  if (level != 0) {
    op.level = level;
    op.flags = GRADBUS_ACCUMULATE;
    tensor.accumulator = accumulator->data();
    tensor.shard_size = group.world_size();
  }
  group.Submit(op).Wait();
  const Bytes actual = output.Read();
  EXPECT_TRUE(actual == expected ||
              (!each.rounded.empty() && actual == Spread(each.rounded, filler, count, own)))
      << fmt::format("{} at level {} of {} elements", kind, level, count);
}

}  // namespace

void RunOverflowCases(Group& group,
                      const std::function<std::unique_ptr<Memory>(size_t bytes)>& allocate) {
  for (int number = 0; const OverflowCase& each : OverflowCases(group.world_size())) {
    const OpSpec& spec = each.spec;
    SCOPED_TRACE(fmt::format("case {}: {} of {}", number++, spec.reduction, spec.input_type));
    const auto run = [&](OpKind kind, uint32_t level) {
      for (const size_t chunk : {3, 2100})
        RunOverflowCase(group, allocate, each, kind, level, chunk * group.world_size());
    };
    run(OpKind::kAllReduce, 0);
    run(OpKind::kReduceScatter, 0);
    if (!IsFloat(spec.input_type) || !Adds(spec.reduction)) continue;
    run(OpKind::kGradient, 1);
    // At level 2 an accumulator holds the whole sum, which must then fit.
    if (spec.reduction == kSum && spec.scale == 1 && spec.output_type == spec.input_type)
      run(OpKind::kGradient, 2);
  }
}

}  // namespace gradbus::test
