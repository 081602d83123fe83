// What the daemon makes eight GPUs do, as the simulated driver counts it.
#include <map>
#include <numeric>
#include <sstream>

#include "tests/gpu/fixture.h"
#include "tests/support/random_ops.h"

namespace gradbus::test {
namespace {

using testing::Each;
using testing::IsEmpty;

constexpr int kGpuCount = 8;
constexpr uint64_t kChunk = 8192;  // Elements of four bytes.
constexpr uint64_t kBytesOfChunk = 4 * kChunk;
constexpr uint64_t kBatchMicroseconds = 10'000;

class GpuActivityTest : public GpuTest {
 protected:
  using Links = std::map<std::pair<int, int>, uint64_t>;

  void SetUp() override {
    GpuTest::SetUp();
    REQUIRE_SIMULATION();
  }

  // Every rank calls it once its memory is allocated. Only what follows is recorded.
  void StartRecording(Trainer& me) const {
    me.group.Barrier().Wait();
    Inject("record");
    me.group.Barrier().Wait();
  }

  // Returns the amounts in the daemons' lines of one kind, by their GPUs.
  std::map<std::pair<int, int>, std::vector<uint64_t>> Recorded(const std::string& kind,
                                                                int nodes = 1) {
    std::map<std::pair<int, int>, std::vector<uint64_t>> found;
    std::istringstream lines(Contents("activity"));
    std::string what;
    std::pair<int, int> gpus;
    uint64_t amount = 0;
    for (pid_t pid = 0; lines >> pid >> what >> gpus.first >> gpus.second >> amount;) {
      for (int node = 0; node < nodes; ++node) {
        if (pid == daemon(node).pid() && what == kind) found[gpus].push_back(amount);
      }
    }
    return found;
  }

  Links Bytes(const std::string& kind, int nodes = 1) {
    Links bytes;
    for (const auto& [gpus, amounts] : Recorded(kind, nodes))
      bytes[gpus] = std::reduce(amounts.begin(), amounts.end());
    return bytes;
  }

  // Returns what `bytes` says for each ordered pair of GPUs, without the zeros.
  static Links ForEachLink(const std::function<uint64_t(int from, int to)>& bytes) {
    Links links;
    for (int pair = 0; pair < kGpuCount * kGpuCount; ++pair) {
      const auto [from, to] = std::div(pair, kGpuCount);
      if (const uint64_t amount = bytes(from, to)) links[{from, to}] = amount;
    }
    return links;
  }

  void ExpectNothingWaits() {
    for (const char* kind : {"wait", "nccl", "pointer"})
      EXPECT_THAT(Recorded(kind), IsEmpty()) << kind;
  }

  void ExpectOnlyCopies(const Links& expected) {
    EXPECT_EQ(Bytes("copy"), expected);
    EXPECT_THAT(Recorded("kernel"), IsEmpty());
    ExpectNothingWaits();
  }

  // Returns the shortest time between two batches on one GPU.
  uint64_t ShortestGap() {
    uint64_t shortest = UINT64_MAX;
    for (const auto& [gpus, times] : Recorded("batch")) {
      for (size_t i = 1; i < times.size(); ++i)
        shortest = std::min(shortest, times[i] - times[i - 1]);
    }
    return shortest;
  }

  // Runs a chain of operations on one GPU, each of which needs a batch of its own.
  void RunChain(const std::function<void(Trainer&, gradbus_fence)>& finish) {
    RunTrainers({}, [&](Trainer& me) {
      const auto data = me.cuda.Allocate(1, 1);
      StartRecording(me);
      gradbus_fence last = 0;
      for (int i = 0; i < 30; ++i)
        api::Check(gradbus_all_reduce(me.group.get(), data.data(), data.data(), 1, GRADBUS_INT32,
                                      GRADBUS_SUM, &last));
      finish(me, last);
      ASSERT_TRUE(Eventually([&] { return Fence(me.group.get(), last).Test(); }));
      EXPECT_THAT(me.cuda.Read(data), Each(1 << 30));
    });
    EXPECT_EQ(Recorded("batch").begin()->second.size(), 30);
  }
};

TEST_F(GpuActivityTest, AnAllGatherCopiesEachChunkOverEachLinkOnce) {
  RunTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    const auto whole = me.cuda.Allocate(kGpuCount * kChunk, me.rank(), Allocation::kVirtual);
    StartRecording(me);
    me.group.AllGather(whole.subspan(me.rank() * kChunk, kChunk), whole).Wait();
    for (int i = 0; const int value : me.cuda.Read(whole)) ASSERT_EQ(value, i++ / kChunk);
  });
  ExpectOnlyCopies(ForEachLink([](int from, int to) { return from != to ? kBytesOfChunk : 0; }));
}

