#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "tests/support/node_test_fixture.h"

namespace {
std::atomic<uint64_t> allocations = 0;
}

// Counts every thread's allocations, the library's own threads included.
[[gnu::noinline]] void* operator new(size_t size) {
  ++allocations;
  return std::malloc(size);
}
[[gnu::noinline]] void* operator new(size_t size, const std::nothrow_t&) noexcept {
  return operator new(size);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace gradbus::test {
namespace {

using std::chrono::milliseconds;

bool Readable(int fd, int timeout_ms) {
  pollfd watched = {.fd = fd, .events = POLLIN, .revents = 0};
  return poll(&watched, 1, timeout_ms) == 1;
}

using FenceTest = NodeTest;

TEST_F(FenceTest, AWaitThatTimesOutLeavesTheOperationRunning) {
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<float> early = {1};
  std::vector<float> late = {2};
  const Fence fence = ranks[0].group.AllReduce(early);
  EXPECT_FALSE(fence.Test());
  EXPECT_FALSE(fence.WaitFor(milliseconds(5)));
  ranks[1].group.AllReduce(late).Wait();
  EXPECT_TRUE(Eventually([&] { return fence.Test(); }));
  EXPECT_EQ(early[0], 3);
}

TEST_F(FenceTest, ADescriptorSaysWhenTheResultIsInTheCallersMemory) {
  std::vector<Rank> ranks = JoinAll(2);
  for (const size_t count : {1, 100'000}) {
    std::vector<float> early(count, 1);
    std::vector<float> late(count, 2);
    const Fence fence = ranks[0].group.AllReduce(early);
    const int fd = fence.OpenFd();
    EXPECT_FALSE(Readable(fd, 0));
    ranks[1].group.AllReduce(late).Wait();
    ASSERT_TRUE(Readable(fd, 60'000));
    EXPECT_TRUE(fence.Test());
    EXPECT_THAT(early, testing::Each(3));
    close(fd);

    const int afterwards = fence.OpenFd();
    EXPECT_TRUE(Readable(afterwards, 60'000));
    close(afterwards);
  }
}

TEST_F(FenceTest, ADescriptorAlsoReportsFailure) {
  std::vector<Rank> ranks = JoinAll(2);
  const Fence fence = ranks[0].group.Barrier();
  const int fd = fence.OpenFd();
  daemon().Kill();
  EXPECT_TRUE(Readable(fd, 60'000));
  EXPECT_THAT([&] { fence.Test(); }, FailsWith(GRADBUS_DAEMON_LOST, {}, "exited or was killed"));
  close(fd);
}

TEST_F(FenceTest, OrdinaryMemoryIsStagedWhileItsOwnerMakesNoCall) {
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<float> absent(100'000, 1);
  std::vector<float> present(100'000, 2);
  const Fence unattended = ranks[0].group.AllReduce(absent);
  ranks[1].group.AllReduce(present).Wait();
  EXPECT_THAT(present, testing::Each(3));
  unattended.Wait();
}

TEST_F(FenceTest, SubmitAndWaitAllocateNothing) {
  const uint64_t at_start = allocations;
  std::vector<Rank> ranks = JoinAll(2);
  Buffer<float> shared = ranks[0].client.Allocate<float>(50'000);
  std::vector<float> ordinary(50'000);
  const uint64_t before = allocations;
  ASSERT_GT(before, at_start);
  for (const size_t count : {0, 10, 50'000, 10}) {
    const Fence first = ranks[0].group.AllReduce(std::span(shared).first(count));
    const Fence second = ranks[1].group.AllReduce(std::span(ordinary).first(count));
    first.Test();
    second.Wait();
    first.Result();
  }
  EXPECT_EQ(allocations, before);
}

TEST_F(FenceTest, AFullQueueRefusesAtOnceAndLosesNothing) {
  constexpr int kCapacity = 16384;
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<int> early(kCapacity, 1);
  std::vector<int> late(kCapacity, 2);
  const auto submit_all = [](Group& group, std::vector<int>& values) {
    std::vector<Fence> fences;
    fences.reserve(values.size());
    for (int& value : values) fences.push_back(group.AllReduce(std::span(&value, 1)));
    return fences;
  };
  const std::vector<Fence> fences = submit_all(ranks[0].group, early);
  const Fence first = fences.front();
  EXPECT_THAT([&] { ranks[0].group.Barrier(); },
              FailsWith(GRADBUS_RESOURCE_EXHAUSTED, {0}, "16384 unfinished operations"));
  submit_all(ranks[1].group, late).back().Wait();
  fences.back().Wait();
  EXPECT_THAT(early, testing::Each(3));

  EXPECT_EQ(first.Result().sum_of_squares, 9);
  ranks[0].group.Barrier();
  EXPECT_TRUE(first.Test());
  EXPECT_THAT([&] { first.Result(); }, FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "is older"));
}

TEST_F(FenceTest, ManyThreadsShareOneGroup) {
  std::vector<Rank> ranks = JoinAll(1);
  std::vector<std::jthread> threads;
  for (const size_t count : {1, 2, 3000, 9000}) {
    threads.emplace_back([&ranks, count] {
      for (int round = 0; round < 100; ++round) {
        Buffer<float> shared = ranks[0].client.Allocate<float>(count);
        std::vector<float> input(count, static_cast<float>(round));
        std::vector<double> output(count);
        ranks[0].group.AllReduce(input, shared);
        ranks[0].group.AllReduce(shared, output).Wait();
        ASSERT_THAT(output, testing::Each(round));
      }
    });
  }
}

}  // namespace
}  // namespace gradbus::test
