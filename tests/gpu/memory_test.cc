// How GPU memory is shared with the daemon, and let go.
#include <cstdlib>
#include <deque>
#include <random>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// Large enough to stand out from whatever else the driver allocates.
constexpr size_t kLarge = size_t{256} << 20;

// The daemon hears of every cause of staging.
constexpr const char* kStaged = "some GPU memory is staged";

class MemoryTest : public GpuTest {
 protected:
  // Reduces memory that is then freed, and that comes back at the same address.
  static void ReduceReusedMemory(Trainer& me, Allocation kind, bool unshares) {
    CUdeviceptr first = 0;
    for (int round = 1; round <= 3; ++round) {
      const auto data = me.cuda.Allocate(size_t{1} << 21, round, kind);
      if (round == 1) first = AddressOf(data);
      EXPECT_EQ(AddressOf(data), first) << "the driver did not reuse the address";
      me.group.AllReduce(data, GRADBUS_SUM, me.stream).Wait();
      EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 2 * round));
      if (unshares) me.client.Unshare(&data[9]);
      me.cuda.Free(data);
    }
  }
};

TEST_F(MemoryTest, AnAddressThatIsFreedAndAllocatedAgainMeansTheNewMemory) {
  RunTrainers({}, [](Trainer& me) { ReduceReusedMemory(me, Allocation::kPlain, true); });
  EXPECT_EQ(TimesLogged(kStaged), 0);
}

TEST_F(MemoryTest, SoDoesOneWhoseOwnerBrokeItsPromiseToUnshare) {
  REQUIRE_SIMULATION();
  RunTrainers({}, [](Trainer& me) { ReduceReusedMemory(me, Allocation::kPlain, false); });
  EXPECT_THAT(Contents("undefined-behaviour"), HasSubstr("was freed while"));
  Withdraw("undefined-behaviour");
}

TEST_F(MemoryTest, MemoryThatNobodyPromisedToUnshareIsNeverOpened) {
  RunTrainers({}, [](Trainer& me) { ReduceReusedMemory(me, Allocation::kUnshared, false); });
}

TEST_F(MemoryTest, APromiseEndsWithItsAllocation) {
  RunTrainers({}, [](Trainer& me) {
    ReduceReusedMemory(me, Allocation::kPlain, true);
    ReduceReusedMemory(me, Allocation::kUnshared, false);
    EXPECT_THAT([&] { me.client.Share(&me); },
                FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "is not GPU memory"));
  });
}

TEST_F(MemoryTest, UnsharingHoldsForEveryClientAndUntilTheMemoryIsSharedAgain) {
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    Group of_another_client = Join(0, 1, {.name = "other"});
    for (const bool all : {false, true}) {
      const auto data = me.cuda.Allocate(10, 1);
      of_another_client.AllReduce(data).Wait();
      me.client.Unshare(all ? nullptr : data.data());
      EXPECT_EQ(me.group.AllReduce(data).Result().sum_of_squares, 10);
      me.cuda.Free(data);
    }
  });
}

TEST_F(MemoryTest, APartThatIsMappedAnewInTheMiddleOfATensorMeansTheNewMemory) {
  for (const Allocation kind : {Allocation::kVirtual, Allocation::kFabric}) {
    // Few machines can make fabric handles.
    if (kind == Allocation::kFabric && !Simulated()) continue;
    RunTrainers({}, [kind](Trainer& me) {
      const auto data = me.cuda.Allocate(3 * kPartBytes / sizeof(int), 0, kind);
      for (int round = 1; round <= 3; ++round) {
        me.cuda.Fill(data, round);
        me.group.AllReduce(data, GRADBUS_SUM, me.stream).Wait();
        EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), 2 * round));
        me.cuda.UnmapPart(AddressOf(data) + kPartBytes);
        me.cuda.MapPart(AddressOf(data) + kPartBytes, kind);
      }
    });
  }
  EXPECT_EQ(TimesLogged(kStaged), 0);
}

TEST_F(MemoryTest, VirtualMemoryTakesNoCopyWithEitherKindOfHandle) {
  REQUIRE_SIMULATION();
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    const std::array tensors = {me.cuda.Allocate(10, 2, Allocation::kVirtual),
                                me.cuda.Allocate(10, 2, Allocation::kFabric)};
    // There is then no room for staging.
    Inject("out-of-memory");
    for (const auto data : tensors) EXPECT_EQ(me.group.AllReduce(data).Result().sum_of_squares, 40);
  });
}

TEST_F(MemoryTest, EachCauseOfStagingIsSaidOnce) {
  RunTrainers({.ranks = 1}, [&](Trainer& me) {
    RedirectErrors("errors");
    for (int round = 0; round < 3; ++round) {
      for (const Allocation kind :
           {Allocation::kUnshared, Allocation::kPool, Allocation::kPrivateVirtual}) {
        me.group.AllReduce(me.cuda.Allocate(10, 1, kind)).Wait();
      }
      const auto bytes = me.cuda.Allocate(5, uint8_t{1});
      me.group.AllReduce(std::span(reinterpret_cast<int*>(&bytes[1]), 1)).Wait();
    }
  });
  for (const char* cause : {"gradbus_share", "cudaMallocAsync", "does not export", "not aligned"}) {
    EXPECT_EQ(TimesLogged(cause), 1) << cause;
    EXPECT_THAT(Contents("errors"), HasSubstr(cause));
  }
  EXPECT_EQ(std::ranges::count(Contents("errors"), '\n'), 4);
}

