// The host's kernel, which casts, reduces, scales, rounds, measures and stores in one pass.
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
  // Allows non-temporal stores, for results that would leave the cache before anyone reads them.
  bool bypass_cache = false;
};

// Writes the results and adds what it saw to `stats`. The results do not depend on the processor.
void RunKernel(const KernelArgs& args, OpStats& stats);

// Returns the instruction set that RunKernel() uses on this processor.
const char* KernelTarget();

}  // namespace gradbus::engine
