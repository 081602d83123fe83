// What a failure leaves behind, and how a group goes on.
#include <csignal>
#include <future>

#include "tests/support/node_test_fixture.h"

namespace gradbus::test {
namespace {

using std::chrono::milliseconds;
using testing::Each;

// Begins to rejoin, and returns without waiting for the others.
void BeginRejoin(const Group& group) {
  EXPECT_EQ(gradbus_rejoin(group.get(), nullptr, 0), GRADBUS_PENDING);
}

class RecoveryTest : public NodeTest {
 protected:
  // Joins all but the ranks that other processes play.
  std::vector<Rank> JoinAs(const std::vector<int>& numbers, int world_size,
                           const GroupOptions& options = {}) {
    std::vector<std::future<Rank>> joining(numbers.size());
    std::ranges::transform(numbers, joining.begin(), [&](int rank) {
      return std::async(std::launch::async, [&, rank] {
        const Client client(socket());
        return Rank{client, client.Join(ticket(), rank, world_size, options)};
      });
    });
    std::vector<Rank> ranks;
    std::ranges::transform(joining, std::back_inserter(ranks), &std::future<Rank>::get);
    return ranks;
  }

  static void RejoinAll(std::vector<Rank>& ranks, bool shrink = false) {
    std::vector<std::future<void>> rejoining(ranks.size());
    std::ranges::transform(ranks, rejoining.begin(), [shrink](Rank& rank) {
      return std::async(std::launch::async,
                        [&rank, shrink] { rank.group.Rejoin({.shrink = shrink}); });
    });
    for (auto& rank : rejoining) rank.get();
  }

