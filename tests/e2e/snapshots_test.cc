// Snapshots through the C++ wrapper. tests/python/core/test_snapshots.py has the harder failures.
#include <array>
#include <future>
#include <numeric>
#include <vector>

#include "tests/support/node_test_fixture.h"

namespace gradbus::test {
namespace {

using SnapshotsTest = NodeTest;

struct State {
  State(int rank, int step) : weights(100'000), own(3, (10 * step) + rank) {
    std::iota(weights.begin(), weights.end(), step);
  }
  std::array<gradbus_buffer, 2> Buffers() {
    return {SnapshotBuffer("weights", weights, GRADBUS_REPLICATED | GRADBUS_BACKGROUND),
            SnapshotBuffer("own", own)};
  }
  bool operator==(const State&) const = default;

  std::vector<int> weights;
  std::vector<int> own;
};

void CommitTwoSteps(Group& group) {
  EXPECT_EQ(group.AgreeOnSnapshot(), std::nullopt);
  for (const int step : {1, 2}) {
    State state(group.rank(), step);
    group.CommitSnapshot(step, state.Buffers());
    group.WaitForSnapshotCopies();
  }
  group.WaitForSnapshot();
}

void ExpectSecondStep(Group& group) {
  EXPECT_EQ(group.AgreeOnSnapshot(), 2);
  EXPECT_EQ(group.SnapshotSize("own"), 3 * sizeof(int));
  State state(0, 0);
  group.RestoreSnapshot(state.Buffers());
  EXPECT_TRUE(state == State(group.rank(), 2));
}

TEST_F(SnapshotsTest, AReplacementGetsWhatAKilledRankHasCommitted) {
  const Milestone committed;
  Process victim([&] {
    Group group = Join(1, 2);
    CommitTwoSteps(group);
    committed.Reach();
    Linger();
  });
  Group survivor = Join(0, 2);
  CommitTwoSteps(survivor);
  committed.Await();
  victim.Kill();
  EXPECT_THAT([&] { survivor.CommitSnapshot(3, {}); }, FailsWith(GRADBUS_RANK_LOST, {1}, "rank 1"));

  auto replacement = std::async(std::launch::async, [&] {
    Group group = Join(1, 2);
    ExpectSecondStep(group);
    return group;
  });
  survivor.Rejoin();
  EXPECT_THAT([&] { survivor.CommitSnapshot(3, {}); },
              FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "have them agree first"));
  ExpectSecondStep(survivor);
  replacement.get();
}

TEST_F(SnapshotsTest, ALargeBufferIsRestoredWholeAtAnyAlignment) {
  Group group = Join(0, 1);
  std::vector<int> saved((size_t{3} << 20) + 5);
  std::iota(saved.begin(), saved.end(), 1);
  group.AgreeOnSnapshot();
  group.CommitSnapshot(1, std::array{SnapshotBuffer("large", saved)});
  ASSERT_EQ(group.AgreeOnSnapshot(), 1);
  std::vector<int> memory(saved.size() + 2);
  const auto restored = std::span(memory).subspan(1, saved.size());
  group.RestoreSnapshot(std::array{SnapshotBuffer("large", restored)});
  EXPECT_TRUE(std::ranges::equal(saved, restored));
  EXPECT_EQ(memory.front() + memory.back(), 0);
}

TEST_F(SnapshotsTest, InvalidBuffersAreRefused) {
  Group group = Join(0, 1);
  CommitTwoSteps(group);
  std::array<int, 1> data{};
  const auto expect_refused = [&](auto spoil, const char* text) {
    std::array buffers = {SnapshotBuffer("a", data)};
    spoil(buffers[0]);
    EXPECT_THAT([&] { group.CommitSnapshot(3, buffers); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {}, text));
  };
  expect_refused([](gradbus_buffer& buffer) { buffer.size = 0; }, "its _INIT macro");
  expect_refused([](gradbus_buffer& buffer) { buffer.name = nullptr; }, "buffer 0 is NULL");
  expect_refused([](gradbus_buffer& buffer) { buffer.data = nullptr; }, "has 4 bytes at 0x0");
  expect_refused([](gradbus_buffer& buffer) { buffer.flags = 8; }, "flags of buffer \"a\" are 8");
  EXPECT_EQ(gradbus_snapshot_commit(group.get(), 3, nullptr, 1), GRADBUS_INVALID_ARGUMENT);
  EXPECT_EQ(gradbus_snapshot_wait(nullptr), GRADBUS_INVALID_ARGUMENT);
  ExpectSecondStep(group);
  group.DiscardSnapshots();
  EXPECT_EQ(group.AgreeOnSnapshot(), std::nullopt);
}

}  // namespace
}  // namespace gradbus::test
