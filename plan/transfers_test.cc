// Runs plans on symbols in place of numbers, and checks which terms end up in each output.
#include "plan/transfers.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <tuple>

namespace gradbus::plan {
namespace {

using testing::ElementsAre;

// The terms of a sum. Each is an input, or what an accumulator held before, of some rank.
using Sum = std::multiset<std::pair<Side, int>>;
// Is indexed by side, rank, tensor and element.
using Memory = std::map<std::tuple<Side, int, uint32_t, uint64_t>, Sum>;

struct Case {
  OpSpec spec;
  std::vector<TensorShape> shapes;
  int world_size = 0;
};

Case RandomCase(OpKind kind, std::mt19937& random) {
  const uint32_t shard_size = 1 + (random() % 3);
  const bool repeats = kind != OpKind::kBroadcast && kind != OpKind::kScatter;
  const uint32_t world_size = shard_size * (repeats ? 1 + (random() % 3) : 1);
  Case made = {{.kind = kind}, {}, static_cast<int>(world_size)};
  if (kind == OpKind::kGradient) {
    Schedule& schedule = made.spec.schedule;
    schedule.level = 1 + (random() % 3);
    schedule.accumulates = random() % 2;
    schedule.syncs = schedule.accumulates == 0 || random() % 2 == 0 ? 1 : 0;
  }
  made.shapes.resize(1 + (random() % 3));
  for (TensorShape& shape : made.shapes) {
    shape.count = random() % 12;
    if (kind == OpKind::kAllReduce) continue;
    if (kind == OpKind::kBroadcast) shape.first_rank = random() % world_size;
    if (kind == OpKind::kScatter) shape.source = random() % world_size;
    if (repeats) shape.shard_size = shard_size;
    const uint32_t chunks = kind == OpKind::kBroadcast ? 1 : shard_size;
    shape.chunk = std::max<uint64_t>(1, (shape.count + chunks - 1) / chunks);
  }
  return made;
}

template <class Visitor>
void ForEachElement(const Case& given, Visitor visit) {
  for (int rank = 0; rank < given.world_size; ++rank) {
    for (uint32_t tensor = 0; tensor < given.shapes.size(); ++tensor) {
      for (uint64_t element = 0; element < given.shapes[tensor].count; ++element)
        visit(rank, tensor, element);
    }
  }
}

// Runs the plan in steps of random length. It throws if a transfer reads what a rank does not hold.
Memory Execute(const Case& given, std::mt19937& random, uint64_t& measured) {
  Memory memory;
  ForEachElement(given, [&](int rank, uint32_t tensor, uint64_t element) {
    const TensorShape& shape = given.shapes[tensor];
    if (InputRange(given.spec, shape, rank).Holds(element))
      memory[{Side::kInput, rank, tensor, element}] = {{Side::kInput, rank}};
    if (AccumulatorRange(given.spec, shape, rank).Holds(element))
      memory[{Side::kAccumulator, rank, tensor, element}] = {{Side::kAccumulator, rank}};
  });
  const auto run = [&](const Transfer& transfer) {
    const auto& [tensor, elements, position] = transfer.range;
    if (transfer.measured) measured += elements.size();
    for (uint64_t element = elements.begin; element < elements.end; ++element) {
      Sum sum;
      for (const int rank : transfer.sources.ranks)
        sum.merge(Sum(memory.at({transfer.sources.side, rank, tensor, element})));
      for (const int rank : transfer.destinations.ranks)
        memory[{transfer.destinations.side, rank, tensor, element}].merge(Sum(sum));
    }
  };
  Plan plan;
  plan.Reset(given.spec, given.shapes, given.world_size, {8, 4096});
  for (Range step; step.end < plan.total_elements();) {
    step = {step.end, std::min(plan.total_elements(), step.end + 1 + (random() % 7))};
    plan.ForEachPiece(step, [&](const Piece& piece) { ForEachTransfer(piece, run); });
  }
  return memory;
}

Sum ExpectedOutput(const Case& given, int rank, const TensorShape& shape, uint64_t element) {
  const OpSpec& spec = given.spec;
  Sum sum;
  if (!OutputRange(spec, shape, rank).Holds(element)) return sum;
  for (int other = 0; other < given.world_size; ++other) {
    const bool same_shard_group =
        spec.kind != OpKind::kAllGather || other / shape.shard_size == rank / shape.shard_size;
    if (same_shard_group && InputRange(spec, shape, other).Holds(element))
      sum.emplace(Side::kInput, other);
    if (AccumulatorRange(spec, shape, other).Holds(element)) sum.emplace(Side::kAccumulator, other);
  }
  return sum;
}

TEST(TransfersTest, EveryOutputGetsEachOfItsTermsOnceAndIsMeasuredOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  for (const OpKind kind : {OpKind::kAllReduce, OpKind::kReduceScatter, OpKind::kAllGather,
                            OpKind::kBroadcast, OpKind::kScatter, OpKind::kGradient}) {
    for (int round = 0; round < 100; ++round) {
      SCOPED_TRACE(fmt::format("{}, round {}", kind, round));
      const Case given = RandomCase(kind, random);
      uint64_t measured = 0;
      Memory memory = Execute(given, random, measured);
      uint64_t elements = 0;
      ForEachElement(given, [&](int rank, uint32_t tensor, uint64_t element) {
        if (rank == 0) ++elements;
        EXPECT_EQ((memory[{Side::kOutput, rank, tensor, element}]),
                  ExpectedOutput(given, rank, given.shapes[tensor], element));
      });
      EXPECT_EQ(measured, kind == OpKind::kGradient && !given.spec.schedule.syncs ? 0 : elements);
    }
  }
}

TEST(TransfersTest, AnAccumulatorTakesTheInputsOfItsOwnShardGroup) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the steps must repeat.
  uint64_t measured = 0;
  const Memory memory = Execute({{.kind = OpKind::kGradient, .schedule = {2, 1, 0}},
                                 {{.count = 2, .chunk = 1, .shard_size = 2}},
                                 4},
                                random, measured);
  EXPECT_EQ(memory.at({Side::kAccumulator, 3, 0, 1}),
            Sum({{Side::kAccumulator, 3}, {Side::kInput, 2}, {Side::kInput, 3}}));
}

TEST(TransfersTest, OnlyTheDeliveryScalesAndItDividesByAllRanks) {
  const std::vector<TensorShape> shapes = {{.count = 4, .chunk = 2, .shard_size = 2}};
  Plan plan;
  plan.Reset({OpKind::kGradient, Reduction::kAverage, DataType::kBFloat16, DataType::kFloat32,
              DataType::kFloat16, Schedule{2, 1, 1}, 2},
             shapes, 8, {8, 4096});
  EXPECT_EQ(SpecOf(plan, Stage::kAccumulate),
            (OpSpec{OpKind::kGradient, Reduction::kSum, DataType::kBFloat16, DataType::kFloat32,
                    DataType::kFloat32, Schedule{2, 1, 1}, 1}));
  const OpSpec deliver = SpecOf(plan, Stage::kDeliver);
  EXPECT_EQ(deliver, (OpSpec{OpKind::kGradient, Reduction::kSum, DataType::kFloat32,
                             DataType::kFloat32, DataType::kFloat16, Schedule{2, 1, 1}, 0.25}));
  EXPECT_EQ(PartialSpec(deliver, DataType::kFloat32).scale, 1);
  EXPECT_EQ(CombineSpec(deliver, DataType::kFloat32).scale, 0.25);
}

TEST(TransfersTest, LocationsAreListedOnceInTheOrderOfTheirLowestRanks) {
  const std::vector location_of = {7, 3, 7, 5, 5, 3};
  EXPECT_THAT(LocationsOf({0, 6}, location_of), ElementsAre(7, 3, 5));
  EXPECT_THAT(LocationsOf({1, 2, 3}, location_of), ElementsAre(3, 5));
}

}  // namespace
}  // namespace gradbus::plan
