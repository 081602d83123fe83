// What shared hardware queues, and driver calls that wait for the device, could bring to a halt.
#include <future>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;
using testing::HasSubstr;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// A deadlock then ends as a missed deadline.
constexpr auto kDeadline = 20s;

Fence Message(Group& group, int sender, std::span<int> data, CUstream stream) {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.input = tensor.output = data.data();
  tensor.count = tensor.chunk = data.size();
  tensor.source = sender;
  tensor.first_rank = 1 - sender;
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = GRADBUS_SCATTER;
  op.input_type = GRADBUS_INT32;
  op.tensors = &tensor;
  op.tensor_count = 1;
  op.stream = stream;
  return group.Submit(op);
}

class OneQueueTest : public GpuTest, public testing::WithParamInterface<Allocation> {};

TEST_P(OneQueueTest, BothRanksMaySendFirstOrReceiveFirst) {
  RunTrainers({.one_hardware_queue = true}, [this](Trainer& me) {
    // One for each sender, as under PyTorch.
    std::vector<Group> groups;
    for (const char* name : {"from 0", "from 1"}) {
      groups.push_back(
          me.client.Join(ticket(), me.rank(), 2, {.name = name, .timeout = kDeadline}));
    }
    for (const int first_sender : {me.rank(), 1 - me.rank()}) {
      std::vector<std::span<int>> tensors;
      tensors.reserve(6);
      for (int i = 0; i < 6; ++i) {
        tensors.push_back(me.cuda.Allocate(200'000, (10 * me.rank()) + (i % 3), GetParam()));
      }
      const auto sender_of = [&](int i) { return i < 3 ? first_sender : 1 - first_sender; };
      std::vector<Fence> fences;
      for (int i = 0; i < 6; ++i) {
        fences.push_back(Message(groups[sender_of(i)], sender_of(i), tensors[i], me.stream));
        // As a kernel's first launch does, or a free.
        me.cuda.Check(me.cuda.driver().cuCtxSynchronize());
      }
      for (const Fence& fence : fences) fence.WaitOn(me.stream);
      me.cuda.Synchronize(me.stream);
      for (int i = 0; i < 6; ++i) {
        EXPECT_THAT(me.cuda.Read(tensors[i]), Each((10 * sender_of(i)) + (i % 3)));
      }
    }
  });
}

TEST_P(OneQueueTest, GroupsMaySubmitAndWaitInDifferentOrders) {
  RunTrainers({.one_hardware_queue = true}, [this](Trainer& me) {
    std::vector<std::tuple<Group, CUstream, std::span<int>>> tracks;
    for (const char* name : {"a", "b", "c"}) {
      tracks.emplace_back(
          me.client.Join(ticket(), me.rank(), 2, {.name = name, .timeout = kDeadline}),
          me.cuda.NewStream(), me.cuda.Allocate(1000, 1, GetParam()));
    }
    if (me.rank() == 1) std::ranges::reverse(tracks);
    std::vector<Fence> fences;
    for (auto& [group, stream, data] : tracks) {
      fences.push_back(group.AllReduce(data.first(500), GRADBUS_SUM, stream));
      fences.push_back(group.AllReduce(data.last(500), GRADBUS_SUM, stream));
    }
    for (const Fence& fence : fences) fence.WaitOn(me.stream);
    me.cuda.Synchronize(me.stream);
    for (const auto& [group, stream, data] : tracks) EXPECT_THAT(me.cuda.Read(data), Each(2));
  });
}

TEST_P(OneQueueTest, OperationsThatDependOnEachOtherHoldUpNoOtherGroup) {
  RunTrainers({.timeout = kDeadline, .one_hardware_queue = true}, [this](Trainer& me) {
    Group other = me.client.Join(ticket(), me.rank(), 2, {.name = "other", .timeout = kDeadline});
    const auto chained = me.cuda.Allocate(1000, 1, GetParam());
    const auto single = me.cuda.Allocate(1000, 1, GetParam());
    const auto reduce_single = [&] {
      other.AllReduce(single, GRADBUS_SUM, me.stream).WaitOn(me.stream);
      me.cuda.Synchronize(me.stream);
    };
    if (me.rank() == 1) reduce_single();
    me.group.AllReduce(chained, GRADBUS_SUM, me.stream);
    const Fence last = me.group.AllReduce(chained, GRADBUS_SUM, me.stream);
    if (me.rank() == 0) reduce_single();
    last.Wait();
    EXPECT_THAT(me.cuda.Read(chained), Each(4));
    EXPECT_THAT(me.cuda.Read(single), Each(2));
  });
}

TEST_P(OneQueueTest, CudaIsToldWhichStreamsAWaitDependsOn) {
  REQUIRE_SIMULATION();
  RunTrainers({.ranks = 1, .timeout = kDeadline, .one_hardware_queue = true}, [&](Trainer& me) {
    const auto earlier = me.cuda.Allocate(10, 1, GetParam());
    const auto later = me.cuda.Allocate(10, 1);
    CUstream second = me.cuda.NewStream();
    CUstream waiter = me.cuda.NewStream();
    Inject("reorder-streams");
    me.cuda.Pause(me.stream);
    me.group.AllReduce(earlier, GRADBUS_SUM, me.stream);
    const Fence fence = me.group.AllReduce(later, GRADBUS_SUM, second);
    fence.WaitOn(waiter);
    me.cuda.Resume();
    me.cuda.Synchronize(waiter);
    EXPECT_EQ(fence.Result().sum_of_squares, 10);
  });
}

INSTANTIATE_TEST_SUITE_P(Memory, OneQueueTest,
                         testing::Values(Allocation::kPlain, Allocation::kPool),
                         [](const auto& test) { return test.index == 0 ? "Mapped" : "Staged"; });

class DriverCallTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    REQUIRE_SIMULATION();
    Inject("no-peer-access");
  }

  // Runs a job on two GPUs whose collective gets stuck, and kills it. Its memory is then being
  // unmapped, which waits for the collective.
  void LeaveACollectiveBehind(const std::string& fault) const {
    const Milestone ready;
    const Milestone injected;
    const auto trainers = StartTrainers({2, 2}, [&](Trainer& me) {
      const auto data = me.cuda.Allocate(10, 1.0F);
      ready.Reach();
      injected.Await();
      me.group.AllReduce(data);
      Linger();
    });
    ready.Await(2);
    Inject(fault);
    injected.Reach();
    AwaitReached(fault);
  }

  // The call that `fault` holds never returns, in a job of one rank.
  void ExpectTheDaemonToEnd(const std::string& fault, const std::string& action) {
    RestartDaemon({.flags = {"--gpu-timeout", "2"}});
    RunTrainers({.ranks = 1}, [&](Trainer& me) {
      Inject(fault);
      EXPECT_THAT(
          [&] { me.group.AllReduce(me.cuda.Allocate(10, 1)).Wait(); },
          testing::Throws<Exception>(testing::Property(&Exception::status, GRADBUS_DAEMON_LOST)));
    });
    EXPECT_EQ(daemon().Join(), 1);
    EXPECT_THAT(
        DaemonLog(),
        HasSubstr("exiting: a call into CUDA or NCCL has not returned for 2 s, while " + action));
  }

  static void ExpectTwice(Trainer& me, auto value) {
    const auto data = me.cuda.Allocate(10, value);
    me.group.AllReduce(data).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(2 * value));
  }
};

