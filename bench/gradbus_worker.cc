// One rank of the benchmark, through the C ABI: gradbus_worker TICKET RANK WORLD_SIZE MEMORY CASE
//
// MEMORY is "gradbus" or "ordinary".
#include <optional>

#include "bench/harness.h"
#include "gradbus.hpp"

namespace gradbus::bench {
namespace {

class Contender {
 public:
  Contender(const char* ticket, int rank, int world_size, bool ordinary)
      : ordinary_(ordinary), group_(client_.Join(ticket, rank, world_size)) {}

  int rank() const { return group_.rank(); }
  int world_size() const { return group_.world_size(); }

  void* Allocate(size_t bytes) {
    if (ordinary_) return heap_.emplace(bytes).data();
    return memory_.emplace(client_.Allocate<std::byte>(bytes)).data();
  }
  void Barrier() { group_.Barrier().Wait(); }
  void AllReduce(void* data, const Case& test) {
    gradbus_fence fence = 0;
    Check(gradbus_all_reduce(group_.get(), data, data, test.count(),
                             test.bfloat16 ? GRADBUS_BFLOAT16 : GRADBUS_FLOAT32, GRADBUS_SUM,
                             &fence));
    Check(gradbus_wait(group_.get(), fence, GRADBUS_FOREVER));
  }

 private:
  bool ordinary_;
  Client client_;
  Group group_;
  std::optional<gradbus::Buffer<std::byte>> memory_;
  std::optional<OrdinaryMemory> heap_;
};

}  // namespace
}  // namespace gradbus::bench

int main(int argc, char** argv) try {
  if (argc < 5) throw std::invalid_argument("run this through ./dev bench");
  gradbus::bench::Contender contender(argv[1], std::stoi(argv[2]), std::stoi(argv[3]),
                                      std::string(argv[4]) == "ordinary");
  gradbus::bench::Run(contender, gradbus::bench::ParseCase({argv + 5, argv + argc}));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