TEST_F(MemoryTest, TensorsOfEveryShapeTakeNoMoreBuffersThanTheirMemoryHasParts) {
  constexpr size_t kParts = 6;
  // Two more are for the trainer's first allocation, and for an export that replaces others.
  RestartDaemon(
      {.chunk_bytes = size_t{1} << 18, .flags = {"--max-buffers", std::to_string(kParts + 2)}});
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const auto memory = me.cuda.Allocate(kParts * kPartBytes, char{1}, Allocation::kVirtual);
    for (size_t parts = 1; parts <= kParts; ++parts) {
      for (size_t first = 0; first + parts <= kParts; ++first) {
        const auto tensor =
            memory.subspan(((first + 1) * kPartBytes) - 1, ((parts - 1) * kPartBytes) + 1);
        EXPECT_EQ(me.group.AllReduce(tensor).Result().sum_of_squares, tensor.size());
      }
    }
  });
  EXPECT_EQ(TimesLogged(kStaged), 0);
}

TEST_F(MemoryTest, AnExportThatALargerOneReplacesLastsForTheOperationThatNamesBoth) {
  RunTrainers({}, [](Trainer& me) {
    const auto memory = me.cuda.Allocate(2 * kPartBytes / sizeof(int), 1, Allocation::kVirtual);
    // The input lies in the first part, and the output in both.
    const auto straddling = memory.subspan((memory.size() / 2) - 5, 10);
    me.group.AllReduce(memory.first(10), straddling).Wait();
    EXPECT_THAT(me.cuda.Read(straddling), Each(2));
  });
}

TEST_F(MemoryTest, ManyStagedOperationsInFlightKeepTheirOwnData) {
  RunTrainers({}, [](Trainer& me) {
    std::minstd_rand random(7);  // NOLINT(bugprone-random-generator-seed)
    std::deque<std::tuple<Fence, std::span<int>, int>> in_flight;
    const auto memory = me.cuda.AllocateBytes(size_t{60} << 20, Allocation::kPool);
    // Their sizes and the depth of the queue vary, so that the area wraps round and is outgrown.
    for (int i = 0; i < 60 || !in_flight.empty(); ++i) {
      if (i < 60) {
        const std::span data(reinterpret_cast<int*>(&memory[i << 20]), 1 + (random() % 200'000));
        me.cuda.Fill(data, i);
        in_flight.emplace_back(me.group.AllReduce(data, GRADBUS_SUM, me.stream), data, 2 * i);
      }
      if (i < 60 && in_flight.size() <= 2 + (random() % 6)) continue;
      const auto [fence, data, sum] = in_flight.front();
      in_flight.pop_front();
      i % 2 == 0 ? fence.Wait() : fence.WaitOn(me.stream);
      me.cuda.Synchronize(me.stream);
      EXPECT_TRUE(me.cuda.Read(data) == std::vector(data.size(), sum)) << "sum " << sum;
    }
  });
}

TEST_F(MemoryTest, StagingForCollectivesInFlightIsBounded) {
  // A real driver may hold up the first allocation for staging while the stream is paused.
  REQUIRE_SIMULATION();
  RestartDaemon({.chunk_bytes = size_t{1} << 18});
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    constexpr size_t kCount = kLarge / sizeof(double);
    const auto ones = me.cuda.Allocate(kCount, 1.0, Allocation::kPool);
    const auto twos = me.cuda.Allocate(kCount, 2.0, Allocation::kPool);
    const auto output = me.cuda.Allocate(kCount, 0.0);
    me.cuda.Pause(me.stream);
    const Fence first = me.group.AllReduce(ones, output, GRADBUS_SUM, me.stream);
    const size_t before = me.cuda.FreeBytes();
    const Fence second = me.group.AllReduce(twos, output, GRADBUS_SUM, me.stream);
    EXPECT_GT(me.cuda.FreeBytes() + (kLarge / 2), before);
    me.cuda.Resume();
    EXPECT_EQ(first.Result().sum_of_squares, kCount);
    EXPECT_EQ(second.Result().sum_of_squares, 4 * kCount);
  });
}

TEST_F(MemoryTest, TheDaemonLetsGoOfMemoryThatIsFreed) {
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    const auto reduce = [&](std::span<std::byte> memory, size_t offset) {
      me.group.Broadcast(std::span(reinterpret_cast<char*>(&memory[offset]), 10), 0).Wait();
    };
    reduce(me.cuda.AllocateBytes(10, Allocation::kPool), 0);
    const size_t before = me.cuda.FreeBytes();
    const auto returned = [&] { return me.cuda.FreeBytes() + (kLarge / 2) > before; };
    for (const Allocation kind : {Allocation::kPlain, Allocation::kUnshared}) {
      const auto memory = me.cuda.AllocateBytes(kLarge, kind);
      reduce(memory, 0);
      EXPECT_FALSE(returned());
      if (kind == Allocation::kPlain) me.client.Unshare(nullptr);
      me.cuda.Free(memory);
      EXPECT_TRUE(returned());
    }
    // Without a word, virtual memory takes a moment.
    const auto memory = me.cuda.AllocateBytes(kLarge, Allocation::kVirtual);
    for (size_t offset = 0; offset < kLarge; offset += kPartBytes) reduce(memory, offset);
    EXPECT_FALSE(returned());
    for (size_t offset = 0; offset < kLarge; offset += kPartBytes) {
      me.cuda.UnmapPart(AddressOf(memory) + offset);
    }
    EXPECT_TRUE(Eventually(returned));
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
    for (const Allocation kind : {Allocation::kPlain, Allocation::kFabric}) {
      const auto data = me.cuda.Allocate(10, 1, kind);
      me.group.AllReduce(data).Wait();
      EXPECT_THAT(me.cuda.Read(data), Each(2));
    }
  });
  EXPECT_EQ(TimesLogged("because gradbusd cannot open memory on GPU-"), 2);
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
  for (const Allocation kind : {Allocation::kPlain, Allocation::kVirtual, Allocation::kUnshared}) {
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
