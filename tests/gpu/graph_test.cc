// Collectives in CUDA graphs.
#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// What `body` queues on the trainer's stream, captured as PyTorch does.
class Graph {
 public:
  Graph(Trainer& me, const std::function<void()>& body) : cuda_(me.cuda), stream_(me.stream) {
    cuda_.Check(cuda_.cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    body();
    CUgraph graph = nullptr;
    cuda_.Check(cuda_.cuStreamEndCapture(stream_, &graph));
    cuda_.Check(cuda_.cuGraphInstantiateWithFlags(&executable_, graph, 0));
    cuda_.Check(cuda_.cuGraphDestroy(graph));
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { cuda_.cuGraphExecDestroy(executable_); }

  void Replay() const { ReplayOn(stream_); }
  void ReplayOn(CUstream stream) const { cuda_.Check(cuda_.cuGraphLaunch(executable_, stream)); }

 private:
  const Cuda& cuda_;
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

Graph GraphOfSum(Trainer& me, std::span<int> data) {
  return {me, [&] { me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream); }};
}

class GpuGraphTest : public GpuTest {
 protected:
  void ReplayAmongOtherOperations(const Job& job) const {
    RunTrainers(job, [](Trainer& me) {
      const auto data = me.cuda.Allocate(6000, 1, Allocation::kVirtual);
      const auto chunk = me.cuda.Allocate(3000, 0);
      const auto seen = me.cuda.Allocate(6000, 0);
      const Graph graph(me, [&] {
        me.group.ReduceScatter(data, chunk, GRADBUS_SUM, me.stream);
        me.group.AllGather(chunk, data, me.stream).WaitOn(me.stream);
        me.cuda.Copy(seen, data, me.stream);
      });
      me.group.Barrier().Wait();
      EXPECT_THAT(me.cuda.Read(data), Each(1));
      // One rank's program gets ahead of its GPU, and the other's does not.
      if (me.rank() == 0) me.cuda.Pause(me.stream);
      for (int step = 0; step < 10; ++step) {
        graph.Replay();
        me.group.AllReduce(data, GRADBUS_SUM, me.stream).WaitOn(me.stream);
      }
      if (me.rank() == 0) me.cuda.Resume();
      me.cuda.Synchronize(me.stream);
      EXPECT_THAT(me.cuda.Read(seen), Each(1 << 19));
      EXPECT_THAT(me.cuda.Read(data), Each(1 << 20));
    });
  }

  // Every trainer must be ended by its stream, after printing `text`.
  void ExpectEnded(const Job& job, const std::string& text, const Body& body) const {
    for (Process& trainer : StartTrainers(job, [&](Trainer& me) {
           RedirectErrors("errors");
           body(me);
           me.cuda.Synchronize(me.stream);
         })) {
      EXPECT_EQ(trainer.Join(), GRADBUS_EXIT_STREAM_FAILED);
    }
    EXPECT_THAT(Contents("errors"),
                testing::AllOf(HasSubstr(text), HasSubstr("a CUDA graph waits")));
  }
};

TEST_F(GpuGraphTest, ReplaysOnOneGpu) { ReplayAmongOtherOperations({.one_hardware_queue = true}); }

TEST_F(GpuGraphTest, ReplaysAcrossGpus) {
  REQUIRE_GPUS(2);
  ReplayAmongOtherOperations({.gpus = 2});
}

TEST_F(GpuGraphTest, ReplaysAcrossNodes) {
  StartDaemon({.node = 1});
  ReplayAmongOtherOperations({.nodes = 2});
}

TEST_F(GpuGraphTest, EagerOperationsAndReplaysRunInTheProgramsOrderOnAnyStreams) {
  for (const int variant : {0, 1, 2, 3}) {
    const Allocation allocation = variant % 2 == 0 ? Allocation::kPlain : Allocation::kPool;
    RunTrainers({.one_hardware_queue = variant >= 2}, [allocation](Trainer& me) {
      const auto source = me.cuda.Allocate(3000, 1, allocation);
      const auto middle = me.cuda.Allocate(6000, 0);
      const auto result = me.cuda.Allocate(3000, 0);
      const std::array streams = {me.stream, me.cuda.NewStream(), me.cuda.NewStream()};
      // Nothing waits for the eager operations, one of which precedes the capture.
      me.group.AllGather(source, middle, me.stream);
      const Graph first = GraphOfSum(me, middle);
      const Graph second(me, [&] {
        me.group.ReduceScatter(middle, result, GRADBUS_SUM, me.stream).WaitOn(me.stream);
      });
      Fence last(nullptr, 0);
      for (size_t step = 0; step < 6; ++step) {
        // The ranks differ in their streams, and each call needs the result of the one before.
        const auto stream = [&](size_t call) {
          return streams.at((step + (call * me.rank())) % 3);
        };
        first.ReplayOn(stream(0));
        second.ReplayOn(stream(1));
        me.group.AllReduce(result, source, GRADBUS_SUM, stream(2));
        last = me.group.AllGather(source, middle, stream(4));
      }
      last.Wait();
      EXPECT_THAT(me.cuda.Read(middle), Each(1 << 18));
    });
  }
}

TEST_F(GpuGraphTest, AReplayHasTheGroupsLatestTimeout) {
  auto trainers = StartTrainers({}, [&](Trainer& me) {
    RedirectErrors("errors");
    const Graph graph = GraphOfSum(me, me.cuda.Allocate(10, 1));
    graph.Replay();
    me.cuda.Synchronize(me.stream);
    if (me.rank() == 1) Linger();
    me.group.SetTimeout(std::chrono::milliseconds(250));
    graph.Replay();
    me.cuda.Synchronize(me.stream);
  });
  EXPECT_EQ(trainers.front().Join(), GRADBUS_EXIT_STREAM_FAILED);
  trainers.back().Kill();
  EXPECT_THAT(Contents("errors"), HasSubstr("within 0.25 s"));
}

TEST_F(GpuGraphTest, LeavingWaitsForTheReplaysThatAreQueued) {
  RunTrainers({}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    const Graph graph = GraphOfSum(me, data);
    for (int step = 0; step < 20; ++step) graph.Replay();
    me.Leave();
    EXPECT_THAT(me.cuda.Read(data), Each(1 << 20));
  });
}

TEST_F(GpuGraphTest, AGroupThatHasReformedCapturesAnew) {
  RunTrainers({}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    for (int generation = 0; generation < 2; ++generation) {
      const Graph graph = GraphOfSum(me, data);
      graph.Replay();
      me.cuda.Synchronize(me.stream);
      me.group.Rejoin();
    }
    EXPECT_THAT(me.cuda.Read(data), Each(4));
  });
}

