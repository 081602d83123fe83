// The method that every compiled contender shares. torch_worker.py mirrors it.
//
// A sample is: write fresh gradients, barrier, time a batch of all-reduces in place, barrier, check
// every element. The ranks are a power of two, so every sum is exact even in bfloat16.
#pragma once

#include <sys/mman.h>

#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace gradbus::bench {

struct Case {
  bool bfloat16 = false;
  size_t bytes = 0;
  int batch = 0;  // All-reduces to a sample.
  int samples = 0;

  size_t count() const { return bytes / (bfloat16 ? 2 : 4); }
};

// Reads TYPE BYTES BATCH SAMPLES.
inline Case ParseCase(std::span<char*> words) {
  if (words.size() != 4) throw std::invalid_argument("run this through ./dev bench");
  return {std::string(words[0]) == "bfloat16", std::stoul(words[1]), std::stoi(words[2]),
          std::stoi(words[3])};
}

// Memory of a process's own. Huge pages make the kernel's copies between ranks cheaper.
class OrdinaryMemory {
 public:
  explicit OrdinaryMemory(size_t bytes, bool huge_pages = false) {
    constexpr size_t kHugePage = size_t{2} << 20;
    const size_t rounded = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    memory_.reset(std::aligned_alloc(kHugePage, rounded));
    if (huge_pages) madvise(memory_.get(), rounded, MADV_HUGEPAGE);
  }

  void* data() const { return memory_.get(); }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
};

template <class Function>
double Microseconds(Function function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

// Appends a line to $BENCH_REPORT, which all ranks share.
inline void Report(const std::vector<double>& samples) {
  std::string line;
  for (const double sample : samples) line += " " + std::to_string(sample);
  const char* report = secure_getenv("BENCH_REPORT");
  std::ofstream(report != nullptr ? report : "/dev/stdout", std::ios::app) << line + "\n";
}

// Element i is `factor` times a power of two up to 128. `Bits` holds the upper bits of a float.
template <class Bits>
Bits Pattern(size_t i, float factor) {
  return std::bit_cast<uint32_t>(factor * static_cast<float>(1U << (i & 7))) >>
         (32 - (8 * sizeof(Bits)));
}

template <class Bits, class Contender>
double Sample(Contender& contender, void* memory, const Case& test) {
  const std::span data(static_cast<Bits*>(memory), test.count());
  const auto own_factor = static_cast<float>(contender.rank() + 1);
  for (size_t i = 0; i < data.size(); ++i) data[i] = Pattern<Bits>(i, own_factor);
  contender.Barrier();
  const double time = Microseconds([&] {
    for (int i = 0; i < test.batch; ++i) contender.AllReduce(data.data(), test);
  });
  contender.Barrier();

  const auto ranks = static_cast<float>(contender.world_size());
  float factor = ranks * (ranks + 1) / 2;
  for (int i = 1; i < test.batch; ++i) factor *= ranks;
  Bits wrong = 0;
  for (size_t i = 0; i < data.size(); ++i) wrong |= data[i] ^ Pattern<Bits>(i, factor);
  if (wrong != 0) throw std::runtime_error("the all-reduce gave a wrong result");
  return time / test.batch;
}

template <class Contender>
void Run(Contender& contender, const Case& test) {
  void* memory = contender.Allocate(test.bytes);
  std::vector<double> samples;
  // The first sample warms up, and is dropped.
  for (int i = 0; i <= test.samples; ++i) {
    const double time = test.bfloat16 ? Sample<uint16_t>(contender, memory, test)
                                      : Sample<uint32_t>(contender, memory, test);
    if (i > 0) samples.push_back(time);
  }
  Report(samples);
}

}  // namespace gradbus::bench
