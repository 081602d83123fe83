// How GPU memory is shared with the daemon, and let go.
#include <cstdlib>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

// Large enough to stand out from whatever else the driver allocates.
constexpr size_t kLarge = size_t{256} << 20;

// A staged operation holds its stream until it is done. Rank 0 looks while rank 1 stays away.
void ExpectNoCopy(Trainer& me, std::span<int> data, const Milestone& looked, int round = 1) {
  if (me.rank() == 1) looked.Await(round);
  const Fence fence = me.group.AllReduce(data, GRADBUS_SUM, me.stream);
  if (me.rank() == 0) {
    EXPECT_TRUE(Eventually([&] { return me.cuda.IsIdle(me.stream); }));
    looked.Reach();
  }
  fence.Wait();
}

TEST_F(GpuTest, AnAddressThatIsFreedAndAllocatedAgainMeansTheNewMemory) {
  const Milestone looked;
  RunTrainers({}, [&](Trainer& me) {
    CUdeviceptr first = 0;
    for (int round = 1; round <= 4; ++round) {
      const auto data = me.cuda.Allocate(size_t{1} << 21, round);
      if (round == 1) first = AddressOf(data);
      EXPECT_EQ(AddressOf(data), first) << "the driver did not reuse the address";
      ExpectNoCopy(me, data, looked, round);
      EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 2 * round));
      // With a word to the daemon, and without.
      if (round % 2 == 0) me.client.Unshare(&data[9]);
      me.cuda.Check(me.cuda.cuMemFree(AddressOf(data)));
    }
  });
}

TEST_F(GpuTest, APartThatIsMappedAnewInTheMiddleOfATensorMeansTheNewMemory) {
  const Milestone looked;
  RunTrainers({}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(3 * kPartBytes / sizeof(int), 0, Allocation::kVirtual);
    for (int round = 1; round <= 3; ++round) {
      me.cuda.Fill(data, round);
      ExpectNoCopy(me, data, looked, round);
      EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 2 * round));
      me.cuda.UnmapPart(AddressOf(data) + kPartBytes);
      me.cuda.MapPart(AddressOf(data) + kPartBytes);
    }
  });
}

TEST_F(GpuTest, TheDaemonLetsGoOfMemoryThatIsFreed) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const size_t before = me.cuda.FreeBytes();
    const auto returned = [&] { return me.cuda.FreeBytes() + (kLarge / 2) > before; };
    for (const bool told : {true, false}) {
      const auto memory = me.cuda.AllocateBytes(kLarge, Allocation::kPlain);
      me.group.Broadcast(std::span(reinterpret_cast<char*>(memory.data()), 10), 0).Wait();
      EXPECT_FALSE(returned());
      if (told) me.client.Unshare(nullptr);
      me.cuda.Check(me.cuda.cuMemFree(AddressOf(memory)));
      EXPECT_TRUE(told ? returned() : Eventually(returned));
    }
  });
}

TEST_F(GpuTest, TheDaemonLetsGoOfADeadTrainersMemory) {
  const Milestone measured;
  const Milestone shared;
  const Milestone seen;
  auto observer = StartTrainers({.ranks = 1, .name = "observer"}, [&](Trainer& me) {
    const size_t before = me.cuda.FreeBytes();
    const auto returned = [&] { return me.cuda.FreeBytes() + (kLarge / 2) > before; };
    measured.Reach();
    shared.Await();
    EXPECT_FALSE(returned());
    seen.Reach();
    EXPECT_TRUE(Eventually(returned));
  });
  measured.Await();
  auto victim = StartTrainers({.ranks = 1}, [&](Trainer& me) {
    for (const Allocation kind : {Allocation::kPlain, Allocation::kVirtual}) {
      const auto memory = me.cuda.AllocateBytes(kLarge, kind);
      for (size_t offset = 0; offset < kLarge; offset += kPartBytes) {
        me.group.Broadcast(std::span(reinterpret_cast<char*>(&memory[offset]), 10), 0).Wait();
      }
    }
    shared.Reach();
    Linger();
  });
  seen.Await();
  victim.front().Kill();
  Finish(observer);
}

