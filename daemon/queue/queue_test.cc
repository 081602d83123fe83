// The queue's rules that depend on time or on the engine's pace, with both moved by hand.
#include "daemon/queue/queue.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <optional>

#include "daemon/queue/fakes.h"
#include "daemon/queue/stragglers.h"

namespace gradbus::queue {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;

class QueueTest : public testing::Test {
 protected:
  void Add(int rank, FakeRank& port, const std::string& secret = "secret") {
    queue.Add({secret, "job", "g", rank, 3, 10s, 100 + rank}, port, nullptr, now);
  }
  // Brings `rank` back on its port of the second generation.
  void ComeBack(int rank, bool shrink) {
    JoinRequest join = {"secret", "job", "g", rank, 3, 10s, 100 + rank};
    join.rejoin = ports.at(rank).Rejoin(shrink, 5s);
    queue.Add(join, next_ports.at(rank), &ports.at(rank), now);
  }
  void AddAll() {
    for (int rank = 0; rank < 3; ++rank) Add(rank, ports.at(rank));
  }
  void Pass(Milliseconds time = {}) {
    now += time;
    for (FakeRank& port : ports) {
      if (port.TakeRing()) queue.Wake(port, now);
    }
    while (queue.Advance(now)) {
    }
  }

  Time now;
  std::array<FakeRank, 3> ports;
  std::array<FakeRank, 3> next_ports;
  FakeEngine engine;
  FakeEngine gpu_engine;
  int reported = 0;
  Queue queue{{engine, gpu_engine}, kStaging, [this](const auto&...) { ++reported; }};
};

TEST_F(QueueTest, TheDeadlineRunsFromTheFirstArrival) {
  AddAll();
  Pass(1h);
  EXPECT_EQ(queue.NextDeadline(), kNever);
  ports[1].Submit(1);
  Pass();
  Pass(9999ms);
  EXPECT_EQ(ports[1].failure, "");
  Pass(1ms);
  for (const FakeRank& port : ports) {
    EXPECT_THAT(port.failure, HasSubstr("operation 1 (all-reduce) of group \"g\": ranks 0, 2 did "
                                        "not arrive within 10 s"));
  }
}

// A link to one rank on another node, from which nothing is ever heard.
struct SilentLink final : RemoteLink {
  void Attach(Listener&) override {}
  void Detach() override {}
  const std::shared_ptr<const plan::Topology>& topology() const override { return nodes; }
  engine::InterNodeGroup* transport() override { return nullptr; }
  void ReportFailure(const GroupFailure&) override {}
  const std::optional<GroupFailure>& remote_failure() const override { return failure; }
  void QueryLateRanks(uint64_t) override {}
  const std::optional<RankSet>& late_ranks() const override { return late; }