TEST_F(DriverCallTest, AnAbortGoesAheadOfAnUnmapThatWaitsForTheSameCollective) {
  RestartDaemon({.flags = {"--gpu-timeout", "3"}});
  LeaveACollectiveBehind("nccl-hang");
  RunTrainers({2, 2}, [](Trainer& me) { ExpectTwice(me, 1); });
  EXPECT_EQ(CommunicatorsMade(), 2);
}

TEST_F(DriverCallTest, NeitherAnImportNorAKernelsFirstLaunchWaitsForAnotherJobsCollective) {
  LeaveACollectiveBehind("hold-nccl");
  RunTrainers({.name = "fused"}, [](Trainer& me) {
    ExpectTwice(me, int16_t{1});
    ExpectTwice(me, 1.0);
  });
  Withdraw("hold-nccl");
}

TEST_F(DriverCallTest, AnImportThatNeverReturnsEndsTheDaemon) {
  ExpectTheDaemonToEnd("hold-import-call", "opening memory on GPU-a0");
}

TEST_F(DriverCallTest, ALaunchThatNeverReturnsEndsTheDaemon) {
  ExpectTheDaemonToEnd("hold-launch-call", "launching or polling an operation");
}

TEST_F(DriverCallTest, ASlowImportIsNoLostDaemonAndHoldsUpNoAbort) {
  Process trainer([&] {
    constexpr auto kSilence = 1s;
    const Client client(socket(), kSilence);
    Cuda cuda;
    Group importing = client.Join(ticket(), 0, 1, {.name = "importing"});
    Group other = client.Join(ticket(), 0, 1, {.name = "other"});
    const auto data = cuda.Allocate(4, 3, Allocation::kVirtual);
    Inject("hold-import-call");
    auto sum = std::async(std::launch::async,
                          [&] { return importing.AllReduce(data).Result().sum_of_squares; });
    AwaitReached("hold-import-call");
    other.Abort("enough");
    EXPECT_EQ(sum.wait_for(2 * kSilence), std::future_status::timeout);
    Withdraw("hold-import-call");
    EXPECT_EQ(sum.get(), 36);
  });
  EXPECT_EQ(trainer.Join(), 0);
}

}  // namespace
}  // namespace gradbus::test
