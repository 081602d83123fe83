#include "daemon/engine/cuda/multi_gpu_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace gradbus::engine::cuda {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::Field;

constexpr int kSecondNode = kGpusPerNode;

auto IsSet(const std::vector<int>& gpus, bool scatters) {
  return AllOf(Field(&TransferSet::gpus, gpus), Field(&TransferSet::scatters, scatters));
}

std::vector<std::vector<TransferSet>> PlanOf(const OpSpec& spec, const TensorShape& shape,
                                             const RankGpus& ranks) {
  plan::Plan plan;
  plan.Reset(spec, {&shape, 1}, static_cast<int>(ranks.gpu_of.size()), {8, 4096});
  return PlanAcrossGpus(plan, {0, shape.count}, ranks);
}

TEST(MultiGpuPlanTest, AnAllReduceIsOneSetInWhichRanksMayShareAGpu) {
  const RankGpus ranks = {{1, 0, 1}};
  const auto stages = PlanOf({.kind = OpKind::kAllReduce}, {.count = 8}, ranks);
  ASSERT_THAT(stages, ElementsAre(ElementsAre(IsSet({0, 1}, false))));
  EXPECT_THAT(stages[0][0].InputRanks(ranks, 1), ElementsAre(0, 2));
}

TEST(MultiGpuPlanTest, TheChunksOfAReduceScatterShareOneSet) {
  const auto stages =
      PlanOf({.kind = OpKind::kReduceScatter}, {.count = 9, .chunk = 3}, {{0, 1, 2}});
  ASSERT_THAT(stages, ElementsAre(ElementsAre(IsSet({0, 1, 2}, true))));
  EXPECT_EQ(stages[0][0].transfers.size(), 3);
}

TEST(MultiGpuPlanTest, AShardedGradientAccumulatesWithinANodeAndThenCrossesNodes) {
  const RankGpus ranks = {{0, 1, kSecondNode, kSecondNode + 1}, 1};
  const auto stages = PlanOf({.kind = OpKind::kGradient, .schedule = {2, 1, 1}},
                             {.count = 8, .chunk = 4, .shard_size = 2}, ranks);
  ASSERT_THAT(stages, ElementsAre(ElementsAre(IsSet({kSecondNode, kSecondNode + 1}, true)),
                                  ElementsAre(IsSet({0, kSecondNode}, false),
                                              IsSet({1, kSecondNode + 1}, false))));
  EXPECT_THAT(stages[0][0].InputRanks(ranks, kSecondNode), ElementsAre(2));
  EXPECT_THAT(stages[1][0].InputRanks(ranks, kSecondNode), testing::IsEmpty());
}

TEST(MultiGpuPlanTest, AnAllGatherLeavesOutTheShardGroupsOfOtherNodes) {
  EXPECT_THAT(PlanOf({.kind = OpKind::kAllGather}, {.count = 8, .chunk = 4, .shard_size = 2},
                     {{0, 1, kSecondNode, kSecondNode + 1}, 0}),
              ElementsAre(ElementsAre(IsSet({0, 1}, false))));
}

}  // namespace
}  // namespace gradbus::engine::cuda
