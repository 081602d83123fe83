// What the two ways of running transfers on GPUs have in common: on one GPU, and through NCCL.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/multi_gpu_plan.h"
#include "daemon/engine/engine.h"

namespace gradbus::engine::cuda {

// Work on one or more GPUs, which the event loop polls until it is done.
class GpuWork {
 public:
  // Waits until none of its kernels touches a client's memory.
  virtual ~GpuWork() = default;

  // Returns whether it is done, and adds what it saw to `stats`. Throws if it failed.
  virtual bool Advance(OpStats& stats) = 0;
};

// An operation on GPU memory, with the means to describe its transfers to a kernel.
struct GpuOperation {
  Arithmetic ArithmeticOf(const OpSpec& spec) const {
    return {.input_type = spec.input_type,
            .reduce_type = spec.reduce_type,
            .accumulator_type = work->plan->spec().reduce_type,
            .output_type = spec.output_type,
            .reduction = spec.reduction,
            .factor = spec.scale,
            .verbatim = !IsReducing(spec.kind) && spec.input_type == spec.output_type};
  }

  // Appends the addresses of `range` for those operands that are on `gpu`, and returns how many.
  uint32_t AppendAddresses(const plan::Operands& operands, const plan::TensorRange& range, int gpu,
                           std::vector<CUdeviceptr>& addresses) const {
    const size_t before = addresses.size();
    for (const int rank : operands.ranks) {
      if (ranks.gpu_of[rank] != gpu) continue;
      addresses.push_back(std::bit_cast<CUdeviceptr>(
          work->plan->Find(*work->requests[work->LocalIndexOf(rank)], rank, operands.side, range)));
    }
    return addresses.size() - before;
  }

  // Returns the index in `input_ranks` of the transfer's first source on `gpu`. Kernels name the
  // sources of non-finite values by such indices.
  uint32_t FirstSourceIndex(const plan::Transfer& transfer, int gpu,
                            std::span<const int> input_ranks) const {
    for (const int rank : transfer.sources.ranks) {
      if (ranks.gpu_of[rank] == gpu)
        return std::ranges::lower_bound(input_ranks, rank) - input_ranks.begin();
    }
    return 0;
  }

  const Work* work = nullptr;
  RankGpus ranks;
};

// Returns the operand counts of a kernel that writes the destinations of a transfer in `stage`.
inline OperandCounts CountsOf(plan::Stage stage, uint32_t sources, uint32_t destinations) {
  return stage == plan::Stage::kAccumulate ? OperandCounts{sources, destinations, 0}
                                           : OperandCounts{sources, 0, destinations};
}

inline void AddStats(const KernelStats& seen, const Work& work, std::span<const int> input_ranks,
                     OpStats& stats) {
  stats.sum_of_squares += seen.sum_of_squares;
  stats.nonfinite_count += seen.nonfinite_count;
  for (uint32_t source = 0; source < input_ranks.size(); ++source) {
    if (seen.Blames(source)) stats.nonfinite_ranks.set(work.LocalIndexOf(input_ranks[source]));
  }
}

}  // namespace gradbus::engine::cuda
