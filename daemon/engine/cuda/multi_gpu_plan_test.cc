#include "daemon/engine/cuda/multi_gpu_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace gradbus::engine::cuda {
namespace {

using plan::Stage;
using testing::AllOf;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;
using testing::Key;

constexpr int kSecondNode = kMaxGpusPerNode;

auto IsSet(const std::vector<int>& gpus, bool scatters) {
  return AllOf(Field(&TransferSet::gpus, gpus), Field(&TransferSet::scatters, scatters));
}

// Every node is one clique, with a rank on each GPU.
RankGpus Nodes(int nodes, int gpus_each, int here) {
  RankGpus ranks = {{}, {}, here};
  for (int rank = 0; rank < nodes * gpus_each; ++rank) {
    ranks.clique_of.push_back(rank / gpus_each * kMaxGpusPerNode);
    ranks.gpu_of.push_back(ranks.clique_of.back() + (rank % gpus_each));
  }
  return ranks;
}

StagePlan PlanOf(const OpSpec& spec, const TensorShape& shape, const RankGpus& ranks,
                 Stage stage = Stage::kDeliver) {
  plan::Plan plan;
  plan.Reset(spec, {&shape, 1}, static_cast<int>(ranks.gpu_of.size()), {8, 4096});
  return PlanStage(plan, {0, shape.count}, stage, ranks, {256});
}

uint64_t ElementsOf(const TransferSet& set) {
  uint64_t elements = 0;
  for (const plan::Transfer& transfer : set.transfers) elements += transfer.range.elements.size();
  return elements;
}

TEST(MultiGpuPlanTest, ACliqueHasPeerAccessBetweenAllItsGpus) {
  const auto in_a_row = [](int a, int b) { return std::abs(a - b) == 1; };
  EXPECT_THAT(FindCliques(std::vector{3, 0, 1, 2, 1}, in_a_row), ElementsAre(2, 0, 0, 2, 0));
}

TEST(MultiGpuPlanTest, ACliqueHasNoMoreRanksThanAKernelTakes) {
  std::vector gpus(128, 0);
  gpus.push_back(1);
  EXPECT_EQ(FindCliques(gpus, [](int, int) { return true; }).back(), 1);
}

TEST(MultiGpuPlanTest, TheSmallestCliqueDecidesTheNumberOfLanes) {
  const StagePlan stage =
      PlanOf({.kind = OpKind::kAllReduce}, {.count = 1024}, {{0, 1, 2, 3, 4}, {0, 0, 0, 3, 3}});
  EXPECT_THAT(stage.sets, ElementsAre(IsSet({0, 3}, false), IsSet({1, 4}, false)));
  EXPECT_THAT(stage.sets, testing::Each(testing::ResultOf(ElementsOf, 512)));
  EXPECT_FALSE(stage.spans_nodes);
}

TEST(MultiGpuPlanTest, ASmallOperationTakesOneLane) {
  EXPECT_THAT(PlanOf({.kind = OpKind::kAllReduce}, {.count = 8}, Nodes(2, 8, 0)).sets,
              ElementsAre(IsSet({0, kSecondNode}, false)));
}

TEST(MultiGpuPlanTest, AShardedGradientAccumulatesWithinANodeAndThenCrossesNodes) {
  const OpSpec spec = {.kind = OpKind::kGradient, .schedule = {2, 1, 1}};
  const TensorShape shape = {.count = 8, .chunk = 4, .shard_size = 2};
  const StagePlan first = PlanOf(spec, shape, Nodes(2, 2, 1), Stage::kAccumulate);
  EXPECT_THAT(first.within_cliques, ElementsAre(Key(kSecondNode)));
  EXPECT_THAT(first.sets, IsEmpty());
  EXPECT_FALSE(first.spans_nodes);
  const StagePlan second = PlanOf(spec, shape, Nodes(2, 2, 1));
  EXPECT_THAT(second.sets,
              ElementsAre(IsSet({0, kSecondNode}, false), IsSet({1, kSecondNode + 1}, false)));
  EXPECT_TRUE(second.spans_nodes);
}

TEST(MultiGpuPlanTest, EveryNodeKnowsIfAnyShardGroupSpansNodes) {
  const RankGpus ranks = {
      {0, 1, kSecondNode, 2 * kSecondNode}, {0, 0, kSecondNode, 2 * kSecondNode}, 0};
  const StagePlan stage =
      PlanOf({.kind = OpKind::kAllGather}, {.count = 8, .chunk = 4, .shard_size = 2}, ranks);
  EXPECT_THAT(stage.sets, IsEmpty());
  EXPECT_TRUE(stage.spans_nodes);
}

TEST(MultiGpuPlanTest, TheLargestReduceScatterLoadsAllLanesAlike) {
  constexpr uint64_t kCount = uint64_t{kMaxWorldSize} * 300;
  const StagePlan stage = PlanOf({.kind = OpKind::kReduceScatter}, {.count = kCount, .chunk = 300},
                                 Nodes(kMaxNodesPerGroup, 8, 7));
  ASSERT_EQ(stage.sets.size(), 8);
  for (const TransferSet& set : stage.sets) {
    EXPECT_TRUE(set.scatters);
    EXPECT_EQ(set.gpus.size(), kMaxNodesPerGroup);
    EXPECT_LT(ElementsOf(set), 2 * kCount / 8);
  }
}

}  // namespace
}  // namespace gradbus::engine::cuda