TEST_F(GpuActivityTest, ABroadcastLeavesItsRootOnceAndReachesEachGpuOnce) {
  constexpr int kRoot = 3;
  RunTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate((kGpuCount - 1) * kChunk, me.rank());
    StartRecording(me);
    me.group.Broadcast(data, kRoot).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(kRoot));
  });
  ExpectOnlyCopies(
      ForEachLink([](int from, int to) { return from != to && to != kRoot ? kBytesOfChunk : 0; }));
}

TEST_F(GpuActivityTest, AnAllToAllAndMessagesCopyEachPartOnce) {
  RunTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    const auto input = me.cuda.Allocate(kGpuCount * kChunk, me.rank());
    const auto output = me.cuda.Allocate(kGpuCount * kChunk, -1);
    std::vector<gradbus_tensor> tensors(kGpuCount, GRADBUS_TENSOR_INIT);
    for (int source = 0; source < kGpuCount; ++source) {
      tensors[source].input = source == me.rank() ? input.data() : nullptr;
      tensors[source].output = &output[source * kChunk];
      tensors[source].count = input.size();
      tensors[source].source = source;
    }
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_SCATTER;
    op.input_type = GRADBUS_INT32;
    op.tensors = tensors.data();
    op.tensor_count = tensors.size();
    StartRecording(me);
    me.group.Submit(op).Wait();
    for (int i = 0; const int value : me.cuda.Read(output)) ASSERT_EQ(value, i++ / kChunk);

    const Fence sent = me.group.Send(input.first(kChunk), me.rank() ^ 1);
    me.group.Receive(output.first(kChunk), me.rank() ^ 1).Wait();
    sent.Wait();
    EXPECT_THAT(me.cuda.Read(output.first(kChunk)), Each(me.rank() ^ 1));
  });
  ExpectOnlyCopies(
      ForEachLink([](int from, int to) { return (to == (from ^ 1) ? 2 : 1) * kBytesOfChunk; }));
}

TEST_F(GpuActivityTest, AResultCrossesALinkOnceHoweverManyRanksShareTheGpu) {
  RunTrainers({6, 2}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(kChunk, me.rank());
    StartRecording(me);
    me.group.Broadcast(data, 0).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(0));
  });
  ExpectOnlyCopies(
      {{{0, 0}, 2 * kBytesOfChunk}, {{0, 1}, kBytesOfChunk}, {{1, 1}, 2 * kBytesOfChunk}});
}

TEST_F(GpuActivityTest, ReductionsSendTheLeastAndGiveTheHostsBits) {
  RunTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    Random random(me.rank());
    std::vector<float> values(kGpuCount * kChunk);
    for (float& value : values) value = std::lognormal_distribution<float>(0, 4)(random) - 1;
    const auto data = me.cuda.Allocate(values.size(), 0.0F);
    const auto chunk = me.cuda.Allocate(kChunk, 0.0F, Allocation::kVirtual);
    me.cuda.Write(data, values);
    StartRecording(me);
    me.group.ReduceScatter(data, chunk, GRADBUS_AVERAGE);
    me.group.AllReduce(data, GRADBUS_AVERAGE);
    me.group.AllReduce(values, GRADBUS_AVERAGE).Wait();
    EXPECT_TRUE(me.cuda.Read(data) == values);
    EXPECT_TRUE(std::ranges::equal(me.cuda.Read(chunk),
                                   std::span(values).subspan(me.rank() * kChunk, kChunk)));
  });
  // The reduce-scatter takes one chunk, and the all-reduce two.
  EXPECT_EQ(Bytes("copy"),
            ForEachLink([](int from, int to) { return from != to ? 3 * kBytesOfChunk : 0; }));
  ExpectNothingWaits();
}

