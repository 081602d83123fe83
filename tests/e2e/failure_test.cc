// Each test breaks something and checks what every survivor hears. The fixture then checks that
// the daemon still serves.
#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <future>

#include "tests/support/node_test_fixture.h"

namespace gradbus::test {
namespace {

using std::chrono::milliseconds;
using testing::Each;

std::string Named(int rank, pid_t pid) {
  return "rank " + std::to_string(rank) + " (pid " + std::to_string(pid) + ")";
}

using FailureTest = NodeTest;

TEST_F(FailureTest, SurvivorsLearnWhichRankDiedAndCarryOn) {
  Process victim([&] {
    const Group group = Join(2, 3);
    Linger();
  });
  {
    auto joining = std::async(std::launch::async, [&] { return Join(1, 3); });
    Group first = Join(0, 3);
    Group second = joining.get();
    std::vector<float> data = {1, 2};
    const Fence pending = first.AllReduce(data);
    const Fence behind = first.Barrier();
    victim.Kill();
    const auto names_victim = FailsWith(GRADBUS_RANK_LOST, {2}, Named(2, victim.pid()) + " died");
    EXPECT_THAT(WaitingFor(pending), names_victim);
    EXPECT_THAT(WaitingFor(behind), names_victim);
    EXPECT_THAT([&] { second.Barrier().Wait(); }, names_victim);
    EXPECT_THAT(data, testing::ElementsAre(1, 2));
  }
  std::vector<Rank> survivors = JoinAll(2);
  survivors[0].group.Barrier();
  survivors[1].group.Barrier().Wait();
}

TEST_F(FailureTest, ARankIsKilledInTheMiddleOfAStreamOfOperations) {
  const auto stream = [&](int rank, const std::function<void()>& under_way) {
    const Client client(socket());
    Group group = client.Join(ticket(), rank, 2);
    Buffer<float> shared = client.Allocate<float>(1 << 20);
    std::vector<float> ordinary(1 << 18);
    for (;;) {
      const Fence first = group.AllReduce(shared);
      group.AllReduce(ordinary);
      const Fence last = group.AllReduce(shared);
      first.Wait();
      under_way();
      last.Wait();
    }
  };
  Process victim([&] { stream(1, [] {}); });
  EXPECT_THAT([&] { stream(0, [&] { kill(victim.pid(), SIGKILL); }); },
              FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
  EXPECT_TRUE(Eventually([&] { return MappedBuffers() == 0; }));
}

TEST_F(FailureTest, ARankThatLeavesSpoilsNothingThatHadFinished) {
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<float> slow = {1};
  std::vector<float> quick = {2};
  const Fence finished = ranks[0].group.AllReduce(slow);
  ranks[1].group.AllReduce(quick).Wait();
  ranks.pop_back();
  EXPECT_THAT([&] { ranks[0].group.Barrier(); },
              FailsWith(GRADBUS_RANK_LOST, {1},
                        "operation 2 of group \"world\": " + Named(1, getpid()) + " left"));
  finished.Wait();
  EXPECT_EQ(slow[0], 3);
}

TEST_F(FailureTest, AForkThatHoldsTheSocketDoesNotHideADeath) {
  std::array<int, 2> lifeline{};
  ASSERT_EQ(pipe(lifeline.data()), 0);
  Process victim([&] {
    const Group group = Join(1, 2);
    // The bare system call runs no fork handlers, so this child keeps the session's socket.
    if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
      syscall(SYS_close, lifeline[1]);
      char byte = 0;
      syscall(SYS_read, lifeline[0], &byte, 1);
      syscall(SYS_exit_group, 0);
    }
    raise(SIGKILL);
  });
  Group group = Join(0, 2);
  EXPECT_THAT([&] { group.Barrier().Wait(); }, FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
  close(lifeline[0]);
  close(lifeline[1]);
}

// The process lives on here, so only its lifeline can say that the trainer is gone. The same holds
// for as long as the kernel frees a killed trainer's memory.
TEST_F(FailureTest, ADeathIsSeenBeforeTheSocketCloses) {
  const Process victim([&] {
    Group group = Join(1, 2);
    // Only the group's own thread signals a descriptor, so it has started by then.
    pollfd done = {.fd = group.Barrier().OpenFd(), .events = POLLIN, .revents = 0};
    poll(&done, 1, -1);
    for (int fd = 3; fd < 100; ++fd) fcntl(fd, F_SETFD, 0);
    execl("/bin/sleep", "sleep", "1000", nullptr);
  });
  Group group = Join(0, 2);
  group.Barrier().Wait();
  EXPECT_THAT([&] { group.Barrier().Wait(); }, FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
}

TEST_F(FailureTest, TheDeadlineNamesWhoNeverSubmitted) {
  std::vector<Rank> ranks = JoinAll(4);
  gradbus_op barrier = GRADBUS_OP_INIT;
  barrier.kind = GRADBUS_BARRIER;
  const Fence patient = ranks[0].group.Barrier();
  barrier.timeout_ms = 50;
  const Fence hasty = ranks[2].group.Submit(barrier);
  const auto names_late = FailsWith(
      GRADBUS_DEADLINE_EXCEEDED, {1, 3},
      "operation 1 (barrier) of group \"world\": ranks 1, 3 did not arrive within 0.05 s");
  EXPECT_THAT(WaitingFor(patient), names_late);
  EXPECT_THAT(WaitingFor(hasty), names_late);
  EXPECT_THAT([&] { ranks[1].group.Barrier().Wait(); }, names_late);
}

TEST_F(FailureTest, TheDeadlineNamesWhoFrozeWhileStaging) {
  std::vector<float> data(100'000);
  Process frozen([&] {
    Group group = Join(1, 2);
    group.AllReduce(data);
    raise(SIGSTOP);
  });
  const Client client(socket());
  Group group = client.Join(ticket(), 0, 2);
  frozen.AwaitFrozen();
  const Buffer<float> shared = client.Allocate<float>(data.size());
  const gradbus_tensor tensor = {
      sizeof(tensor), shared.data(), shared.data(), data.size(), 0, 0, nullptr, 0, 0};
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = GRADBUS_ALL_REDUCE;
  op.input_type = GRADBUS_FLOAT32;
  op.tensors = &tensor;
  op.tensor_count = 1;
  op.timeout_ms = 50;
  EXPECT_THAT(WaitingFor(group.Submit(op)),
              FailsWith(GRADBUS_DEADLINE_EXCEEDED, {1}, "rank 1 did not hand over its data"));
}

TEST_F(FailureTest, TheDeadlineNamesWhoNeverJoined) {
  EXPECT_THAT([&] { Join(1, 3, {.timeout = milliseconds(20)}); },
              FailsWith(GRADBUS_DEADLINE_EXCEEDED, {0, 2}, "ranks 0, 2 did not join"));
}

TEST_F(FailureTest, RanksThatDisagreeOnTheGroupAreBothTold) {
  const auto both_fail = [&](int rank, int world_size, const auto& failure) {
    auto other = std::async(std::launch::async, [&] { return Join(0, 3); }).share();
    EXPECT_THAT([&] { Join(rank, world_size); }, failure);
    EXPECT_THAT([&] { other.get(); }, failure);
  };
  both_fail(0, 3, FailsWith(GRADBUS_MISMATCH, {0}, "both claim rank 0"));
  both_fail(1, 2, FailsWith(GRADBUS_MISMATCH, {0, 1}, "disagree on the world size"));
}

TEST_F(FailureTest, AnImpostorDoesNotHarmARunningGroup) {
  std::vector<Rank> ranks = JoinAll(2);
  EXPECT_THAT([&] { Join(1, 2); }, FailsWith(GRADBUS_MISMATCH, {1}, "both claim rank 1"));
  ranks[0].group.Barrier();
  ranks[1].group.Barrier().Wait();
}

TEST_F(FailureTest, AMismatchNamesBothRanksAndBothValuesAndWritesNothing) {
  struct Case {
    gradbus_kind kind;
    std::function<void(gradbus_op&, gradbus_tensor&)> deviate;
    std::string text;
  };
  const std::vector<Case> cases = {
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.kind = GRADBUS_BROADCAST; },
       "operation: rank 0 called all-reduce but rank 1 called broadcast"},
      {GRADBUS_ALL_REDUCE, [](auto&, auto& tensor) { tensor.count = 7; },
       "element count: rank 0 passed 8 but rank 1 passed 7"},
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.input_type = GRADBUS_INT32; },
       "input type: rank 0 passed float32 but rank 1 passed int32"},
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.reduce_type = GRADBUS_BFLOAT16; },
       "reduce type: rank 0 passed float32 but rank 1 passed bfloat16"},
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.output_type = GRADBUS_FLOAT16; },
       "output type: rank 0 passed float32 but rank 1 passed float16"},
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.reduction = GRADBUS_MAX; },
       "reduction: rank 0 passed sum but rank 1 passed max"},
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.scale = 0.25; },
       "scale: rank 0 passed 1 but rank 1 passed 0.25"},
      {GRADBUS_ALL_REDUCE, [](auto& op, auto&) { op.tensor_count = 0; },
       "number of tensors: rank 0 passed 1 but rank 1 passed 0"},
      {GRADBUS_REDUCE_GRADIENT, [](auto& op, auto&) { op.level = 3; },
       "level: rank 0 passed 1 but rank 1 passed 3"},
      {GRADBUS_REDUCE_GRADIENT, [](auto&, auto& tensor) { tensor.shard_size = 1; },
       "shard size: rank 0 passed 2 but rank 1 passed 1"},
      {GRADBUS_BROADCAST, [](auto& op, auto&) { op.root = 1; },
       "root: rank 0 passed 0 but rank 1 passed 1"},
      {GRADBUS_REDUCE_SCATTER, [](auto&, auto& tensor) { tensor.chunk = 5; },
       "chunk size: rank 0 passed 4 but rank 1 passed 5"},
  };
  for (const Case& test : cases) {
    std::vector<Rank> ranks = JoinAll(2);
    const std::vector<float> input(8, 1);
    std::vector<Buffer<float>> outputs;
    std::vector<Fence> fences;
    for (Rank& rank : ranks) {
      float* output = outputs.emplace_back(rank.client.Allocate<float>(8)).data();
      gradbus_tensor tensor = {sizeof(tensor), input.data(), output, 8, 0, 0, nullptr, 0, 0};
      gradbus_op op = GRADBUS_OP_INIT;
      op.kind = test.kind;
      op.input_type = GRADBUS_FLOAT32;
      op.tensors = &tensor;
      op.tensor_count = 1;
      if (rank.group.rank() == 1) test.deviate(op, tensor);
      fences.push_back(rank.group.Submit(op));
    }
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_THAT(WaitingFor(fences[rank]), FailsWith(GRADBUS_MISMATCH, {0, 1}, test.text));
      EXPECT_THAT(std::span(outputs[rank]), Each(0));
    }
  }
}

