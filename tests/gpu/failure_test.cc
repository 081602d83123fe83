// Whatever fails, the streams of a trainer that has enabled recovery are released, and the group's
// next call says why.
#include <unistd.h>

#include <cmath>
#include <future>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// So many elements are copied between GPUs, and not reduced over peer pointers.
constexpr size_t kCopiedCount = 5000;

// Has the stream wait for an all-reduce, as a trainer does that never waits on the host.
template <class Matcher>
void ExpectStreamReleasedWith(Trainer& me, const Milestone& waiting, const Matcher& failure,
                              Allocation kind = Allocation::kPlain) {
  gradbus_enable_recovery();
  const auto data = me.cuda.Allocate(kCopiedCount, 1, kind);
  const auto step = [&] { me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream); };
  EXPECT_THAT(
      [&] {
        step();
        waiting.Reach();
        me.cuda.Synchronize(me.stream);
        step();
      },
      failure);
  EXPECT_THAT(me.cuda.Read(data), Each(1));
}

void ExpectASum(Trainer& me) {
  const auto data = me.cuda.Allocate(kCopiedCount, 1);
  me.group.AllReduce(data).Wait();
  EXPECT_THAT(me.cuda.Read(data), Each(me.group.world_size()));
}

class GpuFailureTest : public GpuTest {
 protected:
  // The last of three ranks stays away while the others' streams wait, one of them staged.
  template <class Matcher>
  std::list<Process> StartStalled(const Matcher& failure, const Job& job = {.ranks = 3}) {
    auto trainers = StartTrainers(job, [&](Trainer& me) {
      if (me.rank() == 2) Linger();
      ExpectStreamReleasedWith(me, waiting, failure,
                               me.rank() == 0 ? Allocation::kPlain : Allocation::kPool);
    });
    waiting.Await(2);
    return trainers;
  }

  const Milestone waiting;
};

TEST_F(GpuFailureTest, AKilledTrainer) {
  const Job job = {3, std::min(GpuCount(), 3)};
  auto trainers = StartStalled(FailsWith(GRADBUS_RANK_LOST, {2}, "died"), job);
  trainers.back().Kill();
  Finish(trainers);
  RunTrainers(job, ExpectASum);
}

TEST_F(GpuFailureTest, AFrozenTrainer) {
  auto trainers = StartStalled(FailsWith(GRADBUS_DEADLINE_EXCEEDED, {2}, "(all-reduce)"),
                               {.ranks = 3, .timeout = 2s});
  trainers.back().Freeze();
  EXPECT_EQ(trainers.front().Join(), 0);
  trainers.back().Kill();
  Finish(trainers);
}

TEST_F(GpuFailureTest, ATrainerThatExitsWithWorkInFlightWhileItsForkLivesOn) {
  const Milestone told;
  RunTrainers({}, [&](Trainer& me) {
    if (me.rank() == 0) {
      ExpectStreamReleasedWith(me, waiting, FailsWith(GRADBUS_RANK_LOST, {1}, "died, or exited"));
      return told.Reach();
    }
    waiting.Await();
    me.cuda.Pause(me.stream);
    me.group.AllReduce(me.cuda.Allocate(kCopiedCount, 1), GRADBUS_SUM, me.stream);
    if (fork() == 0) told.Await();
    _exit(0);
  });
}

TEST_F(GpuFailureTest, ATrainerThatForksWithWorkInFlight) {
  RunTrainers({}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(1000, 1);
    if (me.rank() == 1) waiting.Await();
    const Fence fence = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    EXPECT_EQ(Process([] {}).Join(), 0);
    waiting.Reach();
    fence.Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(2));
  });
}

TEST_F(GpuFailureTest, TrainersThatTakeDifferentBranches) {
  RunTrainers({}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    EXPECT_THAT(WaitingFor(me.rank() == 0 ? me.group.AllReduce(data) : me.group.Broadcast(data, 0)),
                FailsWith(GRADBUS_MISMATCH, {0, 1},
                          "rank 0 called all-reduce but rank 1 called broadcast"));
    EXPECT_THAT(me.cuda.Read(data), Each(1));
  });
}

