// How operations are ordered on the caller's streams.
#include <poll.h>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

class StreamTest : public GpuTest, public testing::WithParamInterface<Allocation> {};

TEST_P(StreamTest, SubmittingAndWaitingFollowTheStreamAndBlockNoThread) {
  RunTrainers({}, [](Trainer& me) {
    const auto computed = me.cuda.Allocate(3000, me.rank() + 1);
    const auto gradients = me.cuda.Allocate(3000, 0, GetParam());
    const auto consumed = me.cuda.Allocate(3000, -1);
    CUstream optimizer = me.cuda.NewStream();
    me.group.AllReduce(gradients, GRADBUS_SUM, me.stream).Wait();

    me.cuda.Pause(me.stream);
    me.cuda.Copy(gradients, computed, me.stream);
    const Fence fence = me.group.AllReduce(gradients, GRADBUS_SUM, me.stream);
    fence.WaitOn(optimizer);
    me.cuda.Copy(consumed, gradients, optimizer);
    EXPECT_FALSE(fence.WaitFor(std::chrono::milliseconds(30)));
    EXPECT_FALSE(me.cuda.IsIdle(optimizer));

    me.cuda.Resume();
    me.cuda.Synchronize(optimizer);
    EXPECT_THAT(me.cuda.Read(consumed), Each(3));
    EXPECT_TRUE(fence.Test());
  });
}

TEST_P(StreamTest, EachOperationReadsWhatTheOneBeforeWroteWhateverItsStream) {
  RunTrainers({}, [](Trainer& me) {
    const auto some = me.cuda.Allocate(3000, 1, GetParam());
    const auto others = me.cuda.Allocate(3000, 0);
    const std::array streams = {me.stream, me.cuda.NewStream(), me.cuda.NewStream()};
    for (int i = 0; i < 5; ++i) {
      me.group.AllReduce(some, others, GRADBUS_SUM, streams[0]);
      me.group.AllReduce(others, GRADBUS_SUM, streams[1]);
      me.group.AllReduce(some.first(1), others.first(1), GRADBUS_MIN, streams[2]);
      me.group.AllReduce(others.subspan(1), some.subspan(1), GRADBUS_SUM, streams.at(i % 3));
    }
    me.group.Barrier().Wait();
    EXPECT_THAT(me.cuda.Read(some.subspan(1)), Each(1 << 15));
  });
}

constexpr std::array kNames = {"Plain", "Virtual", "Staged"};
INSTANTIATE_TEST_SUITE_P(Memory, StreamTest,
                         testing::Values(Allocation::kPlain, Allocation::kVirtual,
                                         Allocation::kPool),
                         [](const auto& test) { return kNames.at(test.index); });

TEST_F(GpuTest, AStreamThatIsAheadDoesNotSpeakForOneThatIsBehind) {
  RunTrainers({}, [](Trainer& me) {
    const auto computed = me.cuda.Allocate(10, 5);
    const auto late = me.cuda.Allocate(10, 0);
    const auto early = me.cuda.Allocate(10, 1);
    CUstream ahead = me.cuda.NewStream();
    me.group.AllReduce(late, GRADBUS_SUM, me.stream);
    me.group.AllReduce(early, GRADBUS_MAX, me.stream).Wait();

    me.cuda.Pause(me.stream);
    me.cuda.Copy(late, computed, me.stream);
    const Fence first = me.group.AllReduce(late, GRADBUS_SUM, me.stream);
    const Fence second = me.group.AllReduce(early, GRADBUS_SUM, ahead);
    me.cuda.Synchronize(ahead);
    EXPECT_FALSE(first.WaitFor(std::chrono::milliseconds(30)));
    me.cuda.Resume();
    second.Wait();
    EXPECT_THAT(me.cuda.Read(late), Each(10));
    EXPECT_THAT(me.cuda.Read(early), Each(2));
  });
}