TEST_F(FailureTest, ATensorThatOverrunsItsAllocationIsRefusedToEveryRank) {
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<float> enough(100, 1);
  const Buffer<float> scarce = ranks[1].client.Allocate<float>(100);
  const Fence innocent = ranks[0].group.AllReduce(enough);
  const Fence guilty = ranks[1].group.AllReduce(std::span(scarce.data() + 1, 100));
  const auto names_range =
      FailsWith(GRADBUS_OUT_OF_RANGE, {1},
                Named(1, getpid()) +
                    ": the input of tensor 0 is out of range: it needs 400 bytes from "
                    "offset 4 of an allocation of 400");
  EXPECT_THAT(WaitingFor(innocent), names_range);
  EXPECT_THAT(WaitingFor(guilty), names_range);
  EXPECT_THAT(enough, Each(1));
}

TEST_F(FailureTest, ABufferFreedInFlightServesItsOperationsAndIsThenUnmapped) {
  std::vector<Rank> ranks = JoinAll(2);
  {
    Buffer<float> doomed = ranks[0].client.Allocate<float>(5000);
    std::ranges::fill(doomed, 1);
    for (int i = 0; i < 3; ++i) ranks[0].group.AllReduce(doomed);
  }
  // Most likely at the same address.
  const Buffer<float> successor = ranks[0].client.Allocate<float>(5000);
  std::vector<float> other(5000, 2);
  for (int i = 0; i < 3; ++i) ranks[1].group.AllReduce(other).Wait();
  EXPECT_THAT(other, Each(12));
  EXPECT_THAT(std::span(successor), Each(0));
  EXPECT_TRUE(Eventually([&] { return MappedBuffers() == 1; }));
}