  // Gathers each rank's number, from ordinary memory.
  static void ExpectWorking(std::vector<Rank>& ranks, uint32_t generation) {
    std::vector<std::vector<int>> seen(ranks.size(), std::vector<int>(ranks.size(), -1));
    std::vector<int> numbers;
    std::vector<Fence> fences;
    for (Rank& rank : ranks) {
      const int own = rank.group.rank();
      EXPECT_EQ(rank.group.generation(), generation);
      numbers.push_back(seen[own][own] = own);
      fences.push_back(rank.group.AllGather(std::span(seen[own]).subspan(own, 1), seen[own]));
    }
    for (const Fence& fence : fences) fence.Wait();
    EXPECT_THAT(seen, Each(numbers));
  }
};

TEST_F(RecoveryTest, AReplacementTakesTheLostRanksPlaceAndOldOperationsStayDead) {
  Process victim([&] {
    Group group = Join(2, 3);
    group.Barrier().Wait();
    Linger();
  });
  std::vector<Rank> ranks = JoinAs({0, 1}, 3);
  const Fence succeeded = ranks[0].group.Barrier();
  ranks[1].group.Barrier().Wait();
  Buffer<int> stale = ranks[0].client.Allocate<int>(3);
  const Fence failed = ranks[0].group.AllGather(std::span(stale).first(1), stale);
  victim.Kill();
  EXPECT_THAT(WaitingFor(failed), Touches(0, "(no failed operation has written anything)"));

  auto replacement = std::async(std::launch::async, [&] { return JoinAs({2}, 3); });
  RejoinAll(ranks);
  ranks.push_back(std::move(replacement.get()[0]));
  ExpectWorking(ranks, 2);
  EXPECT_THAT(std::span(stale), Each(0));
  EXPECT_TRUE(succeeded.Test());
  EXPECT_THAT(WaitingFor(failed), FailsWith(GRADBUS_RANK_LOST, {2}, "died"));
}

TEST_F(RecoveryTest, SurvivorsShrinkAgainAndAgainAndKeepTheirOrder) {
  std::vector<Rank> ranks = JoinAll(4);
  for (uint32_t generation = 2; generation <= 4; ++generation) {
    ranks.erase(ranks.begin() + (ranks.size() / 3));
    RejoinAll(ranks, /*shrink=*/true);
    EXPECT_EQ(ranks.back().group.rank(), ranks.size() - 1);
    ExpectWorking(ranks, generation);
  }
}

TEST_F(RecoveryTest, ARankThatWasShrunkAwayWhileFrozenCannotComeBack) {
  Process frozen([&] {
    Group group = Join(0, 3);
    raise(SIGSTOP);
    EXPECT_THAT([&] { group.Barrier().Wait(); },
                FailsWith(GRADBUS_DEADLINE_EXCEEDED, {0}, "did not arrive"));
    EXPECT_THAT([&] { group.Rejoin({.shrink = true}); },
                FailsWith(GRADBUS_RANK_LOST, {0}, "end this process"));
    EXPECT_THAT([&] { group.Rejoin(); },
                FailsWith(GRADBUS_RANK_LOST, {0}, "gone on to generation 2"));
  });
  std::vector<Rank> ranks = JoinAs({1, 2}, 3);
  frozen.AwaitFrozen();
  ranks[0].group.Barrier();
  gradbus_op barrier = GRADBUS_OP_INIT;
  barrier.kind = GRADBUS_BARRIER;
  barrier.timeout_ms = 50;
  EXPECT_THAT(WaitingFor(ranks[1].group.Submit(barrier)),
              FailsWith(GRADBUS_DEADLINE_EXCEEDED, {0}, ""));
  RejoinAll(ranks, /*shrink=*/true);
  frozen.Thaw();
  EXPECT_EQ(frozen.Join(), 0);
  ExpectWorking(ranks, 2);
}

TEST_F(RecoveryTest, ARejoinThatFailsSaysWhyAndMayBeTriedAgain) {
  std::vector<Rank> ranks = JoinAll(2);
  const Fence waiting = ranks[1].group.Barrier();
  EXPECT_THAT([&] { ranks[0].group.Rejoin({.timeout = milliseconds(20)}); },
              FailsWith(GRADBUS_DEADLINE_EXCEEDED, {1}, "generation 2: rank 1 did not join"));
  EXPECT_THAT(WaitingFor(waiting), FailsWith(GRADBUS_ABORTED, {0}, "has begun to re-form"));
  BeginRejoin(ranks[0].group);
  EXPECT_THAT([&] { ranks[1].group.Rejoin({.shrink = true}); },
              FailsWith(GRADBUS_MISMATCH, {0, 1}, "disagree on whether to shrink"));
  RejoinAll(ranks);
  ExpectWorking(ranks, 2);
}

TEST_F(RecoveryTest, RanksRejoinARestartedDaemonWithTheirMemory) {
  std::vector<Rank> ranks = JoinAll(2);
  Buffer<int> first = ranks[0].client.Allocate<int>(5000);
  Buffer<int> second = ranks[1].client.Allocate<int>(5000);
  std::ranges::fill(first, 1);
  std::ranges::fill(second, 2);
  const Fence lost = ranks[0].group.AllReduce(first);
  daemon().Kill();
  EXPECT_THAT(WaitingFor(lost), Touches(0, "has exited or was killed"));
  EXPECT_THAT([&] { ranks[0].group.Rejoin({.timeout = milliseconds(30)}); },
              FailsWith(GRADBUS_DAEMON_UNAVAILABLE, {}, "stale"));
  BeginRejoin(ranks[1].group);
  StartDaemon();
  RejoinAll(ranks);
  EXPECT_EQ(MappedBuffers(), 2);
  ranks[0].group.AllReduce(first);
  ranks[1].group.AllReduce(second).Wait();
  EXPECT_THAT(std::span(second), Each(3));
  ExpectWorking(ranks, 2);
}

TEST_F(RecoveryTest, AFrozenDaemonThatThawsWritesNothingOfWhatItWasGivenUpFor) {
  std::vector<Rank> ranks = JoinAll(2, {.timeout = milliseconds(2000)});
  Buffer<int> first = ranks[0].client.Allocate<int>(100);
  Buffer<int> second = ranks[1].client.Allocate<int>(100);
  std::ranges::fill(first, 1);
  daemon().Freeze();
  for (const Fence& fence : {ranks[0].group.AllReduce(first), ranks[1].group.AllReduce(second)}) {
    EXPECT_THAT(WaitingFor(fence), Touches(0, "has not answered"));
  }
  BeginRejoin(ranks[0].group);
  daemon().Thaw();
  RejoinAll(ranks);
  ExpectWorking(ranks, 2);
  EXPECT_THAT(std::span(second), Each(0));
}

}  // namespace
}  // namespace gradbus::test