TEST_F(GpuFailureTest, ATrainerThatHandsInNaN) {
  for (const int gpus : {1, std::min(GpuCount(), 3)}) {
    RunTrainers({3, gpus}, [](Trainer& me) {
      const auto data = me.cuda.Allocate(kCopiedCount, me.rank() == 2 ? NAN : 1.0F);
      const gradbus_result result = me.group.AllReduce(data).Result();
      EXPECT_THAT(std::span(result.nonfinite_ranks, result.nonfinite_rank_count),
                  testing::ElementsAre(2));
      EXPECT_THAT(me.cuda.Read(data), Each(testing::IsNan()));
    });
  }
}

TEST_F(GpuFailureTest, AKilledDaemon) {
  auto trainers = StartStalled(FailsWith(GRADBUS_DAEMON_LOST, {}, "has exited or was killed"));
  daemon().Kill();
  trainers.back().Kill();
  Finish(trainers);
  StartDaemon();
  RunTrainers({}, ExpectASum);
}

TEST_F(GpuFailureTest, AFrozenDaemon) {
  auto trainers = StartStalled(FailsWith(GRADBUS_DAEMON_LOST, {}, "has not answered"),
                               {.ranks = 3, .timeout = 4s});
  daemon().Freeze();
  trainers.back().Kill();
  Finish(trainers);
}

// On a real GPU its memory goes while the daemon's kernels are at work on it.
TEST_F(GpuFailureTest, ATrainerKilledInTheMiddleOfItsOperations) {
  RestartDaemon({.flags = {"--always-copy"}});
  const Job job = {2, std::min(GpuCount(), 2)};
  auto trainers = StartTrainers(job, [&](Trainer& me) {
    const auto whole = me.cuda.Allocate(Simulated() ? 40'000 : 100'000'000, 0.0F);
    const auto data = whole.first(whole.size() / 4);
    EXPECT_THAT(
        [&] {
          for (;; waiting.Reach()) {
            const Fence first = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
            for (int i = 0; i < 20; ++i)
              me.group.AllReduce(whole.subspan(i % 4 * data.size(), data.size()), GRADBUS_SUM,
                                 me.stream);
            first.Wait();
          }
        },
        FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
  });
  waiting.Await(4);
  trainers.back().Kill();
  Finish(trainers);
  RunTrainers(job, ExpectASum);
}

TEST_F(GpuFailureTest, AStreamThatNeverArrives) {
  RunTrainers({.timeout = 2s}, [&](Trainer& me) {
    const auto failure = FailsWith(GRADBUS_DEADLINE_EXCEEDED, {1}, "a stream that is stuck");
    if (me.rank() == 0) {
      me.group.AllReduce(me.cuda.Allocate(kCopiedCount, 1)).Wait();
      return ExpectStreamReleasedWith(me, waiting, failure);
    }
    const auto data = me.cuda.Allocate(kCopiedCount, 1);
    me.group.AllReduce(data).Wait();
    me.cuda.Pause(me.stream);
    EXPECT_THAT(WaitingFor(me.group.AllReduce(data, GRADBUS_SUM, me.stream)), failure);
    me.cuda.Resume();
  });
}

TEST_F(GpuFailureTest, AMismatchLeavesEvenStagedOutputsAsTheyWere) {
  RunTrainers({}, [](Trainer& me) {
    const auto input = me.cuda.Allocate(10 + me.rank(), 1, Allocation::kPool);
    const auto output = me.cuda.Allocate(10 + me.rank(), 7, Allocation::kPool);
    EXPECT_THAT(WaitingFor(me.group.AllReduce(input, output, GRADBUS_SUM, me.stream)),
                FailsWith(GRADBUS_MISMATCH, {0, 1}, "element count"));
    me.cuda.Synchronize(me.stream);
    EXPECT_THAT(me.cuda.Read(output), Each(7));
  });
}

TEST_F(GpuFailureTest, LeavingReleasesStreamsThatHaveYetToReachTheirWait) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    gradbus_enable_recovery();
    const auto data = me.cuda.Allocate(10, 1);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream).Wait();
    me.cuda.Pause(me.stream);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream);
    me.Leave();
    me.cuda.Resume();
    me.cuda.Synchronize(me.stream);
    EXPECT_THAT(me.cuda.Read(data), Each(1));
  });
}