TEST_F(GpuActivityTest, NoKernelIsLaunchedBeforeItsInputsHaveArrived) {
  auto trainers = StartTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(kGpuCount * kChunk, 1);
    Inject("hold-copies");
    StartRecording(me);
    me.group.AllReduce(data).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(kGpuCount));
  });
  ASSERT_TRUE(
      Eventually([&] { return Recorded("copy").size() == size_t{kGpuCount} * (kGpuCount - 1); }));
  // The daemon has gone round its loop many times by the end of another job.
  RunTrainers({.ranks = 1, .name = "other"}, [](Trainer&) {});
  EXPECT_EQ(Recorded("kernel").size(), 1);
  Withdraw("hold-copies");
  Finish(trainers);
  EXPECT_EQ(Recorded("kernel").size(), kGpuCount);
}

TEST_F(GpuActivityTest, ASmallReductionIsOneKernelOverPeerPointers) {
  RunTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(100, 1);
    StartRecording(me);
    me.group.AllReduce(data).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(kGpuCount));
  });
  EXPECT_THAT(Recorded("kernel"),
              testing::ElementsAre(testing::Pair(testing::_, testing::SizeIs(1))));
  EXPECT_THAT(Recorded("copy"), IsEmpty());
}

TEST_F(GpuActivityTest, WhileNothingWaitsEachGpuGetsOneBatchInTenMilliseconds) {
  constexpr size_t kBuckets = 40;
  constexpr size_t kBucket = 4096;
  auto trainers = StartTrainers({kGpuCount, kGpuCount}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(kBuckets * kBucket, 1);
    StartRecording(me);
    if (me.rank() == 0) Inject("hold-kernels");
    Fence last(nullptr, 0);
    for (size_t i = 0; i < kBuckets; ++i)
      last = me.group.AllReduce(data.subspan(i * kBucket, kBucket), GRADBUS_SUM, me.stream);
    ASSERT_TRUE(Eventually([&] { return last.Test(); }));
    EXPECT_THAT(me.cuda.Read(data), Each(kGpuCount));
  });
  // That many are in flight before the first has ended.
  ASSERT_TRUE(Eventually([&] { return Recorded("kernel")[{0, 0}].size() == 32; }));
  Withdraw("hold-kernels");
  Finish(trainers);
  EXPECT_EQ(Recorded("batch").size(), kGpuCount);
  EXPECT_THAT(ShortestGap(),
              testing::AllOf(testing::Ge(kBatchMicroseconds), testing::Lt(UINT64_MAX)));
}

TEST_F(GpuActivityTest, ALazyWaitLeavesTheBatchingOn) {
  RunChain([](Trainer& me, gradbus_fence fence) {
    api::Check(gradbus_stream_wait_lazily(me.group.get(), fence, me.stream));
    me.cuda.Synchronize(me.stream);
    EXPECT_EQ(gradbus_test(me.group.get(), fence), GRADBUS_OK);
  });
  EXPECT_GE(ShortestGap(), kBatchMicroseconds);
}

TEST_F(GpuActivityTest, AStreamThatHasYetToReachItsWaitLeavesTheBatchingOn) {
  RunChain([](Trainer& me, gradbus_fence fence) {
    me.cuda.Pause(me.stream);
    api::Check(gradbus_stream_wait(me.group.get(), fence, me.stream));
    EXPECT_TRUE(Eventually([&] { return gradbus_test(me.group.get(), fence) == GRADBUS_OK; }));
    me.cuda.Resume();
  });
  EXPECT_GE(ShortestGap(), kBatchMicroseconds);
}

TEST_F(GpuActivityTest, OneWaitingThreadEndsTheBatching) {
  RunChain([](Trainer& me, gradbus_fence fence) {
    if (me.rank() == 1) api::Check(gradbus_wait(me.group.get(), fence, GRADBUS_FOREVER));
  });
  EXPECT_LT(ShortestGap(), kBatchMicroseconds);
}

TEST_F(GpuActivityTest, OneWaitingStreamEndsTheBatching) {
  RunChain([](Trainer& me, gradbus_fence fence) {
    if (me.rank() == 1) api::Check(gradbus_stream_wait(me.group.get(), fence, me.stream));
  });
  EXPECT_LT(ShortestGap(), kBatchMicroseconds);
}

TEST_F(GpuActivityTest, AFlushEndsTheBatching) {
  RunChain([](Trainer& me, gradbus_fence fence) {
    api::Check(gradbus_stream_flush(me.group.get(), fence, me.stream));
  });
  EXPECT_LT(ShortestGap(), kBatchMicroseconds);
}

