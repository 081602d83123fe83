// By default, no stream gets past an operation that has failed: its process ends first.
#include <sys/mman.h>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

class StreamGateTest : public GpuTest, public testing::WithParamInterface<Allocation> {
 protected:
  ~StreamGateTest() override { munmap(passed_, kPageBytes); }

  // Has the stream wait for an all-reduce, and then do what outlasts the process.
  Fence Step(Trainer& me) const {
    RedirectErrors("errors");
    const gpu::Driver& cu = me.cuda.driver();
    CUdeviceptr word = 0;
    me.cuda.Check(cu.cuMemHostRegister(passed_, kPageBytes, CU_MEMHOSTREGISTER_DEVICEMAP));
    me.cuda.Check(cu.cuMemHostGetDevicePointer(&word, passed_, 0));
    const auto data = me.cuda.Allocate(1000, 1, GetParam());
    const Fence fence = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    fence.WaitOn(me.stream);
    me.cuda.Check(cu.cuStreamWriteValue64(me.stream, word, 1, 0));
    waiting.Reach();
    return fence;
  }

  // Rank 0 makes a step and blocks in the driver, as one that reads its loss does.
  std::list<Process> StartStepping(const Body& other, const Job& job = {}) const {
    auto trainers = StartTrainers(job, [&](Trainer& me) {
      if (me.rank() == 1) {
        waiting.Await();
        other(me);
        Linger();
      }
      Step(me);
      me.cuda.Synchronize(me.stream);
    });
    waiting.Await();
    return trainers;
  }

  void ExpectEnded(Process& trainer, const std::string& cause) const {
    EXPECT_EQ(trainer.Join(), GRADBUS_EXIT_STREAM_FAILED);
    EXPECT_FALSE(passed());
    EXPECT_THAT(Contents("errors"), AllOf(HasSubstr(cause), HasSubstr("gradbus_enable_recovery")));
  }

  bool passed() const { return *passed_ != 0; }

  const Milestone waiting;

 private:
  static constexpr size_t kPageBytes = 4096;

  std::atomic<uint64_t>* const passed_ = static_cast<std::atomic<uint64_t>*>(
      mmap(nullptr, kPageBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

TEST_P(StreamGateTest, AKilledRank) {
  auto trainers = StartStepping([](Trainer&) {});
  trainers.back().Kill();
  ExpectEnded(trainers.front(), "of group \"world\": rank 1");
}

TEST_P(StreamGateTest, ARankKilledOnAnotherNode) {
  StartDaemon({.node = 1});
  auto trainers = StartStepping([](Trainer&) {}, {.nodes = 2});
  trainers.back().Kill();
  ExpectEnded(trainers.front(), "on node \"n1\" (127.0.0.1) died");
}

TEST_P(StreamGateTest, ARankThatLeavesInGoodOrder) {
  ExpectEnded(StartStepping([](Trainer& me) { me.Leave(); }).front(), "left");
}

TEST_P(StreamGateTest, ARankThatDisagrees) {
  auto trainers = StartStepping([](Trainer& me) { me.group.AllReduce(me.cuda.Allocate(999, 1)); });
  ExpectEnded(trainers.front(), "disagree on the element count");
}

TEST_P(StreamGateTest, ARankThatNeverComes) {
  ExpectEnded(StartStepping([](Trainer&) {}, {.timeout = 2s}).front(), "did not arrive within 2 s");
}

TEST_P(StreamGateTest, AKilledDaemon) {
  auto trainers = StartStepping([](Trainer&) {});
  daemon().Kill();
  ExpectEnded(trainers.front(), "has exited or was killed");
}

TEST_P(StreamGateTest, AFrozenDaemon) {
  auto trainers = StartStepping([](Trainer&) {}, {.timeout = 4s});
  daemon().Freeze();
  ExpectEnded(trainers.front(), "has not answered");
}

TEST_P(StreamGateTest, AKernelThatFaults) {
  REQUIRE_SIMULATION();
  auto trainers = StartStepping([&](Trainer& me) {
    Inject("kernel-fault");
    me.group.AllReduce(me.cuda.Allocate(1000, 1));
  });
  ExpectEnded(trainers.front(), "CUDA_ERROR_ILLEGAL_ADDRESS");
  EXPECT_EQ(daemon().Join(), 1);
}

TEST_P(StreamGateTest, AThreadThatWaitsTooNeverGetsToCatchTheError) {
  auto trainers = StartTrainers({}, [&](Trainer& me) {
    if (me.rank() == 1) Linger();
    EXPECT_ANY_THROW(Step(me).Wait());
  });
  waiting.Await();
  trainers.back().Kill();
  ExpectEnded(trainers.front(), "rank 1");
}

TEST_P(StreamGateTest, LeavingAnOperationThatCannotFinish) {
  auto trainers = StartTrainers({}, [&](Trainer& me) {
    if (me.rank() == 1) Linger();
    Step(me);
    me.Leave();
    me.cuda.Synchronize(me.stream);
  });
  ExpectEnded(trainers.front(), "rank 0");
}

TEST_P(StreamGateTest, LeavingWaitsForAnOperationThatCan) {
  RunTrainers({}, [&](Trainer& me) {
    if (me.rank() == 1) {
      const auto data = me.cuda.Allocate(1000, 1);
      waiting.Await();
      return me.group.AllReduce(data).Wait();
    }
    Step(me);
    me.Leave();
    me.cuda.Synchronize(me.stream);
  });
  EXPECT_TRUE(passed());
}

TEST_P(StreamGateTest, AFailureThatNoStreamWaitsForIsOnlyAnError) {
  const Milestone submitted;
  auto trainers = StartTrainers({}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(1000, 1, GetParam());
    me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream);
    me.cuda.Synchronize(me.stream);
    if (me.rank() == 1) Linger();
    const Fence first = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    submitted.Reach();
    const auto lost = FailsWith(GRADBUS_RANK_LOST, {1}, "died");
    EXPECT_THAT(WaitingFor(first), lost);
    EXPECT_THAT([&] { first.WaitOn(me.stream); }, lost);
    me.cuda.Check(me.cuda.driver().cuCtxSynchronize());
    EXPECT_THAT(me.cuda.Read(data), Each(2));
  });
  submitted.Await();
  trainers.back().Kill();
  Finish(trainers);
}

INSTANTIATE_TEST_SUITE_P(Memory, StreamGateTest,
                         testing::Values(Allocation::kPlain, Allocation::kPool),
                         [](const auto& test) { return test.index == 0 ? "Mapped" : "Staged"; });

}  // namespace
}  // namespace gradbus::test