TEST_F(GpuFailureTest, LeavingWaitsForTheCopiesThatAStreamHasYetToMake) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    gradbus_enable_recovery();
    const auto data = me.cuda.Allocate(10, 1, Allocation::kPool);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream).Wait();
    me.cuda.Pause(me.stream);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream);
    const auto left = std::async(std::launch::async, [&] { me.Leave(); });
    EXPECT_EQ(left.wait_for(200ms), std::future_status::timeout);
    me.cuda.Resume();
    left.wait();
    me.cuda.Synchronize(me.stream);
    EXPECT_THAT(me.cuda.Read(data), Each(1));
  });
}

TEST_F(GpuFailureTest, NoCopyFollowsTheErrorOfAnOperationThatNoStreamWaitsFor) {
  REQUIRE_SIMULATION();
  const Milestone held;
  RunTrainers({}, [&](Trainer& me) {
    if (me.rank() == 1) {
      held.Await();
      me.group.AllReduce(me.cuda.Allocate(10, 1)).Wait();
      return me.Leave();
    }
    // The first operation succeeds but is slow to be copied back, and the others fail.
    const auto data = me.cuda.Allocate(10, 1, Allocation::kPool);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    const Fence last = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    me.cuda.Check(me.cuda.driver().cuCtxSynchronize());
    Inject("hold-copies");
    held.Reach();
    EXPECT_TRUE(Eventually([&] { return gradbus_group_check(me.group.get(), nullptr) != 0; }));
    EXPECT_FALSE(last.Test());
    Withdraw("hold-copies");
    EXPECT_THAT(WaitingFor(last), FailsWith(GRADBUS_RANK_LOST, {1}, "left"));
    EXPECT_THAT(me.cuda.Read(data), Each(2));
    me.cuda.Fill(data, 7);
    me.cuda.Check(me.cuda.driver().cuCtxSynchronize());
    EXPECT_THAT(me.cuda.Read(data), Each(7));
  });
}

TEST_F(GpuFailureTest, ADriverErrorWhileSubmittingFailsTheGroupForAll) {
  REQUIRE_SIMULATION();
  RunTrainers({}, [&](Trainer& me) {
    if (me.rank() == 0) {
      return ExpectStreamReleasedWith(me, waiting,
                                      FailsWith(GRADBUS_ABORTED, {1}, "cannot signal"));
    }
    waiting.Await();
    Inject("stream-write-error");
    EXPECT_THAT([&] { me.group.AllReduce(me.cuda.Allocate(1000, 1)); },
                FailsWith(GRADBUS_GPU_FAILED, {1}, "CUDA_ERROR_INVALID_VALUE"));
  });
}

TEST_F(GpuFailureTest, AStreamThatNeverCopiesBack) {
  REQUIRE_SIMULATION();
  RunTrainers({.ranks = 1, .timeout = 2s}, [&](Trainer& me) {
    Inject("hold-kernels");
    const Fence fence = me.group.AllReduce(me.cuda.Allocate(10, 1, Allocation::kPool));
    AwaitReached("hold-kernels");
    Inject("hold-copies");
    Withdraw("hold-kernels");
    EXPECT_THAT(WaitingFor(fence),
                FailsWith(GRADBUS_GPU_FAILED, {0}, "has not copied staged results"));
    Withdraw("hold-copies");
  });
}

TEST_F(GpuFailureTest, AFaultFailsTheJobsOnThatGpuAndThenTheDaemonStartsAfresh) {
  REQUIRE_SIMULATION();
  const Milestone ready;
  const Milestone faulted;
  const Milestone over;
  auto elsewhere = StartTrainers({.first_gpu = 1, .name = "elsewhere"}, [&](Trainer& me) {
    ready.Reach();
    over.Await();
    ExpectASum(me);
  });
  auto bystanders = StartTrainers({.name = "bystanders"}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    me.group.AllReduce(data).Wait();
    ready.Reach();
    faulted.Await();
    EXPECT_THAT([&] { me.group.AllReduce(data).Wait(); },
                FailsWith(GRADBUS_GPU_FAILED, {0, 1}, "has failed in gradbusd"));
  });
  ready.Await(4);
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    Inject("kernel-fault");
    ExpectStreamReleasedWith(me, waiting,
                             FailsWith(GRADBUS_GPU_FAILED, {0}, "(CUDA_ERROR_ILLEGAL_ADDRESS)"));
  });
  faulted.Reach();
  Finish(bystanders);
  over.Reach();
  Finish(elsewhere);
  EXPECT_EQ(daemon().Join(), 1);
  EXPECT_THAT(DaemonLog(),
              HasSubstr("exiting: GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0 has failed"));
  StartDaemon();
  RunTrainers({}, ExpectASum);
}

