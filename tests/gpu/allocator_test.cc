// A framework's caching allocator, which frees memory without a word to gradbus.
#include <dlfcn.h>

#include <filesystem>

#include "tests/gpu/fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

// See caching_allocator.cc.
struct CachingAllocator {
  explicit CachingAllocator(const std::string& name)
      : library(dlopen(std::filesystem::absolute("tests/gpu/" + name).c_str(), RTLD_LAZY)) {}

  void* library;
  void* (*allocate)(size_t,
                    bool) = reinterpret_cast<decltype(allocate)>(dlsym(library, "AllocateBlock"));
  void (*cache)(void*) = reinterpret_cast<decltype(cache)>(dlsym(library, "CacheBlock"));
};

class AllocatorTest : public GpuTest,
                      public testing::WithParamInterface<std::tuple<const char*, bool>> {};

TEST_P(AllocatorTest, ItsRetryFindsTheMemoryThatItHasJustFreed) {
  REQUIRE_SIMULATION();
  RunTrainers({.ranks = 1}, [](Trainer& me) {
    constexpr size_t kMaxOfTheGpu = size_t{5} << 30;
    const auto& [name, expandable] = GetParam();
    const CachingAllocator allocator(name);
    // The first block is older than the hooks.
    void* block = allocator.allocate(kMaxOfTheGpu, expandable);
    Check(gradbus_watch_allocator(name, &block, 1));
    const auto sum = me.cuda.Allocate(10, 0);
    for (int round = 1; round <= 3; ++round) {
      const std::span data(static_cast<int*>(block), sum.size());
      me.cuda.Fill(data, round);
      // A framework's tensor may go as soon as a stream waits for its operation.
      me.group.AllReduce(data, sum, GRADBUS_SUM, me.stream).WaitOn(me.stream);
      allocator.cache(block);
      block = allocator.allocate(kMaxOfTheGpu, expandable);
      ASSERT_NE(block, nullptr) << "round " << round;
      EXPECT_THAT(me.cuda.Read(sum), Each(round));
    }
  });
  EXPECT_EQ(TimesLogged("is staged"), 0);
}

INSTANTIATE_TEST_SUITE_P(Libraries, AllocatorTest,
                         testing::Combine(testing::Values("libc10_cuda.so", "libbound_at_once.so"),
                                          testing::Bool()),
                         [](const auto& test) {
                           return std::string(test.index < 2 ? "Lazy" : "BoundAtOnce") +
                                  (std::get<1>(test.param) ? "Expandable" : "");
                         });

TEST_F(GpuTest, AnAllocatorGoesOnFreeingOnceTheDaemonIsLost) {
  REQUIRE_SIMULATION();
  const Milestone reduced;
  const Milestone killed;
  auto trainers = StartTrainers({.ranks = 1}, [&](Trainer& me) {
    const CachingAllocator allocator("libc10_cuda.so");
    Check(gradbus_watch_allocator("libc10_cuda.so", nullptr, 0));
    void* block = allocator.allocate(size_t{5} << 30, false);
    me.group.AllReduce(std::span(static_cast<int*>(block), 1)).Wait();
    allocator.cache(block);
    reduced.Reach();
    killed.Await();
    EXPECT_NE(allocator.allocate(size_t{5} << 30, false), nullptr);
  });
  reduced.Await();
  daemon().Kill();
  killed.Reach();
  Finish(trainers);
}

TEST_F(GpuTest, RefusesToWatchALibraryWhoseFreesItWouldMiss) {
  const auto watching = [](const char* library) {
    return [library] { Check(gradbus_watch_allocator(library, nullptr, 0)); };
  };
  EXPECT_THAT(watching("libnone.so"), FailsWith(GRADBUS_INVALID_ARGUMENT, {}, "has not loaded"));
  EXPECT_THAT(watching("libc.so.6"), FailsWith(GRADBUS_UNSUPPORTED, {}, "does not import"));
}

}  // namespace
}  // namespace gradbus::test