TEST_F(GpuGraphTest, RanksThatReplayDifferentGraphsAreEndedAlthoughTheShapesMatch) {
  ExpectEnded({}, "replay different CUDA graphs", [](Trainer& me) {
    const std::array graphs = {GraphOfSum(me, me.cuda.Allocate(10, 1)),
                               GraphOfSum(me, me.cuda.Allocate(10, 2))};
    graphs.at(me.rank()).Replay();
  });
}

TEST_F(GpuGraphTest, AReplayAfterLeavingEndsTheProcess) {
  ExpectEnded({.ranks = 1}, "capture it again", [](Trainer& me) {
    const Graph graph = GraphOfSum(me, me.cuda.Allocate(10, 1));
    me.Leave();
    graph.Replay();
  });
}

TEST_F(GpuGraphTest, AReplayOnFreedMemoryEndsTheProcess) {
  ExpectEnded({.ranks = 1}, "freed or unshared", [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    const Graph graph = GraphOfSum(me, data);
    me.client.Unshare(data.data());
    graph.Replay();
  });
}

TEST_F(GpuGraphTest, ALostRankEndsAProcessThatReplaysEvenIfItRecovers) {
  const Milestone replaying;
  auto trainers = StartTrainers({}, [&](Trainer& me) {
    gradbus_enable_recovery();
    const Graph graph = GraphOfSum(me, me.cuda.Allocate(10, 1));
    if (me.rank() == 0) graph.Replay();
    replaying.Reach();
    if (me.rank() == 1) Linger();
    me.cuda.Synchronize(me.stream);
  });
  replaying.Await(2);
  trainers.back().Kill();
  EXPECT_EQ(trainers.front().Join(), GRADBUS_EXIT_STREAM_FAILED);
}

TEST_F(GpuGraphTest, RefusesWhatAReplayCouldNotDo) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    const auto staged = me.cuda.Allocate(10, 1, Allocation::kPool);
    Fence fence(nullptr, 0);
    const Graph graph(me, [&] {
      EXPECT_THAT([&] { me.group.AllReduce(staged, GRADBUS_SUM, me.stream); },
                  FailsWith(GRADBUS_UNSUPPORTED, {0}, "memory that would be staged"));
      fence = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
      EXPECT_FALSE(fence.Test());
      EXPECT_THAT(WaitingFor(fence),
                  FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "only a stream can wait"));
      fence.WaitOn(me.stream);
    });
    EXPECT_THAT([&] { fence.Result(); }, FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "no statistics"));
    EXPECT_THAT([&] { fence.WaitOn(me.stream); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "capture has ended"));

    me.cuda.Check(me.cuda.cuStreamBeginCapture(me.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    me.group.AllReduce(data, GRADBUS_SUM, me.stream);
    CUgraph unjoined = nullptr;
    EXPECT_EQ(me.cuda.cuStreamEndCapture(me.stream, &unjoined), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  });
}

}  // namespace
}  // namespace gradbus::test