TEST_F(GpuFailureTest, AKernelThatNeverEnds) {
  REQUIRE_SIMULATION();
  RestartDaemon({.flags = {"--gpu-timeout", "2"}});
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    Inject("hold-kernels");
    ExpectStreamReleasedWith(me, waiting,
                             FailsWith(GRADBUS_GPU_FAILED, {0}, "did not finish in time"));
  });
  EXPECT_EQ(daemon().Join(), 1);
}

TEST_F(GpuFailureTest, ACopyThatNeverEnds) {
  REQUIRE_SIMULATION();
  RestartDaemon({.flags = {"--gpu-timeout", "2"}});
  RunTrainers({2, 2}, [&](Trainer& me) {
    Inject("hold-copies");
    ExpectStreamReleasedWith(me, waiting,
                             FailsWith(GRADBUS_GPU_FAILED, {1}, "did not finish in time"));
  });
  EXPECT_EQ(daemon().Join(), 1);
}

TEST_F(GpuFailureTest, NoCopyOutlastsTheErrorOfItsOperation) {
  REQUIRE_SIMULATION();
  auto trainers = StartTrainers({3, 3}, [&](Trainer& me) {
    const auto chunk = me.cuda.Allocate(kCopiedCount, 1);
    const auto whole = me.cuda.Allocate(3 * kCopiedCount, 0);
    Inject("hold-copies");
    EXPECT_THAT(
        [&] {
          me.group.AllGather(chunk, whole).Wait();
          for (;;) me.group.Barrier().Wait();
        },
        FailsWith(GRADBUS_RANK_LOST, {2}, "died"));
    EXPECT_THAT(me.cuda.Read(whole), Each(1));
  });
  AwaitReached("hold-copies");
  trainers.back().Kill();
  Withdraw("hold-copies");
  Finish(trainers);
}

TEST_F(GpuFailureTest, NoRoomForTheCopyBuffer) {
  REQUIRE_SIMULATION();
  RunTrainers({2, 2}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(kCopiedCount, 1);
    me.group.Barrier().Wait();
    Inject("gpus-are-full");
    EXPECT_THAT(WaitingFor(me.group.AllReduce(data)),
                FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {0, 1}, "for gpu-buffer-size"));
    EXPECT_THAT(me.cuda.Read(data), Each(1));
  });
  Withdraw("gpus-are-full");
  RunTrainers({2, 2}, ExpectASum);
}

class NcclFailureTest : public GpuFailureTest {
 protected:
  void SetUp() override {
    GpuFailureTest::SetUp();
    Inject("no-peer-access");
  }

  // Runs a job whose second operation meets `fault`, and then one that must succeed.
  void ExpectRecoveryFrom(const std::string& fault, const std::string& text) {
    const Milestone injected;
    RunTrainers({2, 2}, [&](Trainer& me) {
      if (me.rank() == 0) {
        Inject(fault);
        injected.Reach();
      }
      injected.Await();
      ExpectStreamReleasedWith(me, waiting, FailsWith(GRADBUS_GPU_FAILED, {0, 1}, text));
    });
    Withdraw(fault);
    RunTrainers({2, 2}, ExpectASum);
    EXPECT_EQ(CommunicatorsMade(), 2);
  }

  void ExpectNoCommunicator(gradbus_status status, const std::string& text) {
    std::list<Process> trainers;
    for (int rank = 0; rank < 2; ++rank) {
      trainers.emplace_back([&] {
        Cuda cuda(rank % GpuCount());
        Group group = Join(rank, 2);
        EXPECT_THAT(WaitingFor(group.AllReduce(cuda.Allocate(1, 1))),
                    FailsWith(status, {0, 1}, text));
      });
    }
    Finish(trainers);
  }
};

