// One rank under load: load_worker TICKET RANK WORLD_SIZE BYTES QUEUED SAMPLES
// load.py mirrors it for Gloo. Rank 0 has queued all its all-reduces before the others submit any.
#include <algorithm>
#include <optional>

#include "bench/harness.h"
#include "gradbus.hpp"

namespace gradbus::bench {
namespace {

// More operations than this go over the same tensors again, so that caches see the same memory.
constexpr size_t kMaxTensors = 1000;

void RunRank(std::span<char*> words) {
  const int rank = std::stoi(words[1]);
  const int ranks = std::stoi(words[2]);
  const size_t count = std::stoul(words[3]) / sizeof(float);
  const size_t queued = std::stoul(words[4]);
  const size_t tensors = std::min(queued, kMaxTensors);
  const Client client;
  Group group = client.Join(words[0], rank, ranks);
  Group side = client.Join(words[0], rank, ranks, {.name = "side"});
  const Buffer<float> data = client.Allocate<float>(count * tensors);

  std::vector<double> samples(std::stoi(words[5]) + 1);
  for (double& sample : samples) {
    std::ranges::fill(data, 1);
    side.Barrier().Wait();
    sample = Microseconds([&] {
      if (queued > 1 && rank != 0) side.Barrier().Wait();
      std::optional<Fence> last;
      for (size_t i = 0; i < queued; ++i) {
        last = group.AllReduce(std::span(data).subspan(i % tensors * count, count));
      }
      if (queued > 1 && rank == 0) side.Barrier();
      if (last) last->Wait();
    });
    side.Barrier().Wait();
    float expected = 1;
    for (size_t pass = 0; pass < queued / tensors; ++pass) expected *= static_cast<float>(ranks);
    if (std::ranges::count(data, expected) != std::ssize(data))
      throw std::runtime_error("a wrong result");
  }
  samples.erase(samples.begin());
  Report(samples);
}

}  // namespace
}  // namespace gradbus::bench

int main(int argc, char** argv) try {
  if (argc != 7) throw std::invalid_argument("run this through ./dev bench");
  gradbus::bench::RunRank({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