TEST_F(GpuTest, AStagedOperationIsDoneOnlyOnceItsResultsAreBack) {
  REQUIRE_SIMULATION();
  const Milestone staged;
  const Milestone left;
  RunTrainers({}, [&](Trainer& me) {
    const auto data =
        me.cuda.Allocate(10, 1, me.rank() == 0 ? Allocation::kPool : Allocation::kPlain);
    if (me.rank() == 1) {
      staged.Await();
      me.group.AllReduce(data).Wait();
      me.Leave();
      return left.Reach();
    }
    Inject("hold-kernels");
    const Fence fence = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    staged.Reach();
    AwaitReached("hold-kernels");
    Inject("hold-copies");
    Withdraw("hold-kernels");
    left.Await();
    pollfd done = {.fd = fence.OpenFd(), .events = POLLIN, .revents = 0};
    EXPECT_FALSE(fence.Test());
    EXPECT_EQ(poll(&done, 1, 30), 0);
    Withdraw("hold-copies");
    EXPECT_EQ(poll(&done, 1, 60'000), 1);
    EXPECT_TRUE(fence.Test());
    EXPECT_THAT(me.cuda.Read(data), Each(2));
  });
}

// The tensors overlap, and only one of them is staged.
TEST_F(GpuTest, AMisalignedTensorKeepsItsPlaceAmongAlignedOnes) {
  RunTrainers({}, [](Trainer& me) {
    const auto bytes = me.cuda.Allocate(4001, uint8_t{1});
    const std::span words(reinterpret_cast<uint32_t*>(&bytes[1]), 1000);
    for (int i = 0; i < 3; ++i) {
      me.group.AllReduce(bytes, GRADBUS_SUM, me.stream);
      me.group.AllReduce(words, GRADBUS_SUM, me.stream);
    }
    me.group.Barrier().Wait();
    EXPECT_THAT(me.cuda.Read(bytes.subspan(1)), Each(64));
  });
}

TEST_F(GpuTest, TidyingUpAfterAGroupSpoilsNoCapture) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(kPartBytes, 1, Allocation::kPool);
    CUstream capturing = me.cuda.NewStream();
    const Fence large = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    large.WaitOn(me.stream);
    large.Wait();
    const size_t before = me.cuda.FreeBytes();
    me.cuda.Check(me.cuda.cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_GLOBAL));
    me.Leave();
    // The staging area goes last.
    EXPECT_TRUE(Eventually([&] { return me.cuda.FreeBytes() >= before + data.size_bytes(); }));
    CUgraph graph = nullptr;
    ASSERT_EQ(me.cuda.cuStreamEndCapture(capturing, &graph), CUDA_SUCCESS);
    me.cuda.Check(me.cuda.cuGraphDestroy(graph));
  });
}

TEST_F(GpuTest, RefusesAStreamThatItCannotFollow) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    me.cuda.Check(me.cuda.cuStreamBeginCapture(me.stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_THAT([&] { me.group.Send(data, 0, 0, me.stream); },
                FailsWith(GRADBUS_UNSUPPORTED, {0}, "capturing a CUDA graph"));
    CUgraph graph = nullptr;
    me.cuda.Check(me.cuda.cuStreamEndCapture(me.stream, &graph));
    me.cuda.Check(me.cuda.cuGraphDestroy(graph));

    std::vector<int> host(10);
    EXPECT_THAT([&] { me.group.AllReduce(host, GRADBUS_SUM, me.stream); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {0}, "this lies on the host"));
    EXPECT_THAT([&] { me.group.AllReduce(host).WaitOn(me.stream); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {0}, "wait for it on the host"));
    me.group.AllReduce(data.first(0), GRADBUS_SUM, me.stream).WaitOn(me.stream);
    EXPECT_EQ(me.group.AllReduce(data, GRADBUS_SUM, me.stream).Result().sum_of_squares, 10);
  });
}

TEST_F(GpuTest, RefusesTheStreamAndTheMemoryOfAnotherGpu) {
  REQUIRE_GPUS(2);
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const auto mine = me.cuda.Allocate(10, 1);
    Cuda other(1);
    EXPECT_THAT([&] { me.group.AllReduce(mine, GRADBUS_SUM, other.NewStream()); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {0}, "not of the primary context of GPU 0"));
    EXPECT_THAT([&] { me.group.AllReduce(other.Allocate(10, 1)); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {0}, "uses GPU 0, but got memory of GPU 1"));
    // The thread's current context is the other GPU's, and stays so.
    me.group.AllReduce(mine).Wait();
    EXPECT_THAT(other.Read(other.Allocate(1, 7)), Each(7));
  });
}

}  // namespace
}  // namespace gradbus::test