TEST_F(NcclFailureTest, AnErrorInACollective) {
  REQUIRE_SIMULATION();
  ExpectRecoveryFrom("nccl-error", "NCCL cannot finish a collective: unhandled system error");
}

TEST_F(NcclFailureTest, ACollectiveThatNeverEnds) {
  REQUIRE_SIMULATION();
  RestartDaemon({.flags = {"--gpu-timeout", "2"}});
  ExpectRecoveryFrom("hold-nccl", "NCCL did not finish within 2 s");
}

TEST_F(NcclFailureTest, ACommunicatorThatCannotBeMade) {
  REQUIRE_SIMULATION();
  Inject("nccl-init-error");
  ExpectNoCommunicator(GRADBUS_GPU_FAILED, "NCCL cannot make a communicator");
  RunTrainers({2, 2}, ExpectASum);
}

TEST_F(NcclFailureTest, NoNccl) {
  RestartDaemon({.flags = {"--always-nccl", "--nccl", "/no/such/libnccl.so"}});
  ExpectNoCommunicator(GRADBUS_UNSUPPORTED,
                       "need NCCL, which does not load (\"/no/such/libnccl.so");
}

// Before 2.27.3, a thread may have only one non-blocking group in flight.
TEST_F(NcclFailureTest, AnOldNcclServesOneNodeAndIsRefusedAcrossNodes) {
  REQUIRE_SIMULATION();
  Inject("old-nccl");
  RunTrainers({2, 2}, ExpectASum);
  EXPECT_EQ(Contents("nccl-threads"), "");

  StartDaemon({.node = 1});
  std::list<Process> trainers;
  for (int rank = 0; rank < 2; ++rank) {
    trainers.emplace_back([&] {
      Cuda cuda(rank);
      Group group = Client(socket(rank)).Join(ticket(), rank, 2, {.name = "across"});
      EXPECT_THAT(
          WaitingFor(group.AllReduce(cuda.Allocate(1, 1))),
          FailsWith(GRADBUS_UNSUPPORTED, {0}, "NCCL 2.27.2 is too old for GPUs on several"));
    });
  }
  Finish(trainers);
}

TEST_F(NcclFailureTest, TheDaemonIgnoresATrainersAddressForNccl) {
  RestartDaemon({.flags = {"--always-nccl"}, .environment = {{"NCCL_COMM_ID", "127.0.0.1:1"}}});
  RunTrainers({}, ExpectASum);
}

TEST_F(GpuFailureTest, EveryGenerationOfGpuRunsWithoutTheDriversCompiler) {
  REQUIRE_SIMULATION();
  for (const char* generation : {"sm_80", "sm_90", "sm_100", "sm_120"}) Inject(generation);
  RunTrainers({}, ExpectASum);
}

TEST_F(NcclFailureTest, TheCommunicatorStaysWarmWhenATrainerIsKilled) {
  RestartDaemon({.flags = {"--always-nccl"}});
  const Job job = {3, std::min(GpuCount(), 3)};
  auto trainers = StartStalled(FailsWith(GRADBUS_RANK_LOST, {2}, "died"), job);
  trainers.back().Kill();
  Finish(trainers);
  RunTrainers(job, ExpectASum);
  EXPECT_EQ(CommunicatorsMade(), 1);
}

TEST_F(NcclFailureTest, ACollectiveOutlivesItsJobAndWritesNothingOfIts) {
  REQUIRE_SIMULATION();
  const Milestone injected;
  auto trainers = StartTrainers({2, 2}, [&](Trainer& me) {
    if (me.rank() == 0) {
      Inject("hold-nccl");
      injected.Reach();
    }
    injected.Await();
    ExpectStreamReleasedWith(me, waiting, FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
  });
  AwaitReached("hold-nccl");
  trainers.back().Kill();
  Finish(trainers);
  auto next = StartTrainers({2, 2}, ExpectASum);
  // Meanwhile the same GPUs still serve ranks that need no NCCL.
  RunTrainers({.name = "fused"}, ExpectASum);
  Withdraw("hold-nccl");
  Finish(next);
  EXPECT_EQ(CommunicatorsMade(), 1);
}

}  // namespace
}  // namespace gradbus::test