  std::shared_ptr<const plan::Topology> nodes =
      std::make_shared<plan::Topology>(plan::Topology{{"near", "far"}, {0, 1}, 0, {100, 101}});
  std::optional<GroupFailure> failure;
  std::optional<RankSet> late;
};

// The rank died while the message that its group had formed was on its way to its node.
TEST_F(QueueTest, TheSuccessorOfARemoteRankJoinsTheNextGenerationHoweverSoonItComes) {
  int convened = 0;
  Queue host(
      {engine, gpu_engine}, kStaging, [](const auto&...) {},
      [&](const auto&...) {
        ++convened;
        return std::make_shared<SilentLink>();
      });
  JoinRequest near = {"secret", "job", "g", 0, 2, 10s, 100};
  JoinRequest far = {"secret", "job", "g", 1, 2, 10s, 101};
  far.remote_node = "far";
  host.Add(near, ports[0], nullptr, now);
  host.Add(far, ports[1], nullptr, now);
  host.Remove(ports[1], kDied, now);
  host.Add(far, next_ports[1], nullptr, now);
  EXPECT_EQ(convened, 1);
  EXPECT_EQ(ports[0].fences, 1);
  EXPECT_EQ(next_ports[1].fences, 0);

  near.rejoin = ports[0].Rejoin(false, 5s);
  host.Add(near, next_ports[0], ports.data(), now);
  EXPECT_EQ(next_ports[0].assignment.generation, 2);
  EXPECT_EQ(next_ports[1].assignment.generation, 2);
}

TEST_F(QueueTest, ASlowEngineMissesNoDeadline) {
  AddAll();
  engine.stalled = true;
  for (FakeRank& port : ports) port.Submit(2);
  Pass();
  Pass(1h);
  engine.stalled = false;
  Pass();
  EXPECT_EQ(ports[0].fences, 2);
  EXPECT_EQ(ports[0].failure, "");
}

TEST_F(QueueTest, OnlyTheRankThatAllWaitForIsToldSo) {
  AddAll();
  ports[0].Submit(1);
  Pass();
  EXPECT_FALSE(ports[1].last || ports[2].last);
  ports[2].Submit(1);
  Pass();
  EXPECT_TRUE(ports[1].last);
}

TEST_F(QueueTest, RunsOnlyTheStepsThatEveryRankHasStaged) {
  AddAll();
  for (FakeRank& port : ports) port.Submit(10, /*staged=*/&port != ports.data());
  ports[1].staged_steps = 3;
  ports[2].staged_steps = UINT64_MAX;
  Pass();
  EXPECT_EQ(ports[2].finished_steps, 3);
  ports[1].staged_steps = 10;
  Pass();
  EXPECT_THAT(engine.slices, ElementsAre(Range{0, 3}, Range{3, 7}, Range{7, 10}));
  EXPECT_EQ(ports[0].fences, 2);
}

TEST_F(QueueTest, StartsNoKernelUntilEveryStreamHasArrived) {
  AddAll();
  for (FakeRank& port : ports) {
    port.Submit(2);
    port.request->gpu = 0;  // NOLINT(bugprone-unchecked-optional-access)
    port.stream_arrived = &port != &ports[1];
  }
  Pass();
  EXPECT_TRUE(queue.WaitsForGpu());
  EXPECT_TRUE(gpu_engine.slices.empty());
  ports[1].stream_arrived = true;
  Pass();
  EXPECT_THAT(gpu_engine.slices, ElementsAre(Range{0, 2}));
  EXPECT_TRUE(engine.slices.empty());
  EXPECT_FALSE(queue.WaitsForGpu());
}

TEST_F(QueueTest, StopsTheEngineBeforeAnyRankHearsOfAFailure) {
  AddAll();
  engine.stalled = true;
  for (FakeRank& port : ports) port.Submit(2);
  Pass();
  std::optional<std::string> heard_at_cancel;
  engine.on_cancel = [&] { heard_at_cancel = ports[0].failure; };
  queue.Remove(ports[2], kDied, now);
  EXPECT_EQ(heard_at_cancel, "");
  EXPECT_THAT(ports[0].failure, HasSubstr("rank 2 (pid 102) died"));
  EXPECT_EQ(reported, 1);
}

TEST_F(QueueTest, AnOrderlyEndIsNoFailureAndKeepsItsCounts) {
  AddAll();
  for (FakeRank& port : ports) port.Submit(1);
  Pass();
  queue.Remove(ports[0], kLeft, now);
  EXPECT_EQ(queue.Status().jobs.at(0).groups.at(0).state, GroupState::kClosing);
  queue.Remove(ports[1], kLeft, now);
  queue.Remove(ports[2], kLeft, now);
  EXPECT_EQ(reported, 0);
  EXPECT_TRUE(queue.Status().jobs.empty());
  EXPECT_EQ(queue.Status().counts.operations, 1);
  EXPECT_EQ(queue.Status().counts.bytes, 4096);
}

TEST_F(QueueTest, JobsWithOneGroupNameDoNotMeet) {
  Add(0, ports[0]);
  Add(1, ports[1]);
  Add(2, ports[2], "another secret");
  EXPECT_EQ(queue.Status().jobs.size(), 2);
  Pass(10s);
  EXPECT_THAT(ports[0].failure, HasSubstr("rank 2 did not join"));
  EXPECT_THAT(ports[2].failure, HasSubstr("ranks 0, 1 did not join"));
}

TEST_F(QueueTest, AnIdleGroupIsNotPolledUntilARankRings) {
  AddAll();
  Pass(10ms);
  const int polls = ports[0].polls;
  Pass(1s);
  EXPECT_EQ(ports[0].polls, polls);
  for (FakeRank& port : ports) port.Submit(1);
  Pass();
  EXPECT_EQ(ports[0].fences, 2);
}

TEST_F(QueueTest, ARankThatGaveUpOnTheDaemonHasNothingWritten) {
  AddAll();
  for (FakeRank& port : ports) port.Submit(1);
  ports[1].revoked = true;
  Pass();
  EXPECT_TRUE(engine.slices.empty());
  EXPECT_THAT(ports[0].failure, HasSubstr("rank 1 (pid 101) gave up on gradbusd"));
}

TEST_F(QueueTest, AMajorityShrinksAtTheDeadlineWithoutARankThatStaysAway) {
  AddAll();
  ComeBack(2, /*shrink=*/true);
  ComeBack(1, /*shrink=*/true);
  Pass(4999ms);
  EXPECT_EQ(next_ports[2].fences, 0);
  Pass(1ms);
  EXPECT_THAT(next_ports[2].assignment, testing::FieldsAre(1, 2, 2));
  EXPECT_THAT([&] { ComeBack(0, /*shrink=*/true); },
              testing::ThrowsMessage<Error>(HasSubstr("gone on to generation 2 without rank 0")));
  EXPECT_EQ(next_ports[2].failure, "");
}

TEST_F(QueueTest, AMinorityDoesNotShrinkByRanksThatMayBeAlive) {
  AddAll();
  ComeBack(1, /*shrink=*/true);
  Pass(5s);
  EXPECT_THAT(next_ports[1].failure, HasSubstr("generation 2: ranks 0, 2 did not join within 5 s"));
}

TEST_F(QueueTest, ShrinkingDoesNotWaitForARankThatDiesMeanwhile) {
  AddAll();
  queue.Remove(ports[0], kDied, now);
  ComeBack(1, /*shrink=*/true);
  Pass();
  EXPECT_EQ(next_ports[1].fences, 0);
  queue.Remove(ports[2], kDied, now);
  Pass();
  EXPECT_THAT(next_ports[1].assignment, testing::FieldsAre(0, 1, 2));
}

TEST_F(QueueTest, RecordsArrivalsAndTheEnginesTimeOfTheLatestOperations) {
  AddAll();
  for (int operation = 0; operation < 300; ++operation) {
    engine.stalled = true;
    for (FakeRank& port : ports) {
      port.Submit(1);
      Pass(2ms);
    }
    engine.stalled = false;
    Pass(7ms);
  }
  const auto history = queue.Status(Detail::kHistory).jobs.at(0).groups.at(0).history;
  ASSERT_EQ(history.size(), 128);
  EXPECT_EQ(history.front().number, 173);
  const OpRecord& last = history.back();
  EXPECT_THAT(last.arrivals, ElementsAre(FieldsAre(0, last.opened), FieldsAre(1, last.opened + 2ms),
                                         FieldsAre(2, last.opened + 4ms)));
  EXPECT_EQ(last.engine, 7ms);
  EXPECT_EQ(last.finished, now);
}

TEST_F(QueueTest, AStragglerIsLateOftenAndNotJustInItsTurn) {
  AddAll();
  const auto stragglers_after = [&](const std::function<int(int)>& late_rank) {
    for (int operation = 0; operation < 128; ++operation) {
      for (int rank = 0; rank < 3; ++rank) {
        if (rank != late_rank(operation)) ports.at(rank).Submit(1);
      }
      Pass(1ms);
      if (late_rank(operation) >= 0) ports.at(late_rank(operation)).Submit(1);
      Pass(5ms);
    }
    return FindStragglers(queue.Status(Detail::kHistory).jobs.at(0).groups.at(0).history);
  };
  EXPECT_THAT(stragglers_after([](int) { return 1; }),
              ElementsAre(testing::FieldsAre(1, 128, 128, 5ms, testing::Gt(0.8))));
  EXPECT_THAT(stragglers_after([](int operation) { return operation % 3; }), testing::IsEmpty());
  EXPECT_THAT(stragglers_after([](int operation) { return operation == 9 ? 1 : -1; }),
              testing::IsEmpty());
}

}  // namespace
}  // namespace gradbus::queue
