// The queue's rules that depend on time or on the engine's pace, with both moved by hand.
#include "daemon/queue/queue.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <optional>

namespace gradbus::queue {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using testing::ElementsAre;
using testing::HasSubstr;

constexpr StagingGeometry kStaging = {8, 4096};
constexpr uint64_t kStepElements = 1024;

struct FakePort final : RankPort {
  void Submit(uint64_t steps, bool staged = false) {
    request = Request();
    request->spec.kind = OpKind::kAllReduce;
    request->shapes = {{.count = steps * kStepElements}};
    request->staging = staged ? &slot : nullptr;
  }

  const Request* Next() override { return request ? &*request : nullptr; }
  void ExpectLast() override { last = true; }
  bool StreamArrived() const override { return stream_arrived; }
  uint64_t StagedSteps() const override { return staged_steps; }
  void FinishSteps(uint64_t steps) override { finished_steps = steps; }
  void Complete(const OpStats& /*stats*/) override {
    ++fences;
    request.reset();
  }
  void Fail(const Error& error) override { failure = error.message(); }

  std::optional<Request> request;
  std::byte slot{};
  uint64_t staged_steps = 0;
  uint64_t finished_steps = 0;
  int fences = 0;
  bool last = false;
  bool stream_arrived = false;
  std::string failure;
};

struct FakeEngine final : plan::Executor {
  struct Lane final : plan::Lane {
    explicit Lane(FakeEngine& owner) : engine(owner) {}
    uint64_t max_slice() const override { return 256; }
    void Start(const plan::Plan&, std::span<const Request* const>, Range steps) override {
      engine.slices.push_back(steps);
    }
    bool TryFinish(OpStats&) override { return !engine.stalled; }
    void Cancel() override { engine.on_cancel(); }
    FakeEngine& engine;
  };
  std::unique_ptr<plan::Lane> OpenLane(uint64_t) override { return std::make_unique<Lane>(*this); }

  std::vector<Range> slices;
  bool stalled = false;
  std::function<void()> on_cancel;
};

class QueueTest : public testing::Test {
 protected:
  void Add(int rank, FakePort& port, const std::string& secret = "secret") {
    queue.Add({secret, "job", "g", rank, 3, 10s, 100 + rank}, port, now);
  }
  void AddAll() {
    for (int rank = 0; rank < 3; ++rank) Add(rank, ports.at(rank));
  }
  void Pass(Milliseconds time = {}) {
    now += time;
    while (queue.Advance(now)) {
    }
  }

  Time now;
  std::array<FakePort, 3> ports;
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
  for (const FakePort& port : ports) {
    EXPECT_THAT(port.failure, HasSubstr("operation 1 (all-reduce) of group \"g\": ranks 0, 2 did "
                                        "not arrive within 10 s"));
  }
}

TEST_F(QueueTest, ASlowEngineMissesNoDeadline) {
  AddAll();
  engine.stalled = true;
  for (FakePort& port : ports) port.Submit(2);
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
  for (FakePort& port : ports) port.Submit(10, /*staged=*/&port != ports.data());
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
  for (FakePort& port : ports) {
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
  for (FakePort& port : ports) port.Submit(2);
  Pass();
  std::optional<std::string> heard_at_cancel;
  engine.on_cancel = [&] { heard_at_cancel = ports[0].failure; };
  queue.Remove(ports[2], "died", /*orderly=*/false);
  EXPECT_EQ(heard_at_cancel, "");
  EXPECT_THAT(ports[0].failure, HasSubstr("rank 2 (pid 102) died"));
  EXPECT_EQ(reported, 1);
}

TEST_F(QueueTest, AnOrderlyEndIsNoFailureAndKeepsItsCounts) {
  AddAll();
  for (FakePort& port : ports) port.Submit(1);
  Pass();
  queue.Remove(ports[0], "left", /*orderly=*/true);
  EXPECT_EQ(queue.Status().jobs.at(0).groups.at(0).state, GroupState::kClosing);
  queue.Remove(ports[1], "left", /*orderly=*/true);
  queue.Remove(ports[2], "left", /*orderly=*/true);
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

}  // namespace
}  // namespace gradbus::queue
