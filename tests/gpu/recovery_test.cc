// Trainers on GPUs go on after a failure, with the memory and the streams that they had.
#include <csignal>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

// Memory that the daemon maps, and memory that is staged.
struct Tensors {
  explicit Tensors(Trainer& me)
      : mapped(me.cuda.Allocate(1000, 1)), staged(me.cuda.Allocate(1000, 1, Allocation::kPool)) {
    gradbus_enable_recovery();
  }

  void Step(Trainer& me) const {
    for (const std::span<int> data : {mapped, staged}) {
      me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream);
    }
    me.cuda.Synchronize(me.stream);
    me.group.Barrier().Wait();
  }
  void ExpectEach(const Trainer& me, int value) const {
    EXPECT_THAT(me.cuda.Read(mapped), Each(value));
    EXPECT_THAT(me.cuda.Read(staged), Each(value));
  }

  std::span<int> mapped;
  std::span<int> staged;
};

class GpuRecoveryTest : public GpuTest {
 protected:
  // Rank 1 of three dies after a step.
  std::list<Process> StartSurvivors(const RejoinOptions& options, int sum) {
    auto trainers = StartTrainers({3, std::min(GpuCount(), 3)}, [&](Trainer& me) {
      const Tensors tensors(me);
      tensors.Step(me);
      if (me.rank() == 1) raise(SIGKILL);
      EXPECT_THAT([&] { tensors.Step(me); }, Touches(0, "died"));
      me.group.Rejoin(options);
      tensors.Step(me);
      tensors.ExpectEach(me, sum);
    });
    EXPECT_EQ(std::next(trainers.begin())->Join(), -SIGKILL);
    return trainers;
  }
};

TEST_F(GpuRecoveryTest, SurvivorsShrink) {
  auto trainers = StartSurvivors({.shrink = true}, 6);
  Finish(trainers);
}

TEST_F(GpuRecoveryTest, AReplacementFindsTheCommunicatorWarm) {
  auto trainers = StartSurvivors({}, 7);
  const int communicators = CommunicatorsMade();
  trainers.emplace_back([&] {
    const Client client(socket());
    Trainer me = {Cuda(std::min(GpuCount(), 3) / 3), nullptr, client, client.Join(ticket(), 1, 3)};
    const Tensors tensors(me);
    tensors.Step(me);
    tensors.ExpectEach(me, 7);
  });
  Finish(trainers);
  EXPECT_EQ(CommunicatorsMade(), communicators);
}

TEST_F(GpuRecoveryTest, TrainersRejoinARestartedDaemon) {
  const Milestone stepped;
  const Milestone killed;
  auto trainers = StartTrainers({}, [&](Trainer& me) {
    const Tensors tensors(me);
    tensors.Step(me);
    stepped.Reach();
    killed.Await();
    EXPECT_THAT([&] { tensors.Step(me); }, testing::Throws<Exception>());
    me.group.Rejoin();
    tensors.Step(me);
    tensors.ExpectEach(me, 4);
  });
  stepped.Await(2);
  daemon().Kill();
  killed.Reach();
  StartDaemon();
  Finish(trainers);
}

TEST_F(GpuRecoveryTest, NoRejoinWhileAFrozenDaemonMayYetWrite) {
  REQUIRE_SIMULATION();
  const Milestone refused;
  auto trainers = StartTrainers({.ranks = 1, .timeout = std::chrono::seconds(4)}, [&](Trainer& me) {
    const Tensors tensors(me);
    Inject("hold-kernels");
    EXPECT_THAT(WaitingFor(me.group.AllReduce(tensors.mapped)),
                FailsWith(GRADBUS_DAEMON_LOST, {}, "has not answered"));
    EXPECT_THAT([&] { me.group.Rejoin({.timeout = std::chrono::milliseconds(20)}); },
                FailsWith(GRADBUS_DAEMON_LOST, {}, "kill or continue that process"));
    refused.Reach();
    me.group.Rejoin({.timeout = std::chrono::minutes(1)});
    tensors.Step(me);
    tensors.ExpectEach(me, 1);
  });
  AwaitReached("hold-kernels");
  daemon().Freeze();
  refused.Await();
  daemon().Kill();
  Withdraw("hold-kernels");
  StartDaemon();
  Finish(trainers);
}

TEST_F(GpuRecoveryTest, NoCopyOfAFailedOperationOutlastsTheRejoin) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const Tensors tensors(me);
    tensors.Step(me);
    me.cuda.Pause(me.stream);
    me.group.AllReduce(tensors.staged, GRADBUS_SUM, me.stream).WaitOn(me.stream);
    me.group.Abort("enough");
    EXPECT_EQ(gradbus_rejoin(me.group.get(), nullptr, 200), GRADBUS_PENDING);
    me.cuda.Resume();
    me.group.Rejoin();
    tensors.Step(me);
    tensors.ExpectEach(me, 1);
  });
}

TEST_F(GpuRecoveryTest, AFailureUnderAKernelSaysThatItMayHaveWritten) {
  REQUIRE_SIMULATION();
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    Inject("kernel-fault");
    EXPECT_THAT(WaitingFor(me.group.AllReduce(me.cuda.Allocate(10, 1))),
                Touches(GRADBUS_TOUCHED_OUTPUTS, "outputs may be partly written"));
  });
  EXPECT_EQ(daemon().Join(), 1);
}

}  // namespace
}  // namespace gradbus::test
