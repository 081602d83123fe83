// The compiled contenders of the GPU benchmark. Each prints one JSON object of medians.
//
//   gpu_worker count
//   gpu_worker copy    BYTES SAMPLES
//   gpu_worker nccl    BYTES SAMPLES GPUS LIBRARY
//   gpu_worker gradbus BYTES SAMPLES GPUS TICKET RANK WORLD_SIZE
//
// A sample is: clear the output, time a batch of float32 operations from input to output, check
// every element.
#include <algorithm>
#include <deque>
#include <functional>

#include "bench/harness.h"
#include "gpu/nccl.h"
#include "gradbus.hpp"
#include "tests/gpu/cuda.h"

namespace gradbus::bench {
namespace {

constexpr int kBatch = 20;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

struct Buffers {
  Buffers(int gpu, size_t bytes, float value)
      : cuda(gpu),
        stream(cuda.NewStream()),
        input(cuda.Allocate(bytes / sizeof(float), value)),
        output(cuda.Allocate(input.size(), 0.0F)) {}

  test::Cuda cuda;
  CUstream stream;
  std::span<float> input;
  std::span<float> output;
};

// Returns the microseconds of one `operation`.
double Measure(std::deque<Buffers>& gpus, int samples, float expected,
               const std::function<void()>& operation, const std::function<void()>& barrier) {
  const auto on_each = [&](auto action) {
    for (Buffers& gpu : gpus) {
      const gpu::ContextScope scope(gpu.cuda.context());
      action(gpu);
    }
  };
  std::vector<double> times;
  // The first sample warms up, and is dropped.
  for (int sample = 0; sample <= samples; ++sample) {
    on_each([](Buffers& gpu) { gpu.cuda.Fill(gpu.output, 0); });
    barrier();
    const double time = Microseconds([&] {
      for (int i = 0; i < kBatch; ++i) operation();
      on_each([](Buffers& gpu) { gpu.cuda.Synchronize(gpu.stream); });
    });
    barrier();
    on_each([&](Buffers& gpu) {
      if (std::cmp_not_equal(std::ranges::count(gpu.cuda.Read(gpu.output), expected),
                             gpu.output.size())) {
        throw std::runtime_error("the operation gave a wrong result");
      }
    });
    if (sample > 0) times.push_back(time / kBatch);
  }
  return Median(times);
}

float SumOfRanks(int ranks) { return static_cast<float>(ranks * (ranks + 1)) / 2; }

void Copy(size_t bytes, int samples) {
  std::deque<Buffers> gpus;
  Buffers& gpu = gpus.emplace_back(0, bytes, 1);
  const auto copy = [&] { gpu.cuda.Copy(gpu.output, gpu.input, gpu.stream); };
  fmt::println(R"({{"us": {}}})", Measure(gpus, samples, 1, copy, [] {}));
}

// Blocking communicators, which launch with the least delay.
void Nccl(size_t bytes, int samples, int count, const std::string& library) {
  const gpu::Nccl nccl(library);
  std::deque<Buffers> gpus;
  for (int rank = 0; rank < count; ++rank) gpus.emplace_back(rank, bytes, rank + 1);
  const auto for_every_rank = [&](auto call) {
    nccl.Check(nccl.ncclGroupStart(), "run");
    for (int rank = 0; rank < count; ++rank) {
      const gpu::ContextScope scope(gpus[rank].cuda.context());
      nccl.Check(call(rank, gpus[rank]), "run");
    }
    nccl.Check(nccl.ncclGroupEnd(), "run");
  };
  ncclUniqueId id;
  nccl.Check(nccl.ncclGetUniqueId(&id), "run");
  std::vector<ncclComm_t> comms(count);
  for_every_rank([&](int rank, Buffers&) {
    return nccl.ncclCommInitRankConfig(&comms[rank], count, id, rank, nullptr);
  });
  const auto all_reduce = [&] {
    for_every_rank([&](int rank, Buffers& gpu) {
      return nccl.ncclAllReduce(gpu.input.data(), gpu.output.data(), gpu.input.size(), ncclFloat32,
                                ncclSum, comms[rank], gpu.stream);
    });
  };
  fmt::println(R"({{"us": {}}})", Measure(gpus, samples, SumOfRanks(count), all_reduce, [] {}));
}

void Gradbus(size_t bytes, int samples, int gpu_count, const std::string& ticket, int rank,
             int world_size) {
  std::deque<Buffers> gpus;
  Buffers& gpu = gpus.emplace_back(rank % gpu_count, bytes, rank + 1);
  const Client client;
  for (const std::span<float> memory : {gpu.input, gpu.output}) client.Share(memory.data());
  Group group = client.Join(ticket, rank, world_size);
  std::vector<double> submits;
  const auto all_reduce = [&] {
    Fence fence(nullptr, 0);
    submits.push_back(Microseconds(
        [&] { fence = group.AllReduce(gpu.input, gpu.output, GRADBUS_SUM, gpu.stream); }));
    if (submits.size() % kBatch == 0) fence.WaitOn(gpu.stream);
  };
  const double time =
      Measure(gpus, samples, SumOfRanks(world_size), all_reduce, [&] { group.Barrier().Wait(); });
  fmt::println(R"({{"us": {}, "submit_us": {}}})", time, Median(submits));
}

void Count() {
  const gpu::Driver driver = gpu::Driver::Load();
  const size_t count = driver.Uuids().size();
  std::array<char, 256> name{};
  driver.Check(driver.cuDeviceGetName(name.data(), name.size() - 1, 0), "read a GPU's name");
  fmt::println(R"({{"count": {}, "name": {:?}}})", count, std::string_view(name.data()));
}

}  // namespace
}  // namespace gradbus::bench

int main(int argc, char** argv) try {
  namespace bench = gradbus::bench;
  const std::vector<std::string> words(argv + 1, argv + argc);
  const auto number = [&](size_t index) { return std::stoi(words.at(index)); };
  if (words.at(0) == "count") {
    bench::Count();
  } else if (words[0] == "copy") {
    bench::Copy(number(1), number(2));
  } else if (words[0] == "nccl") {
    bench::Nccl(number(1), number(2), number(3), words.at(4));
  } else {
    bench::Gradbus(number(1), number(2), number(3), words.at(4), number(5), number(6));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
