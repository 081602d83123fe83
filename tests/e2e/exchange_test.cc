// Collectives on ordinary memory, which the ranks of one node run among themselves.
#include <pmmintrin.h>
#include <sys/mman.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <future>
#include <limits>
#include <random>

#include "tests/support/node_test_fixture.h"

namespace gradbus::test {
namespace {

using testing::Each;

// Returns how many KiB of the exchanges this process has touched.
int TouchedExchange() {
  std::ifstream maps("/proc/self/smaps");
  int total = 0;
  bool exchange = false;
  for (std::string line; std::getline(maps, line);) {
    exchange |= line.find("memfd:gradbus-exchange") != std::string::npos;
    if (line.starts_with("Rss:") && std::exchange(exchange, false))
      total += std::stoi(line.substr(4));
  }
  return total;
}

class ExchangeTest : public NodeTest {
 protected:
  struct Outcome {
    std::vector<std::vector<uint32_t>> outputs;  // By rank.
    double sum_of_squares = 0;
    uint64_t nonfinite = 0;

    bool operator==(const Outcome&) const = default;
  };

  // Runs a list of three tensors. The ranks from `first_ordinary` on use ordinary memory.
  static Outcome Run(std::vector<Rank>& ranks, gradbus_kind kind, gradbus_dtype type,
                     int first_ordinary) {
    constexpr std::array<size_t, 3> kCounts = {20'011, 3, 7'000};
    constexpr size_t kWords = 30'000;
    const int world_size = static_cast<int>(ranks.size());
    Outcome outcome;
    std::vector<Buffer<uint32_t>> shared;
    std::vector<std::vector<uint32_t>> ordinary;
    std::vector<std::span<uint32_t>> memory;
    std::vector<Fence> fences;
    for (int rank = 0; rank < world_size; ++rank) {
      const std::span<uint32_t> own = memory.emplace_back(
          rank >= first_ordinary
              ? std::span(ordinary.emplace_back(2 * kWords))
              : std::span(shared.emplace_back(ranks[rank].client.Allocate<uint32_t>(2 * kWords))));
      std::mt19937 random(rank);
      // These bits make ordinary numbers in each floating-point type.
      std::ranges::generate(own, [&] { return (random() & 0x87FF87FF) | 0x38003800; });
      std::vector<gradbus_tensor> tensors;
      for (size_t offset = 0; const size_t count : kCounts) {
        gradbus_tensor& tensor = tensors.emplace_back(gradbus_tensor GRADBUS_TENSOR_INIT);
        tensor.input = &own[offset];
        tensor.output = &own[offset + (kind == GRADBUS_ALL_REDUCE ? 0 : kWords)];
        tensor.count = count;
        tensor.source = static_cast<int>(tensors.size()) % world_size;
        offset += count;
      }
      gradbus_op op = GRADBUS_OP_INIT;
      op.kind = kind;
      op.input_type = type;
      op.root = kind == GRADBUS_BROADCAST ? 1 : 0;
      op.tensors = tensors.data();
      op.tensor_count = tensors.size();
      fences.push_back(ranks[rank].group.Submit(op));
    }
    for (int rank = 0; rank < world_size; ++rank) {
      const gradbus_result result = fences[rank].Result();
      outcome.outputs.emplace_back(memory[rank].begin(), memory[rank].end());
      outcome.sum_of_squares = result.sum_of_squares;
      outcome.nonfinite = result.nonfinite_count;
    }
    return outcome;
  }

