#include "tests/support/random_ops.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <list>
#include <string>
#include <utility>

#include "tests/support/random_case.h"

namespace gradbus::test {
namespace {

// An array between two guard zones, and what all three must hold in the end.
class Array {
 public:
  Array(const RandomOpsOptions& options, size_t bytes, size_t element_bytes)
      : before_(options.offset(element_bytes)),
        expected_(before_ + bytes + kGuardBytes, kGuard),
        memory_(options.allocate(expected_.size())) {}

  std::byte* At(size_t offset) { return memory_->data() + before_ + offset; }
  void Expect(size_t offset, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, expected_.data() + before_ + offset);
  }
  void WriteExpected() { memory_->Write(expected_); }
  bool IsAsExpected() const { return memory_->Read() == expected_; }

 private:
  static constexpr std::byte kGuard{0xA5};
  static constexpr size_t kGuardBytes = 64;

  size_t before_;
  Bytes expected_;
  std::unique_ptr<Memory> memory_;
};

// One rank's part in one operation: it submits on construction.
class RandomOp {
 public:
  RandomOp(Group& group, const RandomOpsOptions& options, const OpSpec& spec, Random& shared,
           Random& own)
      : label_(fmt::format("{} {} of {} via {} to {}, rank {}", spec.kind, spec.reduction,
                           spec.input_type, spec.reduce_type, spec.output_type, group.rank())) {
    const int root = spec.kind == OpKind::kBroadcast ? Draw(shared, group.world_size() - 1) : 0;
    const uint64_t wanted = Draw(shared, 2) == 0 ? Draw(shared, 5) : 1;
    std::vector<gradbus_tensor> tensors;
    RankSet busy;
    const auto leaves_a_gpu_out = [&] {
      return options.on_gpu && busy.any() && std::cmp_less(busy.count(), group.world_size());
    };
    while (tensors.size() < wanted || leaves_a_gpu_out()) {
      const RandomCase random_case = DrawRandomCase(
          spec, root, options.nodes.empty() ? std::vector<int>(group.world_size()) : options.nodes,
          options.exact_sums, shared);
      tensors.push_back(Place(random_case, spec, group.rank(), options, own));
      stats_ += random_case.stats;
      count_ += random_case.tensor.count;
      for (int rank = 0; rank < group.world_size(); ++rank) {
        if (!random_case.inputs[rank].elements.empty() ||
            !random_case.outputs[rank].elements.empty())
          busy.set(rank);
      }
    }
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = static_cast<uint32_t>(spec.kind);
    op.reduction = static_cast<uint32_t>(spec.reduction);
    op.input_type = static_cast<uint32_t>(spec.input_type);
    op.reduce_type = static_cast<uint32_t>(spec.reduce_type);
    op.output_type = static_cast<uint32_t>(spec.output_type);
    op.scale = spec.scale;
    op.root = root;
    op.level = spec.schedule.level;
    if (spec.schedule.accumulates)
      op.flags = GRADBUS_ACCUMULATE | (spec.schedule.syncs ? 0 : GRADBUS_NO_SYNC);
    op.tensors = tensors.data();
    op.tensor_count = tensors.size();
    op.stream = options.stream();
    unmeasured_ = options.on_gpu && count_ != 0 && !IsReducing(spec.kind) &&
                  spec.input_type == spec.output_type;
    fence_ = group.Submit(op);
  }

  void Verify() const {
    SCOPED_TRACE(label_);
    const gradbus_result result = fence_.Result();
    for (const Array& array : arrays_) EXPECT_TRUE(array.IsAsExpected());
    if (unmeasured_) {
      EXPECT_TRUE(std::isnan(result.sum_of_squares));
      EXPECT_EQ(result.nonfinite_count + result.nonfinite_rank_count, 0);
      return;
    }
    EXPECT_PRED3(SameSumOfSquares, result.sum_of_squares, stats_.sum_of_squares, count_);
    EXPECT_EQ(result.nonfinite_count, stats_.nonfinite_count);
    LocalRankSet ranks;
    for (const int rank : std::span(result.nonfinite_ranks, result.nonfinite_rank_count)) {
      ranks.set(rank);
    }
    EXPECT_EQ(ranks, stats_.nonfinite_ranks);
  }

