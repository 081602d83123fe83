// Sends and receives, with all ranks on one node and with each on its own.
#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <future>
#include <numeric>

#include "tests/support/node_test_fixture.h"

namespace {
const pid_t kTestProcess = getpid();
}  // namespace

// Keeps LeakSanitizer out of a forked child, which abandons its copy of the parent's library state.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer looks for this name.
extern "C" __attribute__((visibility("default"))) int __lsan_is_turned_off() {
  return getpid() != kTestProcess ? 1 : 0;
}

namespace gradbus::test {
namespace {

using std::chrono::milliseconds;
using testing::Each;
using testing::ElementsAre;

class MessagesTest : public NodeTest, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    NodeTest::SetUp();
    if (!GetParam()) return;
    StartDaemon({.node = 1});
    StartDaemon({.node = 2});
  }

  static int NodeOf(int rank) { return GetParam() ? rank : 0; }
  Group JoinAs(int rank, int world_size, const GroupOptions& options = {}) const {
    return Client(socket(NodeOf(rank))).Join(ticket(), rank, world_size, options);
  }
  std::vector<Rank> JoinRanks(int world_size, const GroupOptions& options = {}) const {
    std::vector<int> nodes(world_size);
    for (int rank = 0; rank < world_size; ++rank) nodes[rank] = NodeOf(rank);
    return JoinOn(nodes, options);
  }
};

INSTANTIATE_TEST_SUITE_P(Nodes, MessagesTest, testing::Bool());

