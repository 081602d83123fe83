// Groups that span daemons: what fails, what everybody hears, and how they go on.
#include <fmt/format.h>

#include <csignal>
#include <future>

#include "tests/support/node_test_fixture.h"

namespace gradbus::test {
namespace {

using std::chrono::milliseconds;
using testing::Each;

class NodesTest : public NodeTest {
 protected:
  void SetUp() override {
    NodeTest::SetUp();
    StartDaemon({.node = 1});
    StartDaemon({.node = 2});
  }

  Group JoinAt(int node, int rank, int world_size, const GroupOptions& options = {}) const {
    return Client(socket(node)).Join(ticket(), rank, world_size, options);
  }

  static std::vector<Fence> Barriers(std::span<Rank> ranks) {
    std::vector<Fence> fences;
    for (Rank& rank : ranks) fences.push_back(rank.group.Barrier());
    return fences;
  }

  static void Rejoin(std::span<Rank> ranks, bool shrink = false) {
    std::vector<std::future<void>> rejoining;
    for (Rank& rank : ranks) {
      rejoining.push_back(std::async(std::launch::async,
                                     [&rank, shrink] { rank.group.Rejoin({.shrink = shrink}); }));
    }
    for (auto& rank : rejoining) rank.get();
  }

  static void ExpectWorking(std::span<Rank> ranks, uint32_t generation) {
    std::vector<std::vector<int>> data(ranks.size(), std::vector<int>(5000, 1));
    std::vector<Fence> fences;
    for (Rank& rank : ranks) fences.push_back(rank.group.AllReduce(data.at(rank.group.rank())));
    for (const Fence& fence : fences) fence.Wait();
    EXPECT_THAT(data, Each(Each(ranks.size())));
    for (const Rank& rank : ranks) EXPECT_EQ(rank.group.generation(), generation);
  }

  // Forks the daemon's successor now, since TSan allows no fork once there are clients.
  void PrepareSuccessor(int node) {
    successor_.emplace([this, node] {
      wanted_.Await();
      StartDaemon({.node = node});
      Linger();
    });
  }
  void StartSuccessor() const { wanted_.Reach(); }

