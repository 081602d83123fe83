// The one pass over memory: cast, reduce, scale, round, measure and deliver.
#pragma once

#include <cstddef>
#include <span>

#include "base/operation.h"

namespace gradbus::engine {

struct KernelArgs {
  OpSpec spec;
  // In rank order, at any alignment. A destination may be a source, but not overlap one otherwise.
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> destinations;
  int first_source_rank = 0;
  size_t count = 0;
  // The sum is added to what the one destination holds, in the reduce type. It is not measured.
  bool accumulates = false;
  // What an average of integers divides by, if the sources are partial sums.
  uint32_t ranks = 0;
  // The results would leave the cache before anyone reads them, so they may go round it.
  bool streams = false;
};

// Writes the results and adds what it saw to `stats`. The results do not depend on the processor.
void RunKernel(const KernelArgs& args, OpStats& stats);

// The instruction set that RunKernel() uses here.
const char* KernelTarget();

}  // namespace gradbus::engine