TEST_F(FailureTest, AnAbortReachesEveryRankAndItsReasonStaysText) {
  std::vector<Rank> ranks = JoinAll(2, {.name = "a\nb"});
  const Fence fence = ranks[0].group.Barrier();
  ranks[1].group.Abort("loss is \x1b[31mNaN");
  EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_ABORTED, {1},
                                           R"("a\nb": )" + Named(1, getpid()) +
                                               R"( aborted the group: "loss is \x1b[31mNaN")"));
}

TEST_F(FailureTest, AKilledDaemonEndsEveryWaitAndTheJobJoinsItsSuccessor) {
  {
    std::vector<Rank> ranks = JoinAll(2);
    std::vector<float> data(100'000);
    const Fence fence = ranks[0].group.AllReduce(data);
    daemon().Kill();
    const auto says_so =
        FailsWith(GRADBUS_DAEMON_LOST, {}, socket() + "\" has exited or was killed");
    EXPECT_THAT(WaitingFor(fence), says_so);
    EXPECT_THAT([&] { ranks[1].group.Barrier().Wait(); }, says_so);
    EXPECT_THAT([&] { ranks[1].client.Allocate<float>(1); }, says_so);
  }
  EXPECT_THAT([&] { Join(0, 1); }, FailsWith(GRADBUS_DAEMON_UNAVAILABLE, {}, "stale"));
  // The fixture joins it with the old ticket.
  StartDaemon();
}

TEST_F(FailureTest, AStoppedDaemonSaysSoInsteadOfBlamingARank) {
  std::vector<Rank> ranks = JoinAll(2);
  const Fence fence = ranks[1].group.Barrier();
  StopDaemon();
  EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_DAEMON_LOST, {}, "told to stop"));
  EXPECT_THAT([&] { Join(0, 1); }, FailsWith(GRADBUS_DAEMON_UNAVAILABLE, {}, "not running"));
}

TEST_F(FailureTest, AFrozenDaemonEndsEveryWait) {
  Group group = Join(0, 1, {.timeout = milliseconds(2000)});
  daemon().Freeze();
  EXPECT_THAT(WaitingFor(group.Barrier()),
              FailsWith(GRADBUS_DAEMON_LOST, {}, "has not answered for 2 s"));
  EXPECT_THAT([&] { Client(socket(), milliseconds(50)); },
              FailsWith(GRADBUS_DAEMON_UNAVAILABLE, {}, "has not answered for 0.05 s"));
}

TEST_F(FailureTest, ASlowRankIsNotMistakenForAFrozenDaemon) {
  const Client client(socket(), milliseconds(2000));
  auto slow = std::async(std::launch::async, [&] { return Join(1, 2); });
  Group group = client.Join(ticket(), 0, 2);
  const Fence fence = group.Barrier();
  EXPECT_FALSE(fence.WaitFor(milliseconds(3000)));
  slow.get().Barrier().Wait();
  fence.Wait();
}

}  // namespace
}  // namespace gradbus::test