  // Returns ordinary memory of which a process stops at touching the second half.
  static std::span<int> MemoryThatStops(size_t count) {
    void* memory = mmap(nullptr, count * sizeof(int), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    const std::span data(static_cast<int*>(memory), count);
    mprotect(&data[count / 2], data.size_bytes() / 2, PROT_NONE);
    std::signal(SIGSEGV, [](int) { raise(SIGSTOP); });
    return data;
  }
};

TEST_F(ExchangeTest, ResultsAndStatisticsHaveTheBitsOfTheDaemons) {
  for (const int world_size : {2, 3, 9}) {
    std::vector<Rank> ranks = JoinAll(world_size, {.name = std::to_string(world_size)});
    Run(ranks, GRADBUS_ALL_REDUCE, GRADBUS_FLOAT32, 1);
    EXPECT_EQ(TouchedExchange(), 0);
    for (const gradbus_kind kind : {GRADBUS_ALL_REDUCE, GRADBUS_REDUCE_SCATTER, GRADBUS_ALL_GATHER,
                                    GRADBUS_BROADCAST, GRADBUS_SCATTER}) {
      for (const gradbus_dtype type :
           {GRADBUS_FLOAT32, GRADBUS_BFLOAT16, GRADBUS_INT32, GRADBUS_FLOAT8_E5M2}) {
        const Outcome expected = Run(ranks, kind, type, world_size);
        for (const int first_ordinary : {0, 1}) {
          Outcome actual = Run(ranks, kind, type, first_ordinary);
          if (std::isnan(expected.sum_of_squares)) {
            EXPECT_TRUE(std::isnan(actual.sum_of_squares));
            EXPECT_TRUE(actual.outputs == expected.outputs &&
                        actual.nonfinite == expected.nonfinite);
            continue;
          }
          EXPECT_TRUE(actual == expected)
              << world_size << " ranks, kind " << kind << ", type " << type;
        }
      }
    }
    EXPECT_GT(TouchedExchange(), 0);
  }
}

TEST_F(ExchangeTest, ResultsThatBypassTheCacheArriveWhole) {
  RestartDaemon({.chunk_bytes = size_t{256} << 10});
  std::vector<Rank> ranks = JoinAll(3);
  // With the odd count, the later chunks are not aligned.
  for (const size_t chunk : {size_t{1} << 20, (size_t{1} << 20) + 3}) {
    std::vector<float> expected(3 * chunk);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] = static_cast<float>(3 * (i % 1009));
    std::vector wholes(3, expected);
    std::vector parts(3, std::vector<float>(chunk));
    std::vector<Fence> fences;
    for (int rank = 0; rank < 3; ++rank) {
      for (float& value : wholes[rank]) value /= 3;
      ranks[rank].group.ReduceScatter(std::span(wholes[rank]), std::span(parts[rank]));
      fences.push_back(
          ranks[rank].group.AllGather(std::span(parts[rank]), std::span(wholes[rank])));
    }
    for (const Fence& fence : fences) fence.Wait();
    EXPECT_EQ(std::ranges::count(wholes, expected), 3);
  }
  EXPECT_GT(TouchedExchange(), 0);
}

TEST_F(ExchangeTest, ItNamesTheRankThatHandedInANan) {
  std::vector<Rank> ranks = JoinAll(3);
  std::vector<std::vector<float>> data(3, std::vector<float>(10'000, 1));
  data[2][5] = NAN;
  const Fence second = ranks[1].group.AllReduce(data[1]);
  const Fence third = ranks[2].group.AllReduce(data[2]);
  const gradbus_result result = ranks[0].group.AllReduce(data[0]).Result();
  second.Wait();
  third.Wait();
  EXPECT_EQ(result.nonfinite_count, 1);
  ASSERT_EQ(result.nonfinite_rank_count, 1);
  EXPECT_EQ(result.nonfinite_ranks[0], 2);
}

TEST_F(ExchangeTest, TheFloatingPointModesOfARankChangeNoResult) {
  const unsigned usual = _mm_getcsr();
  const unsigned odd = usual | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON | _MM_ROUND_UP;
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  std::vector<std::vector<float>> data(2, std::vector<float>(10'000, kTiny));
  data[0][0] = 1;
  data[1][0] = 0x1p-30;
  _mm_setcsr(odd);  // The library's threads inherit it.
  std::vector<Rank> ranks = JoinAll(2);
  const Fence other = ranks[1].group.AllReduce(data[1]);
  ranks[0].group.AllReduce(data[0]).Wait();
  other.Wait();
  const unsigned after = _mm_getcsr();
  _mm_setcsr(usual);
  EXPECT_EQ(after & ~_MM_EXCEPT_MASK, odd & ~_MM_EXCEPT_MASK);
  for (const std::vector<float>& own : data) {
    EXPECT_EQ(own[0], 1);
    EXPECT_THAT(std::span(own).subspan(1), Each(2 * kTiny));
  }
}

TEST_F(ExchangeTest, OneThreadMayWaitWhileAnotherSubmits) {
  std::vector<Rank> ranks = JoinAll(2);
  const auto work = [](Group& group) {
    std::vector<int> data(10'000);
    for (int i = 0; i < 200; ++i) {
      std::ranges::fill(data, i);
      const Fence first = group.AllReduce(data);
      auto waiter = std::async(std::launch::async, [&] { first.Wait(); });
      if (i % 2 == 0) std::this_thread::yield();
      group.AllReduce(data).Wait();
      waiter.get();
      ASSERT_EQ(std::ranges::count(data, 4 * i), data.size());
    }
  };
  auto other = std::async(std::launch::async, [&] { work(ranks[1].group); });
  work(ranks[0].group);
  other.get();
}

TEST_F(ExchangeTest, QueuedOperationsReadWhatEarlierOnesWrote) {
  std::vector<Rank> ranks = JoinAll(2);
  std::vector<std::vector<int>> data(2, std::vector<int>(10'000, 1));
  for (Rank& rank : ranks) {
    const std::span own(data[rank.group.rank()]);
    for (int i = 0; i < 10; ++i) rank.group.AllReduce(i % 3 == 0 ? own.first(1) : own);
  }
  const Fence other = ranks[1].group.Barrier();
  ranks[0].group.Barrier().Wait();
  other.Wait();
  for (const std::vector<int>& own : data) {
    EXPECT_EQ(own[0], 1024);
    EXPECT_THAT(std::span(own).subspan(1), Each(64));
  }
}

TEST_F(ExchangeTest, ARankThatStopsOrDiesInTheMiddleIsNamed) {
  constexpr size_t kCount = 1 << 16;
  std::array<Process, 2> victims = {
      Process([&] { Join(1, 3, {.name = "0"}).AllReduce(MemoryThatStops(kCount)).Wait(); }),
      Process([&] { Join(1, 3, {.name = "1"}).AllReduce(MemoryThatStops(kCount)).Wait(); })};
  for (const int dies : {0, 1}) {
    const GroupOptions options = {.name = std::to_string(dies)};
    auto joining = std::async(std::launch::async, [&] { return Join(2, 3, options); });
    std::array groups = {Join(0, 3, options), joining.get()};
    if (dies == 0) groups[0].SetTimeout(std::chrono::seconds(1));
    std::vector<std::vector<int>> data(2, std::vector<int>(kCount, 1));
    const std::array fences = {groups[0].AllReduce(data[0]), groups[1].AllReduce(data[1])};
    victims.at(dies).AwaitFrozen();
    if (dies == 1) victims[1].Kill();
    for (const Fence& fence : fences) {
      EXPECT_THAT(WaitingFor(fence),
                  dies == 1 ? FailsWith(GRADBUS_RANK_LOST, {1}, "died")
                            : FailsWith(GRADBUS_DEADLINE_EXCEEDED, {1}, "hand over its data"));
      EXPECT_THAT(WaitingFor(fence), Touches(GRADBUS_TOUCHED_OUTPUTS, "partly written"));
    }
  }
}

}  // namespace
}  // namespace gradbus::test