 private:
  Milestone wanted_;
  std::optional<Process> successor_;
};

TEST_F(NodesTest, RanksThatDisagreeAreNamedAndNothingIsWritten) {
  for (const size_t count : {8, 100'000}) {
    std::vector<Rank> ranks = JoinOn({0, 1, 2}, {.name = std::to_string(count)});
    std::vector<std::vector<float>> data = {std::vector<float>(count, 1),
                                            std::vector<float>(count, 1),
                                            std::vector<float>(count + 1, 1)};
    std::vector<Fence> fences;
    fences.reserve(ranks.size());
    // The first two agree, and must still wait for the third.
    for (Rank& rank : ranks) fences.push_back(rank.group.Broadcast(data[rank.group.rank()], 0));
    for (const Fence& fence : fences) {
      EXPECT_THAT(WaitingFor(fence),
                  Touches(0, fmt::format("passed {} but rank 2 passed {}", count, count + 1)));
    }
    Rejoin(ranks);
    ExpectWorking(ranks, 2);
  }
}

TEST_F(NodesTest, NodesThatAgreeWriteNothingUntilTheLastHasCome) {
  std::vector<Rank> ranks = JoinOn({0, 1, 2});
  Buffer<int> root = ranks[0].client.Allocate<int>(4);
  Buffer<int> other = ranks[1].client.Allocate<int>(4);
  std::ranges::fill(root, 7);
  ranks[0].group.Broadcast(root, 0);
  const Fence fence = ranks[1].group.Broadcast(other, 0);
  ranks[2].group.Barrier();
  EXPECT_THAT(WaitingFor(fence), Touches(0, "called broadcast but rank 2 called barrier"));
  EXPECT_THAT(std::span(other), Each(0));
}

TEST_F(NodesTest, AKilledRankIsNamedWithItsNodeAndTheRestShrink) {
  Process victim([&] {
    const Group group = JoinAt(1, 3, 4);
    Linger();
  });
  std::vector<std::future<Rank>> joining;
  for (const int rank : {0, 1, 2}) {
    joining.push_back(std::async(std::launch::async, [&, rank] {
      const Client client(socket(rank));
      return Rank{client, client.Join(ticket(), rank, 4)};
    }));
  }
  std::vector<Rank> ranks;
  std::ranges::transform(joining, std::back_inserter(ranks), &std::future<Rank>::get);
  const std::vector<Fence> fences = Barriers(ranks);
  victim.Kill();
  for (const Fence& fence : fences) {
    EXPECT_THAT(
        WaitingFor(fence),
        FailsWith(GRADBUS_RANK_LOST, {3},
                  fmt::format("rank 3 (pid {}) on node \"n1\" (127.0.0.1) died", victim.pid())));
  }
  Rejoin(ranks, /*shrink=*/true);
  ExpectWorking(ranks, 2);
}

class LostDaemonTest : public NodesTest,
                       public testing::WithParamInterface<std::tuple<int, int>> {};

TEST_P(LostDaemonTest, IsNamedEverywhereAndTheGroupReformsWithItsSuccessor) {
  const auto [lost, signal] = GetParam();
  // The shorter timeout holds for both ends.
  if (signal == SIGSTOP) RestartDaemon({.flags = {"--peer-timeout", "2"}});
  PrepareSuccessor(lost);
  std::vector<Rank> ranks = JoinOn({0, 1, 2});
  ExpectWorking(ranks, 1);
  kill(daemon(lost).pid(), signal);
  if (signal == SIGSTOP) daemon(lost).AwaitFrozen();
  for (Rank& rank : ranks) {
    if (rank.group.rank() == lost) continue;
    EXPECT_THAT(
        [&] { rank.group.Barrier().Wait(); },
        FailsWith(GRADBUS_RANK_LOST, {lost}, fmt::format("lost rank {0} on node \"n{0}\"", lost)));
  }
  if (signal == SIGINT) {
    EXPECT_EQ(daemon(lost).Join(), 0);
  } else {
    daemon(lost).Kill();
  }
  StartSuccessor();
  Rejoin(ranks);
  ExpectWorking(ranks, 2);
}

INSTANTIATE_TEST_SUITE_P(HostAndGuest, LostDaemonTest,
                         testing::Combine(testing::Values(0, 2),
                                          testing::Values(SIGKILL, SIGINT, SIGSTOP)));

TEST_F(NodesTest, TheRestGoOnWithoutALostNodeWhichIsThenRefused) {
  PrepareSuccessor(2);
  std::vector<Rank> ranks = JoinOn({0, 1, 2});
  const std::span survivors = std::span(ranks).first(2);
  const std::vector<Fence> fences = Barriers(survivors);
  daemon(2).Kill();
  for (const Fence& fence : fences)
    EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_RANK_LOST, {2}, "n2"));
  Rejoin(survivors, /*shrink=*/true);
  StartSuccessor();
  EXPECT_THAT([&] { ranks[2].group.Rejoin({.shrink = true}); },
              FailsWith(GRADBUS_RANK_LOST, {2}, "has gone on to generation 2 without rank 2"));
  ExpectWorking(survivors, 2);
}

TEST_F(NodesTest, TheDeadlineNamesOnlyTheRanksThatAreLate) {
  std::vector<Rank> ranks = JoinOn({0, 0, 1, 1, 2});
  std::vector<Fence> fences = {ranks[1].group.Barrier(), ranks[2].group.Barrier()};
  gradbus_op hasty = GRADBUS_OP_INIT;
  hasty.kind = GRADBUS_BARRIER;
  hasty.timeout_ms = 500;
  fences.push_back(ranks[0].group.Submit(hasty));
  for (const Fence& fence : fences) {
    EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_DEADLINE_EXCEEDED, {3, 4},
                                             "rank 3 on node \"n1\" (127.0.0.1) and rank 4 on node "
                                             "\"n2\" (127.0.0.1) did not arrive within 0.5 s"));
  }
}

