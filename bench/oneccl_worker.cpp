// One rank of the benchmark, on oneCCL: mpiexec oneccl_worker CASE
//
// peers.py compiles it, since oneCCL is no part of the project's environments.
#include <filesystem>
#include <oneapi/ccl.hpp>
#include <optional>
#include <thread>

#include "bench/harness.h"

namespace gradbus::bench {
namespace {

int Variable(const char* name) { return std::stoi(secure_getenv(name)); }

// Rank 0 passes the address of its store to the others in a file.
ccl::communicator Connect(int rank, int world_size) {
  ccl::init();
  const std::string path = std::string(secure_getenv("BENCH_REPORT")) + ".address";
  ccl::kvs::address_type address;
  if (rank != 0) {
    while (!std::ifstream(path).read(address.data(), address.size())) std::this_thread::yield();
    return ccl::create_communicator(world_size, rank, ccl::create_kvs(address));
  }
  const auto store = ccl::create_main_kvs();
  address = store->get_address();
  std::ofstream(path).write(address.data(), address.size());
  ccl::communicator communicator = ccl::create_communicator(world_size, rank, store);
  ccl::barrier(communicator).wait();
  std::filesystem::remove(path);
  return communicator;
}

class Contender {
 public:
  Contender() : communicator_(Connect(Variable("PMI_RANK"), Variable("PMI_SIZE"))) {
    if (rank() != 0) Barrier();
  }

  int rank() const { return communicator_.rank(); }
  int world_size() const { return communicator_.size(); }

  void* Allocate(size_t bytes) { return memory_.emplace(bytes, /*huge_pages=*/true).data(); }
  void Barrier() { ccl::barrier(communicator_).wait(); }
  void AllReduce(void* data, const Case& test) {
    ccl::allreduce(data, data, test.count(),
                   test.bfloat16 ? ccl::datatype::bfloat16 : ccl::datatype::float32,
                   ccl::reduction::sum, communicator_)
        .wait();
  }

 private:
  ccl::communicator communicator_;
  std::optional<OrdinaryMemory> memory_;
};

}  // namespace
}  // namespace gradbus::bench

int main(int argc, char** argv) try {
  gradbus::bench::Contender contender;
  gradbus::bench::Run(contender, gradbus::bench::ParseCase({argv + 1, argv + argc}));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