TEST_F(GpuActivityTest, OperationsOverlapOnlyIfTheirMemoryDoesNot) {
  RunTrainers({2, 2}, [&](Trainer& me) {
    const auto whole = me.cuda.Allocate(4 * kChunk, 1);
    const auto part = [&](size_t index) { return whole.subspan(index * kChunk, kChunk); };
    // A copy would overtake each of these reductions, which wait for a batch.
    me.group.AllReduce(part(0), GRADBUS_SUM, me.stream);
    me.group.AllReduce(part(1), part(2), GRADBUS_SUM, me.stream);
    me.group.AllGather(part(0).first(kChunk / 2), part(1), me.stream);
    me.group.AllReduce(part(1), GRADBUS_SUM, me.stream);
    me.group.AllReduce(part(2), part(3), GRADBUS_SUM, me.stream);
    const Fence last = me.group.AllGather(part(1).last(kChunk / 2), part(3), me.stream);
    ASSERT_TRUE(Eventually([&] { return last.Test(); }));
    for (size_t index = 0; const int expected : {2, 4, 2, 4})
      EXPECT_THAT(me.cuda.Read(part(index++)), Each(expected));
  });
}

TEST_F(GpuActivityTest, TheCopyBufferBoundsTheDaemonsMemory) {
  RestartDaemon({.flags = {"--gpu-buffer-size", "2MiB"}});
  RunTrainers({4, 4}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(1 << 20, 1);
    const size_t before = me.cuda.FreeBytes();
    me.group.AllReduce(data).Wait();
    EXPECT_EQ(before - me.cuda.FreeBytes(), 2 << 20);
    EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 4));
  });
}

TEST_F(GpuActivityTest, AcrossNodesEachGpuSendsItsOwnChunkOfTheNodesSum) {
  StartDaemon({.node = 1});
  RunTrainers({.ranks = kGpuCount, .gpus = kGpuCount, .nodes = 2}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(4 * kChunk, 1.0F);
    StartRecording(me);
    me.group.AllReduce(data).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(kGpuCount));
  });
  EXPECT_EQ(Bytes("nccl", 2),
            ForEachLink([](int from, int to) { return from == to ? kBytesOfChunk : 0; }));
  EXPECT_EQ(Bytes("copy", 2), ForEachLink([](int from, int to) {
              return from != to && from / 4 == to / 4 ? 2 * kBytesOfChunk : 0;
            }));
}

TEST_F(GpuActivityTest, AnAllGatherWithinNodesNeitherCallsNcclNorQueuesBehindIt) {
  StartDaemon({.node = 1});
  RunTrainers({.ranks = 4, .gpus = 4, .nodes = 2}, [&](Trainer& me) {
    Group parameters = me.client.Join(ticket(), me.rank(), 4, {.name = "parameters"});
    const auto gradients = me.cuda.Allocate(4 * kChunk, 1.0F);
    const auto whole = me.cuda.Allocate(2 * kChunk, me.rank());
    if (me.rank() == 0) Inject("hold-nccl");
    const Fence reduced = me.group.AllReduce(gradients);
    AwaitReached("hold-nccl");
    gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
    tensor.input = &whole[me.rank() % 2 * kChunk];
    tensor.output = whole.data();
    tensor.count = whole.size();
    tensor.shard_size = 2;
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_ALL_GATHER;
    op.input_type = GRADBUS_INT32;
    op.tensors = &tensor;
    op.tensor_count = 1;
    parameters.Submit(op).Wait();
    for (int i = 0; const int value : me.cuda.Read(whole))
      ASSERT_EQ(value, (me.rank() & 2) + (i++ / kChunk));
    parameters.Barrier().Wait();
    Withdraw("hold-nccl");
    reduced.Wait();
  });
}

TEST_F(GpuActivityTest, LaterRoundsArePackedWhileOneIsInNccl) {
  StartDaemon({.node = 1});
  auto trainers = StartTrainers({.gpus = 2, .nodes = 2}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(400'000, 1.0F);
    StartRecording(me);
    if (me.rank() == 0) Inject("hold-nccl");
    me.group.AllReduce(data).Wait();
    EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 2.0F));
  });
  AwaitReached("hold-nccl");
  EXPECT_TRUE(Eventually([&] { return Recorded("kernel")[{0, 0}].size() == 3; }));
  Withdraw("hold-nccl");
  Finish(trainers);
}

}  // namespace
}  // namespace gradbus::test