 private:
  gradbus_tensor Place(const RandomCase& random_case, const OpSpec& spec, int rank,
                       const RandomOpsOptions& options, Random& own) {
    const size_t in_size = SizeOf(spec.input_type);
    const size_t out_size = SizeOf(spec.output_type);
    const Range whole = {0, random_case.tensor.count};
    const Range in = random_case.inputs[rank].elements;
    const Range out = random_case.outputs[rank].elements;
    const bool in_place = in_size == out_size && Draw(own, 1) == 0;
    Array& input = arrays_.emplace_back(options, (in_place ? whole : in).size() * in_size, in_size);
    Array& output =
        in_place ? input : arrays_.emplace_back(options, out.size() * out_size, out_size);
    const size_t in_offset = in_place ? in.begin * in_size : 0;
    const size_t out_offset = in_place ? out.begin * out_size : 0;
    input.Expect(in_offset, random_case.inputs[rank].before);
    input.WriteExpected();
    output.WriteExpected();
    output.Expect(out_offset, random_case.outputs[rank].after);

    gradbus_tensor tensor = random_case.tensor;
    tensor.input = in.empty() ? nullptr : input.At(in_offset);
    tensor.output = out.empty() ? nullptr : output.At(out_offset);
    if (const RankPart& held = random_case.accumulators[rank]; !held.elements.empty()) {
      Array& accumulator =
          arrays_.emplace_back(options, held.before.size(), SizeOf(spec.reduce_type));
      accumulator.Expect(0, held.before);
      accumulator.WriteExpected();
      accumulator.Expect(0, held.after);
      tensor.accumulator = accumulator.At(0);
    }
    return tensor;
  }

  std::string label_;
  std::list<Array> arrays_;
  bool unmeasured_ = false;
  OpStats stats_;
  size_t count_ = 0;
  Fence fence_{nullptr, 0};
};

std::vector<OpSpec> SpecsFor(int share, int shares, Random& random) {
  std::vector<OpSpec> specs;
  const std::vector<OpSpec> every = EveryReduction();
  for (size_t i = share; i < every.size(); i += shares) {
    OpSpec spec = every[i];
    if (Draw(random, 1) == 0) spec.kind = OpKind::kReduceScatter;
    if (IsFloat(spec.input_type) && Draw(random, 1) == 0) spec.scale = 0.37;
    specs.push_back(spec);
    if (!IsFloat(spec.input_type) || IsFloat8(spec.input_type) || !Adds(spec.reduction)) continue;
    spec.kind = OpKind::kGradient;
    const auto level = static_cast<uint8_t>(1 + Draw(random, 2));
    for (const Schedule schedule :
         {Schedule{level, 0, 1}, Schedule{level, 1, 0}, Schedule{level, 1, 1}}) {
      specs.emplace_back(spec).schedule = schedule;
    }
  }
  for (const OpSpec& spec : every) {
    if (spec.reduction != Reduction::kSum || spec.reduce_type != spec.input_type) continue;
    specs.emplace_back(spec).kind = Draw(random, 2) == 0 ? OpKind::kBroadcast : OpKind::kAllGather;
    if (Draw(random, 1) == 0) specs.emplace_back(spec).kind = OpKind::kScatter;
  }
  std::ranges::shuffle(specs, random);
  return specs;
}

}  // namespace

void RunRandomOps(Group& group, const RandomOpsOptions& options, int share, int shares) {
  Random shared(group.world_size());
  Random own((100 * group.world_size()) + group.rank());
  // Each rank lets a different number of operations pile up.
  std::deque<RandomOp> in_flight;
  for (const OpSpec& spec : SpecsFor(share, shares, shared)) {
    in_flight.emplace_back(group, options, spec, shared, own);
    for (; in_flight.size() > Draw(own, 6); in_flight.pop_front()) in_flight.front().Verify();
  }
  for (const RandomOp& op : in_flight) op.Verify();
}

}  // namespace gradbus::test