TEST_F(GpuTest, MemoryThatTheDaemonCannotOpenIsStaged) {
  REQUIRE_SIMULATION();
  Inject("refuse-handles");
  RunTrainers({}, [](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 1);
    me.group.AllReduce(data).Wait();
    EXPECT_THAT(me.cuda.Read(data), Each(2));
  });
  AwaitReached("refuse-handles");
}

TEST_F(GpuTest, NoRoomForStagingRefusesOnlyThatCall) {
  REQUIRE_SIMULATION();
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    const auto data = me.cuda.Allocate(10, 2, Allocation::kPool);
    Inject("out-of-memory");
    EXPECT_THAT([&] { me.group.AllReduce(data); },
                FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {0}, "of GPU memory for staging"));
    EXPECT_EQ(me.group.AllReduce(data).Result().sum_of_squares, 40);
  });
}

TEST_F(GpuTest, ATensorPastItsAllocationReachesNoKernel) {
  for (const Allocation kind : {Allocation::kPlain, Allocation::kVirtual}) {
    RunTrainers({}, [&](Trainer& me) {
      const size_t count = kPartBytes / sizeof(int);
      const auto data = me.cuda.Allocate((2 - me.rank()) * count, 1, kind);
      EXPECT_THAT([&] { me.group.AllReduce(std::span(data.data(), count + 1)).Wait(); },
                  FailsWith(GRADBUS_OUT_OF_RANGE, {1}, "the input of tensor 0 is out of range"));
      EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 1));
    });
  }
}

TEST_F(GpuTest, HostAndGpuMemoryDoNotMix) {
  RunTrainers({}, [](Trainer& me) {
    const auto device = me.cuda.Allocate(10, 1);
    std::vector<int> host(10);
    const auto refused =
        FailsWith(GRADBUS_INVALID_ARGUMENT, {me.rank()}, "mixes host memory and GPU");
    EXPECT_THAT([&] { me.group.AllReduce(device, host); }, refused);
    EXPECT_THAT([&] { me.group.AllReduce(host, device); }, refused);
    EXPECT_THAT([&] { me.group.AllReduce(device.first(5), device.subspan(2, 5)); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {me.rank()}, "overlap by 12 bytes"));
    EXPECT_THAT([&] { me.group.AllReduce(me.rank() == 0 ? device : std::span(host)).Wait(); },
                FailsWith(GRADBUS_MISMATCH, {0, 1},
                          "rank 0 passed GPU memory but rank 1 passed host memory"));
  });
}

TEST_F(GpuTest, GpusAreKnownByUuidWhateverTheirNumbers) {
  REQUIRE_GPUS(2);
  RestartDaemon({.environment = {{"CUDA_VISIBLE_DEVICES", "1"}}});
  const auto on = [&](const char* visible, const std::function<void(Cuda&, Group&)>& body) {
    return Process([&] {
             setenv("CUDA_VISIBLE_DEVICES", visible, 1);  // NOLINT(concurrency-mt-unsafe)
             Cuda cuda(1);
             Group group = Join(0, 1);
             body(cuda, group);
           })
        .Join();
  };
  EXPECT_EQ(on("0,1",
               [](Cuda& cuda, Group& group) {
                 EXPECT_EQ(group.AllReduce(cuda.Allocate(4, 3)).Result().sum_of_squares, 36);
               }),
            0);
  EXPECT_EQ(on("1,0",
               [](Cuda& cuda, Group& group) {
                 EXPECT_THAT([&] { group.AllReduce(cuda.Allocate(4, 3)); },
                             FailsWith(GRADBUS_UNSUPPORTED, {0},
                                       "gradbusd cannot see " + format_as(cuda.context().uuid)));
               }),
            0);
}

TEST_F(GpuTest, ADaemonWithoutAGpuSaysSoAndServesHostMemory) {
  RestartDaemon({.environment = {{"CUDA_VISIBLE_DEVICES", ""}}});
  Process trainer([&] {
    Cuda cuda;
    Group group = Join(0, 1);
    EXPECT_THAT(
        [&] { group.AllReduce(cuda.Allocate(4, 3)); },
        FailsWith(GRADBUS_UNSUPPORTED, {0}, "gradbusd cannot use GPU memory: the CUDA driver"));
    std::vector<int> host = {3};
    EXPECT_EQ(group.AllReduce(host).Result().sum_of_squares, 9);
  });
  EXPECT_EQ(trainer.Join(), 0);
}

}  // namespace
}  // namespace gradbus::test