TEST_P(MessagesTest, ArriveWholeBetweenAnyKindsOfMemory) {
  std::vector<Rank> ranks = JoinRanks(2);
  for (const size_t count : {0, 1, 1024, 1025, 100'001}) {
    for (int variant = 0; variant < 8; ++variant) {
      const int receiver = variant / 4;  // Rank 0 sends to itself too.
      std::vector<int> ordinary_in(count);
      std::vector<int> ordinary_out(count + 1);
      const auto shared_in = ranks[0].client.Allocate<int>(count);
      const auto shared_out = ranks[receiver].client.Allocate<int>(count + 1);
      const auto in = variant % 2 == 0 ? std::span(ordinary_in) : std::span(shared_in);
      const auto out = variant % 4 < 2 ? std::span(ordinary_out) : std::span(shared_out);
      std::iota(in.begin(), in.end(), 1 + variant);
      const Fence sent = ranks[0].group.Send(in, receiver, -5);
      const Fence received = ranks[receiver].group.Receive(out.first(count), 0, -5);
      sent.Wait();
      received.Wait();
      EXPECT_TRUE(std::ranges::equal(in, out.first(count))) << count << " " << variant;
      EXPECT_EQ(out.back(), 0);
    }
  }
}

TEST_F(NodeTest, AMessageThatBypassesTheCacheArrivesWhole) {
  RestartDaemon({.chunk_bytes = size_t{256} << 10});
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<int> in((size_t{4} << 20) + 3);
  std::vector<int> out(in.size() + 2);
  std::iota(in.begin(), in.end(), 1);
  const auto unaligned = std::span(out).subspan(1, in.size());
  const Fence sent = ranks[0].group.Send(std::span(in), 1, 0);
  ranks[1].group.Receive(unaligned, 0, 0).Wait();
  sent.Wait();
  EXPECT_TRUE(std::ranges::equal(in, unaligned));
  EXPECT_EQ(out.front() + out.back(), 0);
}

TEST_P(MessagesTest, TenThousandMayBeOpenAndMatchByTagAndThenInOrder) {
  std::vector<Rank> ranks = JoinRanks(2);
  constexpr int kCount = 10'000;
  std::vector<int> sent(kCount);
  std::vector<int> received(kCount, -1);
  std::iota(sent.begin(), sent.end(), 0);
  std::vector<Fence> fences;
  fences.reserve(size_t{2} * kCount);
  // Each tag has two messages, and the tags are received backwards.
  for (int i = 0; i < kCount; ++i)
    fences.push_back(ranks[0].group.Send(std::span(sent).subspan(i, 1), 1, i / 2));
  EXPECT_FALSE(fences[0].Test());
  for (int i = kCount - 1; i >= 0; --i)
    fences.push_back(ranks[1].group.Receive(std::span(received).subspan(i ^ 1, 1), 0, i / 2));
  for (const Fence& fence : fences) fence.Wait();
  EXPECT_EQ(received, sent);
}

TEST_P(MessagesTest, AReceiveFromAnyRankNamesItsSenderAndKeepsItsPlaceInTheOrder) {
  std::vector<Rank> ranks = JoinRanks(3);
  std::array<std::array<int, 1>, 3> got{};
  const Fence any = ranks[0].group.Receive(got[0], GRADBUS_ANY_SOURCE);
  const Fence named = ranks[0].group.Receive(got[1], 2);
  for (const std::array data : {std::array{20}, std::array{21}})
    ranks[2].group.Send(data, 0).Wait();
  const std::array late = {10};
  const Fence sent = ranks[1].group.Send(late, 0);
  EXPECT_EQ(ranks[0].group.Receive(got[2], GRADBUS_ANY_SOURCE).Result().source, 1);
  EXPECT_EQ(any.Result().source, 2);
  EXPECT_EQ(named.Result().source, -1);
  sent.Wait();
  EXPECT_THAT(got, ElementsAre(Each(20), Each(21), Each(10)));
}

TEST_P(MessagesTest, WaitNeitherForACollectiveNorForAStoppedPeer) {
  const Milestone posted;
  Process stopped([&] {
    Group group = JoinAs(2, 3);
    std::vector<int> data(100'000);
    const Fence received = group.Receive(data, 0);
    posted.Reach();
    received.Wait();
    EXPECT_THAT(data, Each(7));
    group.Barrier().Wait();
  });
  auto joining = std::async(std::launch::async, [&] { return JoinAs(1, 3); });
  Group first = JoinAs(0, 3);
  Group second = joining.get();
  posted.Await();
  stopped.Freeze();
  const std::vector<int> data(100'000, 7);
  std::vector<int> received(data.size());
  const std::array held_up = {first.Barrier(), second.Barrier(), first.Send(data, 2)};
  const Fence sent = first.Send(data, 1);
  second.Receive(received, 0).Wait();
  sent.Wait();
  EXPECT_EQ(received, data);
  for (const Fence& fence : held_up) EXPECT_FALSE(fence.Test());
  stopped.Thaw();
  for (const Fence& fence : held_up) fence.Wait();
  EXPECT_EQ(stopped.Join(), 0);
}

TEST_P(MessagesTest, ADescriptorBecomesReadableThoughNobodyWaits) {
  std::vector<Rank> ranks = JoinRanks(2);
  const std::array sent = {3};
  std::array received = {0};
  const Fence receive = ranks[1].group.Receive(received, 0);
  pollfd event = {.fd = receive.OpenFd(), .events = POLLIN, .revents = 0};
  EXPECT_EQ(poll(&event, 1, 0), 0);
  ranks[0].group.Send(sent, 1).Wait();
  EXPECT_EQ(poll(&event, 1, 60'000), 1);
  close(event.fd);
  EXPECT_TRUE(receive.Test());
  EXPECT_EQ(received, sent);
}

TEST_P(MessagesTest, SidesThatDisagreeAreNamedAndNothingIsWritten) {
  std::vector<Rank> ranks = JoinRanks(3);
  const std::array sent = {1, 2};
  std::array received = {0};
  for (const Fence& fence :
       {ranks[2].group.Send(sent, 1, 9), ranks[1].group.Receive(received, 2, 9)}) {
    EXPECT_THAT(WaitingFor(fence),
                FailsWith(GRADBUS_MISMATCH, {1, 2},
                          "element count of the message from rank 2 to rank 1 with tag 9"));
    EXPECT_THAT(WaitingFor(fence), Touches(0, "has written nothing"));
  }
  EXPECT_THAT(received, Each(0));
}

TEST_P(MessagesTest, TheDeadlineRunsOnlyOnceSomebodyWaits) {
  std::vector<Rank> ranks = JoinRanks(2);
  std::vector<Rank> clock = JoinRanks(2, {.name = "clock"});
  std::array data = {1};
  ranks[1].group.SetTimeout(milliseconds(20));
  const Fence early = ranks[1].group.Receive(data, 0, 4);
  // This deadline begins later, and is longer.
  clock[1].group.SetTimeout(milliseconds(100));
  EXPECT_THAT(WaitingFor(clock[1].group.Barrier()),
              FailsWith(GRADBUS_DEADLINE_EXCEEDED, {0}, "within 0.1 s"));
  EXPECT_FALSE(early.Test());
  EXPECT_THAT(
      WaitingFor(early),
      FailsWith(GRADBUS_DEADLINE_EXCEEDED, {0},
                "the receive of rank 1 from rank 0 with tag 4 was not matched within 0.02 s"));
}

TEST_P(MessagesTest, TwoRanksGoOnAfterAThirdHasLeftButWaitForItNoMore) {
  std::vector<Rank> ranks = JoinRanks(3);
  ranks[0].group.Finish();
  for (const int rank : {1, 2})
    ASSERT_TRUE(Eventually([&] { return gradbus_group_check(ranks[rank].group.get(), nullptr); }));
  const std::vector<int> sent(10'000, 5);
  std::vector<int> received(sent.size());
  const Fence send = ranks[2].group.Send(sent, 1);
  ranks[1].group.Receive(received, GRADBUS_ANY_SOURCE).Wait();
  send.Wait();
  EXPECT_EQ(received, sent);
  EXPECT_THAT([&] { ranks[1].group.Receive(received, 0).Wait(); },
              FailsWith(GRADBUS_RANK_LOST, {0}, "left the group"));
  EXPECT_THAT([&] { ranks[2].group.Receive(received, 1).Wait(); },
              FailsWith(GRADBUS_RANK_LOST, {0}, "left the group"));
}

TEST_P(MessagesTest, ASenderMayDieOnceItsSendIsDoneAndIsThenNamed) {
  Process sender([&] {
    Group group = JoinAs(1, 2);
    const std::vector<int> data(10'000, 8);
    group.Send(data, 0).Wait();
    raise(SIGKILL);
  });
  Group group = JoinAs(0, 2);
  std::vector<int> first(10'000);
  std::vector<int> second(1);
  const Fence lost = group.Receive(second, GRADBUS_ANY_SOURCE, 1);
  const Fence arrived = group.Receive(first, 1);
  EXPECT_THAT(WaitingFor(lost), FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
  arrived.Wait();
  EXPECT_THAT(first, Each(8));
}

TEST_P(MessagesTest, ARejoinFailsOpenMessagesAndNoneTakesALaterOne) {
  std::vector<Rank> ranks = JoinRanks(2);
  const std::array sent = {6};
  std::array<std::array<int, 1>, 3> got{};
  const Fence done = ranks[0].group.Receive(got[0], 1);
  ranks[1].group.Send(sent, 0).Wait();
  const Fence open = ranks[0].group.Receive(got[1], 1);
  auto other = std::async(std::launch::async, [&] { ranks[1].group.Rejoin(); });
  ranks[0].group.Rejoin();
  other.get();
  const Fence send = ranks[1].group.Send(sent, 0);
  ranks[0].group.Receive(got[2], 1).Wait();
  send.Wait();
  EXPECT_TRUE(done.Test());
  EXPECT_THAT(WaitingFor(open), testing::ThrowsMessage<Exception>(testing::HasSubstr("rejoin")));
  EXPECT_THAT(got, ElementsAre(Each(6), Each(0), Each(6)));
}

TEST_P(MessagesTest, AnExitWithAnOpenMessageIsReported) {
  Process process([&] {
    Group group = JoinAs(0, 1);
    std::array data = {0};
    group.Receive(data, 0);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  });
  EXPECT_EQ(process.Join(), GRADBUS_EXIT_UNREPORTED_FAILURE);
}

TEST_P(MessagesTest, BadArgumentsAreRefusedAndAnOlderStructIsNot) {
  std::vector<Rank> ranks = JoinRanks(1);
  Group& group = ranks[0].group;
  std::array data = {0};
  EXPECT_THAT([&] { group.Send(data, GRADBUS_ANY_SOURCE); },
              FailsWith(GRADBUS_INVALID_ARGUMENT, {0}, "the peer is -1, but the group has ranks"));
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = GRADBUS_BARRIER;
  op.tag = 1;
  EXPECT_THAT([&] { group.Submit(op); }, FailsWith(GRADBUS_INVALID_ARGUMENT, {0}, "has no peer"));
  op.size = offsetof(gradbus_op, peer);
  group.Submit(op).Wait();
  for (int i = 0; i < 16384; ++i) group.Receive(data, 0);
  EXPECT_THAT([&] { group.Send(data, 0); },
              FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {0}, "16384 open sends and receives"));
}

}  // namespace
}  // namespace gradbus::test