TEST_F(NodesTest, ARankThatLeavesAfterTheLastOperationFailsNobodys) {
  for (int round = 0; round < 12; ++round) {
    std::vector<Rank> ranks = JoinOn({0, 1, 2}, {.name = std::to_string(round)});
    std::vector<std::future<void>> working;
    working.reserve(ranks.size());
    for (Rank& rank : ranks) {
      working.push_back(
          std::async(std::launch::async, [round, group = std::move(rank.group)]() mutable {
            Group leaving = std::move(group);
            std::vector<int> data(round % 2 == 0 ? 1 : 20'000, 1);
            leaving.AllReduce(data).Wait();
            EXPECT_THAT(data, Each(3));
          }));
    }
    for (auto& rank : working) rank.get();
  }
}

TEST_F(NodesTest, GroupsMaySubmitInDifferentOrders) {
  std::array groups = {JoinOn({0, 1}, {.name = "a"}), JoinOn({1, 0}, {.name = "b"})};
  std::vector<std::vector<int>> data(4, std::vector<int>(100'000, 1));
  // Each node begins with a group that the other has not come to.
  const Fence a = groups[0][0].group.AllReduce(data[0]);
  const Fence b = groups[1][0].group.AllReduce(data[1]);
  groups[1][1].group.AllReduce(data[2]).Wait();
  b.Wait();
  EXPECT_FALSE(a.Test());
  groups[0][1].group.AllReduce(data[3]).Wait();
  a.Wait();
  EXPECT_THAT(data, Each(Each(2)));
}

TEST_F(NodesTest, AnOperationSucceedsAlthoughTheOneBehindItMismatches) {
  std::vector<Rank> ranks = JoinOn({0, 1});
  constexpr size_t kCount = 200'000;
  std::vector<Buffer<int>> sums;
  std::vector<Buffer<int>> others;
  std::vector<Fence> fences;
  for (Rank& rank : ranks) {
    std::ranges::fill(sums.emplace_back(rank.client.Allocate<int>(kCount)), 1);
    fences.push_back(rank.group.AllReduce(sums.back()));
    fences.push_back(rank.group.AllReduce(
        others.emplace_back(rank.client.Allocate<int>(kCount + fences.size()))));
  }
  for (const int rank : {0, 1}) {
    fences.at(size_t{2} * rank).Wait();
    EXPECT_THAT(std::span(sums[rank]), Each(2));
    EXPECT_THAT(WaitingFor(fences.at((size_t{2} * rank) + 1)),
                Touches(0, "disagree on the element"));
  }
}

TEST_F(NodesTest, QueuedOperationsReadWhatThoseBeforeThemWrote) {
  std::vector<Rank> ranks = JoinOn({0, 1, 2});
  std::vector<Buffer<int>> data;
  std::vector<Fence> fences;
  for (Rank& rank : ranks) {
    const std::span whole(data.emplace_back(rank.client.Allocate<int>(30'000)));
    std::ranges::fill(whole, 1);
    // The small ones travel in their handshakes, which must not begin early.
    for (int round = 0; round < 4; ++round) {
      rank.group.AllReduce(whole);
      fences.push_back(rank.group.AllReduce(whole.last(4)));
    }
  }
  for (const Fence& fence : fences) fence.Wait();
  for (const Buffer<int>& each : data) {
    EXPECT_THAT(std::span(each).first(29'996), Each(81));
    EXPECT_THAT(std::span(each).last(4), Each(81 * 81));
  }
}

TEST_F(NodesTest, AGroupMayLieWhollyOnAGuest) {
  std::vector<Rank> world = JoinOn({0, 1});
  std::vector<Rank> ranks = JoinOn({1, 1}, {.name = "guests"});
  ExpectWorking(ranks, 1);
  ranks[0].group.Abort("enough");
  EXPECT_THAT([&] { ranks[1].group.Barrier().Wait(); }, FailsWith(GRADBUS_ABORTED, {0}, "enough"));
  Rejoin(ranks);
  ExpectWorking(ranks, 2);
  ExpectWorking(world, 1);
}

TEST_F(NodesTest, AJoinThatCannotSucceedSaysWhyOnEveryNode) {
  std::vector<Rank> world = JoinOn({0, 1});
  const auto both = [&](int rank, int world_size, const GroupOptions& options,
                        const auto& matcher) {
    auto guest = std::async(std::launch::async, [&] { JoinAt(1, rank, world_size, options); });
    EXPECT_THAT([&] { JoinAt(0, 0, 3, options); }, matcher);
    EXPECT_THAT([future = guest.share()] { future.get(); }, matcher);
  };
  both(0, 3, {.name = "twins"}, FailsWith(GRADBUS_MISMATCH, {0}, "both claim rank 0"));
  both(1, 2, {.name = "sizes"}, FailsWith(GRADBUS_MISMATCH, {0, 1}, "disagree on the world size"));
  both(1, 3, {.name = "short", .timeout = milliseconds(1000)},
       FailsWith(GRADBUS_DEADLINE_EXCEEDED, {2}, "rank 2 did not join"));
}

TEST_F(NodesTest, AGuestSaysWhyItCannotReachTheHost) {
  const auto join = [&] { JoinAt(1, 1, 2, {.timeout = milliseconds(300)}); };
  EXPECT_THAT(join, FailsWith(GRADBUS_DAEMON_UNAVAILABLE, {},
                              "cannot reach the job's first daemon at 127.0.0.1:"));
}

TEST_F(NodesTest, WithoutTheSecretAPeerGetsNothing) {
  std::vector<Rank> ranks = JoinOn({0, 1});
  std::string forged = ticket();
  char& digit = forged[forged.find('@') - 1];
  digit = digit == '0' ? '1' : '0';
  const auto join = [&] { Client(socket(2)).Join(forged, 0, 1, {.timeout = milliseconds(2000)}); };
  EXPECT_THAT(join, FailsWith(GRADBUS_DAEMON_UNAVAILABLE, {}, "it knows no job with this ticket"));
  ExpectWorking(ranks, 1);
}

TEST_F(NodesTest, DaemonsMustHaveTheSameChunkSize) {
  RestartDaemon({.chunk_bytes = 2 * kChunkBytes, .node = 1});
  std::vector<Rank> ranks = JoinOn({0, 1});
  for (Rank& rank : ranks) {
    EXPECT_THAT([&] { rank.group.Barrier().Wait(); },
                FailsWith(GRADBUS_MISMATCH, {0, 1}, "the same --chunk-size"));
  }
}

TEST_F(NodesTest, ANodeWhoseNetworkEngineDoesNotStartIsNamed) {
  RestartDaemon({.flags = {"--host-transport", "ucx"},
                 .environment = {{"UCX_TLS", "no-such-transport"}},
                 .node = 1});
  std::vector<Rank> ranks = JoinOn({0, 1});
  for (Rank& rank : ranks) {
    EXPECT_THAT(
        [&] { rank.group.Barrier().Wait(); },
        FailsWith(GRADBUS_UNSUPPORTED, {1}, "rank 1 on node \"n1\" (127.0.0.1): UCX cannot start"));
  }
}

TEST_F(NodesTest, ASingleNodeDaemonMeetsNoOther) {
  RestartDaemon({.flags = {"--single-node"}, .node = 1});
  EXPECT_THAT([&] { JoinAt(1, 1, 2); },
              FailsWith(GRADBUS_UNSUPPORTED, {}, "runs with --single-node"));
  ticket_ = Client(socket(1)).CreateTicket();
  EXPECT_THAT([&] { JoinAt(0, 1, 2); },
              FailsWith(GRADBUS_UNSUPPORTED, {}, "another daemon, which meets no others"));
}

}  // namespace
}  // namespace gradbus::test
