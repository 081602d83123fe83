// Measures the limit that memory bandwidth sets: limit THREADS WORLD_SIZE ORDER CASE
//
// Reads and writes each rank's buffer once, with no arithmetic to speak of and no other process.
// ORDER is "apart", one buffer after the other, or "together", all of them in step.
#include <sched.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "bench/harness.h"

namespace gradbus::bench {
namespace {

constexpr size_t kWordsPerBlock = 32;
constexpr size_t kPrefetchWords = 192;
constexpr size_t kGap = 4096;  // Between buffers, for the reason in shm/segment.cc.

[[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]] void Increment(
    std::span<uint32_t* const> buffers, size_t begin, size_t end) {
  for (size_t block = begin; block < end; block += kWordsPerBlock) {
    for (uint32_t* buffer : buffers) {
      __builtin_prefetch(buffer + block + kPrefetchWords);
      __builtin_prefetch(buffer + block + kPrefetchWords + (kWordsPerBlock / 2));
      for (size_t i = 0; i < kWordsPerBlock; ++i) ++buffer[block + i];
    }
  }
}

// A spinning barrier. Its threads never sleep, so that no wake-up is timed.
class Barrier {
 public:
  explicit Barrier(int threads) : threads_(threads) {}
  void Pass() {
    const uint64_t goal = ((arrivals_++ / threads_) + 1) * threads_;
    while (arrivals_ < goal) sched_yield();
  }

 private:
  const uint64_t threads_;
  std::atomic<uint64_t> arrivals_ = 0;
};

class Limit {
 public:
  Limit(int threads, int world_size, bool together, const Case& test)
      : threads_(threads), together_(together), test_(test), barrier_(threads) {
    for (int rank = 0; rank < world_size; ++rank) {
      void* memory = mmap(nullptr, test.bytes + kGap, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
      if (memory == MAP_FAILED) throw std::runtime_error("out of memory");
      buffers_.push_back(static_cast<uint32_t*>(memory));
    }
  }
  ~Limit() {
    for (uint32_t* buffer : buffers_) munmap(buffer, test_.bytes + kGap);
  }

  std::vector<double> Measure() {
    std::vector<std::jthread> helpers;
    for (int thread = 1; thread < threads_; ++thread)
      helpers.emplace_back(&Limit::Run, this, thread);
    return Run(0);
  }

 private:
  std::vector<double> Run(int thread) {
    const size_t blocks = test_.bytes / sizeof(uint32_t) / kWordsPerBlock;
    const size_t begin = blocks * thread / threads_ * kWordsPerBlock;
    const size_t end = blocks * (thread + 1) / threads_ * kWordsPerBlock;
    std::vector<double> samples;
    for (int sample = 0; sample <= test_.samples; ++sample) {
      // Each thread stands in for some ranks, so the caches hold what they would in a job.
      for (size_t rank = thread; rank < buffers_.size(); rank += threads_) {
        std::fill_n(buffers_[rank], test_.bytes / sizeof(uint32_t), 1);
      }
      barrier_.Pass();
      const double time = Microseconds([&] {
        for (int i = 0; i < test_.batch; ++i) Pass(begin, end);
        barrier_.Pass();
      });
      if (sample > 0) samples.push_back(time / test_.batch);
      Check(begin, end);
      barrier_.Pass();
    }
    return samples;
  }

  void Pass(size_t begin, size_t end) {
    if (together_) return Increment(buffers_, begin, end);
    for (uint32_t* const& buffer : buffers_) Increment({&buffer, 1}, begin, end);
  }

  void Check(size_t begin, size_t end) const {
    uint32_t wrong = 0;
    for (const uint32_t* buffer : buffers_) {
      for (size_t i = begin; i < end; ++i) wrong |= buffer[i] ^ (1 + test_.batch);
    }
    if (wrong != 0) throw std::runtime_error("the pass missed some memory");
  }

  const int threads_;
  const bool together_;
  const Case test_;
  Barrier barrier_;
  std::vector<uint32_t*> buffers_;
};

}  // namespace
}  // namespace gradbus::bench

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("run this through ./dev bench");
  gradbus::bench::Limit limit(std::stoi(argv[1]), std::stoi(argv[2]),
                              std::string(argv[3]) == "together",
                              gradbus::bench::ParseCase({argv + 4, argv + argc}));
  gradbus::bench::Report(limit.Measure());
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
