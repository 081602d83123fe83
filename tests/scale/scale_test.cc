// Large jobs in the simulation. Its times are virtual, so they do not depend on the machine.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/scale/fault_schedule.h"
#include "tests/scale/measures.h"

namespace gradbus::scale {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using testing::HasSubstr;
using Process = SimulatedJob::Process;

constexpr uint64_t kFloatsPerStep = 4096;
// Links are so slow here that nothing else counts.
constexpr CostModel kSlowLinks = {.bytes_per_second = 1e6};

uint64_t MostBytes(const std::vector<Traffic>& sent) {
  return std::ranges::max(sent, {}, &Traffic::frame_bytes).frame_bytes;
}

TEST(ScaleTest, TheLargestGroupJoinsReducesAndNamesALostNodeInTime) {
  SimulatedJob job({kMaxNodesPerGroup, kMaxWorldSize / kMaxNodesPerGroup});
  EXPECT_LT(job.JoinAll(), 2s);
  EXPECT_LE(MostStreams(job, kMaxNodesPerGroup), 17);
  EXPECT_LT(job.RunAll({}), 1500us);
  EXPECT_EQ(job.CountDiagnoses(1000), kMaxNodesPerGroup);
  EXPECT_LT(TripsToName(job, 2000), 20);
  EXPECT_THAT(job.processes()[0].rank->failure_text(),
              HasSubstr("lost ranks 16000-16007 on node \"n2000\""));
}

TEST(ScaleTest, AGroupGoesOnWithoutALeafARelayAndTheServer) {
  SimulatedJob job({300, 2});
  job.JoinAll();
  for (const int node : {299, 20, 1, 0}) {
    EXPECT_LT(TripsToName(job, node), 20) << node;
    EXPECT_LT(job.ShrinkAll(), 2s) << node;
    job.RunAll({});
  }
  EXPECT_EQ(job.generations().rbegin()->second.processes.size(), 2 * 296);
  EXPECT_LE(MostStreams(job, 300), 17);
}

TEST(ScaleTest, AGroupDoesNotNoticeTheLossOfARelayWithoutRanks) {
  SimulatedJob job({60, 1});
  job.JoinAll();
  for (const int node : {1, 2})
    job.network().At({}, node, [&job, node] { job.Exit(job.processes()[node], kVanished); });
  job.network().RunUntil([] { return false; }, job.network().now() + 10ms);
  job.ShrinkAll();
  // One is killed, and the other hangs up since it has nothing to do.
  job.Crash(1);
  job.network().RunUntil([] { return false; }, job.network().now() + 30s);
  job.RunAll({});
  EXPECT_EQ(job.sockets(2).streams, 0);
  EXPECT_EQ(job.CountDiagnoses(59), 58);
}

TEST(ScaleTest, OneQueryNamesTheLateRanksToAllThatWait) {
  constexpr int kNodes = 300;
  SimulatedJob job({.nodes = kNodes, .ranks_per_node = 4, .peer_timeout = 1h});
  job.JoinAll();
  const uint64_t before = job.sockets(0).traffic.control_messages;
  for (Process& process : job.processes()) {
    if (process.id < 398 || process.id >= 800)
      job.network().At({}, process.node, [&] { job.Submit(process, {}); });
  }
  job.AwaitFailures();
  for (const Process& process : job.processes()) {
    ASSERT_THAT(process.rank->failure_text(),
                testing::ContainsRegex("ranks 398, 399 on node .* and ranks 412-799 elsewhere did "
                                       "not arrive"));
  }
  EXPECT_LT(job.sockets(0).traffic.control_messages - before, 2 * kNodes);
}

TEST(ScaleTest, ASmallOperationTakesThreeMessagesForEachLevel) {
  for (const auto& [nodes, messages] : {std::pair(2, 1), {4, 3}, {16, 6}, {48, 8}, {256, 12}}) {
    SimulatedJob job({nodes});
    job.JoinAll();
    for (const Traffic& sent : TrafficOf(job, nodes, {})) ASSERT_EQ(sent.frames, messages) << nodes;
  }
}

TEST(ScaleTest, EveryKindIsRightOnUnevenTrees) {
  for (const int nodes : {5, 6, 18, 66}) {
    SimulatedJob job({nodes, 2, 4096});
    job.JoinAll();
    for (const OpKind kind :
         {OpKind::kAllReduce, OpKind::kReduceScatter, OpKind::kAllGather, OpKind::kGradient}) {
      for (const int shard_size : {2, nodes, 2 * nodes}) {
        job.RunAll({kind, 200, static_cast<uint32_t>(shard_size)});
        job.RunAll({kind, 9001, static_cast<uint32_t>(shard_size), shard_size == 2}, 2, 2);
      }
    }
  }
}

TEST(ScaleTest, ALargeAllReduceSendsTwiceTheTensorHoweverManyNodesThereAre) {
  constexpr uint64_t kCount = 32 * kFloatsPerStep;
  for (const int nodes : {4, 16, 64}) {
    SimulatedJob job({nodes, 1, 4 * kFloatsPerStep});
    job.JoinAll();
    const double least = 2.0 * (nodes - 1) / nodes * 4 * kCount;
    EXPECT_LT(MostBytes(TrafficOf(job, nodes, {.count = kCount})), 1.05 * least) << nodes;
  }
}

TEST(ScaleTest, WithShardGroupsInsideNodesOnlyEachRanksChunkCrossesTheNetwork) {
  constexpr int kNodes = 16;
  constexpr uint64_t kCount = 16 * kFloatsPerStep;
  SimulatedJob job({kNodes, 4, 4 * kFloatsPerStep});
  job.JoinAll();
  // Each of a node's four chunks is all-reduced among its replicas.
  const double least = 2.0 * (kNodes - 1) / kNodes * 4 * kCount;
  EXPECT_LT(MostBytes(TrafficOf(job, kNodes, {OpKind::kGradient, kCount, 4})), 1.05 * least);
  EXPECT_LT(MostBytes(TrafficOf(job, kNodes, {OpKind::kAllGather, kCount, 4})), 2000);
}

TEST(ScaleTest, WithShardGroupsAcrossNodesNoLinkIsCrowded) {
  constexpr int kNodes = 32;
  constexpr uint64_t kCount = 64 * kFloatsPerStep;
  SimulatedJob job({kNodes, 1, 4 * kFloatsPerStep, 1h, kSlowLinks});
  job.JoinAll();
  const double tensor_time = 4 * kCount / kSlowLinks.bytes_per_second;
  for (const OpKind kind : {OpKind::kGradient, OpKind::kReduceScatter, OpKind::kAllGather}) {
    for (const uint32_t shard_size : {8, kNodes}) {
      // Each node must send or receive about the whole tensor, and twice that is allowed. With
      // steps in order, the least is twice as much, since a chunk's owner also gets all of its
      // step.
      EXPECT_LT(Seconds(job.RunAll({kind, kCount, shard_size})), 2 * tensor_time)
          << fmt::format("{} {}", kind, shard_size);
      EXPECT_LT(Seconds(job.RunAll({kind, kCount, shard_size, true})), 4 * tensor_time)
          << fmt::format("{} {}", kind, shard_size);
    }
  }
}

TEST(ScaleTest, AStreamOfOperationsWaitsForNeitherAgreementNorStatistics) {
  constexpr int kCount = 20;
  constexpr auto kTrip = 10ms;
  SimulatedJob job({16, 1, 4096, 1h, {.trip = kTrip}});
  job.JoinAll();
  job.RunAll({});
  // Over two levels, the data takes four trips. Agreement and statistics take two each.
  const Workload buckets = {.count = 2048};
  EXPECT_EQ(job.RunAll(buckets) / kTrip, 8);
  EXPECT_EQ(job.RunAll(buckets, kCount, kCount) / kTrip, (4 * kCount) + 4);
}

TEST(ScaleTest, AGroupPastALimitIsRefusedAtOnce) {
  SimulatedJob job({2, kMaxRanksPerNode + 1});
  EXPECT_THAT([&] { job.JoinAll(); },
              testing::ThrowsMessage<std::exception>(HasSubstr("256 ranks on one node")));
}

// Runs the schedules of these seeds, and returns in how many the group formed anew and went on.
int CountReformed(uint64_t first_seed, uint64_t last_seed) {
  int reformed = 0;
  for (uint64_t seed = first_seed; seed <= last_seed; ++seed) {
    SCOPED_TRACE(seed);
    reformed += RunFaultSchedule(seed, NodesOfSchedule(seed)).generations > 1 ? 1 : 0;
  }
  return reformed;
}

TEST(ScaleTest, NoFaultScheduleHangsOrSplitsASmallGroup) { EXPECT_GT(CountReformed(1, 8), 2); }

TEST(ScaleTest, NoFaultScheduleHangsOrSplitsALargeGroup) { EXPECT_GT(CountReformed(9, 32), 7); }

}  // namespace
}  // namespace gradbus::scale
