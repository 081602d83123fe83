// One rank of the benchmark, on Open MPI: mpirun mpi_worker CASE
#include <mpi.h>

#include <optional>

#include "bench/harness.h"

namespace gradbus::bench {
namespace {

// MPI has no bfloat16, so it gets a sum of our own, vectorized for this processor.
[[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]] void AddBFloat16(
    const uint16_t* __restrict from, uint16_t* __restrict to, int count) {
  for (int i = 0; i < count; ++i) {
    const auto sum = std::bit_cast<uint32_t>(std::bit_cast<float>(uint32_t{from[i]} << 16) +
                                             std::bit_cast<float>(uint32_t{to[i]} << 16));
    to[i] = (sum + 0x7FFF + ((sum >> 16) & 1)) >> 16;
  }
}

class Contender {
 public:
  Contender() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size_);
    MPI_Op_create(
        // NOLINTNEXTLINE(readability-non-const-parameter): MPI sets the signature.
        [](void* from, void* to, int* count, MPI_Datatype*) {
          AddBFloat16(static_cast<uint16_t*>(from), static_cast<uint16_t*>(to), *count);
        },
        /*commute=*/1, &add_bfloat16_);
  }

  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  void* Allocate(size_t bytes) { return memory_.emplace(bytes, /*huge_pages=*/true).data(); }
  static void Barrier() { MPI_Barrier(MPI_COMM_WORLD); }
  void AllReduce(void* data, const Case& test) {
    MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(test.count()),
                  test.bfloat16 ? MPI_UINT16_T : MPI_FLOAT, test.bfloat16 ? add_bfloat16_ : MPI_SUM,
                  MPI_COMM_WORLD);
  }

 private:
  int rank_ = 0;
  int world_size_ = 0;
  MPI_Op add_bfloat16_{};
  std::optional<OrdinaryMemory> memory_;
};

}  // namespace
}  // namespace gradbus::bench

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  gradbus::bench::Contender contender;
  gradbus::bench::Run(contender, gradbus::bench::ParseCase({argv + 1, argv + argc}));
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
