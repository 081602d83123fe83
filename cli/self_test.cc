#include "cli/self_test.h"

#include <fmt/format.h>

#include <functional>
#include <future>
#include <vector>

#include "cli/self_test_memory.h"

namespace gradbus::cli {
namespace {

constexpr std::chrono::seconds kHostTestTimeout{10};
// The daemon may have to open every GPU first.
constexpr std::chrono::seconds kGpuTestTimeout{60};
// The tensor spans several steps, so that staging and the engine's threads take part.
constexpr size_t kElements = size_t{1} << 20;

using AllReduce = std::function<void(Group&, std::span<float>)>;

// Joins a rank for each of `ranks`, has each all-reduce its values, and checks every element.
void ReduceAndCheck(const Client& client, std::chrono::seconds timeout,
                    const std::vector<AllReduce>& ranks) {
  const std::string ticket = client.CreateTicket();
  const int world_size = static_cast<int>(ranks.size());
  const auto run = [&](int rank) {
    Group group =
        client.Join(ticket, rank, world_size, {.job_name = SelfTest::kJobName, .timeout = timeout});
    // The sums stay exact with any number of ranks, in any order.
    const auto value = [](size_t i, size_t factor) { return static_cast<float>(i % 509 * factor); };
    std::vector<float> data(kElements);
    for (size_t i = 0; i < data.size(); ++i) data[i] = value(i, rank + 1);
    try {
      ranks[rank](group, data);
    } catch (const std::exception& error) {
      // The other ranks then report this cause, and not that a rank has left.
      gradbus_abort(group.get(), error.what());
      throw;
    }
    for (size_t i = 0; i < data.size(); ++i) {
      const float expected = value(i, ranks.size() * (ranks.size() + 1) / 2);
      if (data[i] == expected) continue;
      throw std::runtime_error(fmt::format(
          "rank {} got {} for element {}, not {}; test this machine's memory, and report it", rank,
          data[i], i, expected));
    }
  };
  std::vector<std::future<void>> others;
  for (int rank = 1; rank < world_size; ++rank) {
    others.push_back(std::async(std::launch::async, run, rank));
  }
  run(0);
  for (std::future<void>& other : others) other.get();
}

AllReduce OnGpu(const Client& client, int ordinal, SelfTestMemory::Kind kind) {
  return [&client, ordinal, kind](Group& group, std::span<float> data) {
    const SelfTestMemory memory(client, ordinal, kind, data);
    group.AllReduce(memory.values()).Wait();
    memory.CopyTo(data);
  };
}

}  // namespace

SelfTest::SelfTest(const std::string& socket) : client_(socket, kHostTestTimeout) {}

std::string SelfTest::Reduce() const {
  const Buffer<float> shared = client_.Allocate<float>(kElements);
  ReduceAndCheck(client_, kHostTestTimeout,
                 {[&](Group& group, std::span<float> data) {
                    std::ranges::copy(data, shared.begin());
                    group.AllReduce(shared).Wait();
                    std::ranges::copy(shared, data.begin());
                  },
                  [](Group& group, std::span<float> data) { group.AllReduce(data).Wait(); }});
  return "two ranks have summed 4 MiB of host memory, shared and staged, to the right result";
}

std::string SelfTest::ReduceOnGpu(int ordinal, const std::function<void()>& inspect) const {
  ReduceAndCheck(client_, kGpuTestTimeout,
                 {[&](Group& group, std::span<float> data) {
                    OnGpu(client_, ordinal, SelfTestMemory::Kind::kPlain)(group, data);
                    inspect();
                  },
                  OnGpu(client_, ordinal, SelfTestMemory::Kind::kVirtual)});
  return fmt::format("two ranks have summed 4 MiB on {} to the right result",
                     SelfTestMemory::Gpus().at(ordinal));
}

std::string SelfTest::ReduceAcrossGpus(int count) const {
  std::vector<AllReduce> ranks;
  ranks.reserve(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    ranks.push_back(OnGpu(client_, ordinal, SelfTestMemory::Kind::kPlain));
  }
  ReduceAndCheck(client_, kGpuTestTimeout, ranks);
  return fmt::format("{} GPUs have summed 4 MiB through NCCL to the right result", count);
}

}  // namespace gradbus::cli
