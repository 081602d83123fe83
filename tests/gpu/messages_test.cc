// Sends and receives of GPU memory, on one GPU, across GPUs and across nodes.
#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

class GpuMessagesTest : public GpuTest {
 protected:
  // Both ranks first receive and then send, with the tags in opposite orders.
  void Exchange(const Job& job) const {
    RunTrainers(job, [](Trainer& me) {
      const int peer = 1 - me.rank();
      for (const Allocation kind : {Allocation::kPlain, Allocation::kUnshared}) {
        std::vector<std::span<int>> received;
        std::vector<std::span<int>> sent;
        for (int tag = 0; tag < 3; ++tag) {
          received.push_back(me.cuda.Allocate(5000, -1, kind));
          sent.push_back(me.cuda.Allocate(5000, (10 * me.rank()) + tag, kind));
        }
        const auto seen = me.cuda.Allocate(5000, -1);
        std::vector<Fence> fences;
        me.cuda.Pause(me.stream);
        for (const int tag : {0, 1, 2})
          fences.push_back(me.group.Receive(received[tag], peer, tag, me.stream));
        for (const int tag : {2, 1, 0})
          fences.push_back(me.group.Send(sent[tag], peer, tag, me.stream));
        fences[0].WaitOn(me.stream);
        me.cuda.Copy(seen, received[0], me.stream);
        EXPECT_FALSE(fences[0].Test());
        me.cuda.Resume();
        for (const Fence& fence : fences) fence.Wait();
        me.cuda.Synchronize(me.stream);
        EXPECT_THAT(me.cuda.Read(seen), Each(10 * peer));
        for (int tag = 0; tag < 3; ++tag)
          EXPECT_THAT(me.cuda.Read(received[tag]), Each((10 * peer) + tag));
      }
    });
  }
};

TEST_F(GpuMessagesTest, ArriveOnOneGpu) { Exchange({.one_hardware_queue = true}); }

TEST_F(GpuMessagesTest, ArriveAcrossGpus) {
  REQUIRE_GPUS(2);
  Exchange({.gpus = 2});
}

TEST_F(GpuMessagesTest, ArriveAcrossNodes) {
  StartDaemon({.node = 1});
  Exchange({.nodes = 2});
}

TEST_F(GpuMessagesTest, HostMemoryDoesNotMatchGpuMemory) {
  RunTrainers({}, [](Trainer& me) {
    std::vector<int> host(4, 1);
    EXPECT_THAT(WaitingFor(me.rank() == 0 ? me.group.Send(host, 1)
                                          : me.group.Receive(me.cuda.Allocate(4, 1), 0)),
                FailsWith(GRADBUS_MISMATCH, {0, 1}, "the receiver passed GPU memory"));
  });
}

TEST_F(GpuMessagesTest, ALostSenderEndsTheProcessOfAStreamThatWaitsUnlessItRecovers) {
  for (const bool recovers : {false, true}) {
    const Milestone waiting;
    std::list<Process> trainers = StartTrainers({.name = recovers ? "a" : "b"}, [&](Trainer& me) {
      if (me.rank() == 1) Linger();
      if (recovers) gradbus_enable_recovery();
      const auto data = me.cuda.Allocate(4, 1, Allocation::kUnshared);
      const Fence fence = me.group.Receive(data, 1, 0, me.stream);
      fence.WaitOn(me.stream);
      waiting.Reach();
      me.cuda.Synchronize(me.stream);
      EXPECT_THAT(WaitingFor(fence), FailsWith(GRADBUS_RANK_LOST, {1}, "died"));
      EXPECT_THAT(me.cuda.Read(data), Each(1));
    });
    waiting.Await();
    trainers.back().Kill();
    EXPECT_EQ(trainers.front().Join(), recovers ? 0 : GRADBUS_EXIT_STREAM_FAILED);
  }
}

}  // namespace
}  // namespace gradbus::test
