// GPU memory in groups that span daemons. Two of them may share one GPU.
#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

class GpuNodesTest : public GpuTest {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    StartDaemon({.node = 1});
  }
};

TEST_F(GpuNodesTest, GroupsMaySubmitInDifferentOrders) {
  RunTrainers({.nodes = 2}, [this](Trainer& me) {
    struct Track {
      Group group;
      CUstream stream;
      std::span<int> data;
    };
    std::vector<Track> tracks;
    for (const char* name : {"a", "b", "c"}) {
      tracks.push_back({me.client.Join(ticket(), me.rank(), 2, {.name = name}), me.cuda.NewStream(),
                        me.cuda.Allocate(1000, 1)});
    }
    if (me.rank() == 1) std::ranges::reverse(tracks);
    std::vector<Fence> fences;
    for (Track& track : tracks) {
      for (int i = 0; i < 20; ++i)
        fences.push_back(track.group.AllReduce(track.data, GRADBUS_SUM, track.stream));
    }
    for (const Fence& fence : fences) fence.Wait();
    for (const Track& track : tracks) EXPECT_THAT(me.cuda.Read(track.data), Each(1 << 20));
  });
}

TEST_F(GpuNodesTest, HostMemoryOnOneNodeAndGpuMemoryOnAnotherDisagree) {
  RunTrainers({.nodes = 2}, [](Trainer& me) {
    std::vector<int> host(4, 1);
    const auto data = me.rank() == 0 ? std::span(host) : me.cuda.Allocate(4, 1);
    EXPECT_THAT(WaitingFor(me.group.AllReduce(data)),
                FailsWith(GRADBUS_MISMATCH, {0, 1},
                          "rank 0 passed host memory but rank 1 passed GPU memory"));
  });
}

TEST_F(GpuNodesTest, ADaemonIsLostInTheMiddleOfACollectiveAndTheGroupReforms) {
  REQUIRE_SIMULATION();
  const Milestone joined;
  const Milestone held;
  const Milestone failed;
  std::list<Process> trainers = StartTrainers({.nodes = 2}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(1000, 1);
    joined.Reach();
    held.Await();
    EXPECT_THAT(WaitingFor(me.group.AllReduce(data, GRADBUS_SUM, me.stream)),
                me.rank() == 0 ? FailsWith(GRADBUS_RANK_LOST, {1}, "lost rank 1 on node \"n1\"")
                               : FailsWith(GRADBUS_DAEMON_LOST, {}, "was killed"));
    EXPECT_THAT(me.cuda.Read(data), Each(1));
    failed.Reach();
    me.group.Rejoin();
    me.group.AllReduce(data, GRADBUS_SUM, me.stream).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(2));
  });
  joined.Await(2);
  Inject("hold-nccl");
  held.Reach();
  AwaitReached("hold-nccl");
  daemon(1).Kill();
  failed.Await(2);
  Withdraw("hold-nccl");
  StartDaemon({.node = 1});
  Finish(trainers);
}

}  // namespace
}  // namespace gradbus::test
