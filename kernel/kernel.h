// The host's kernel, which casts, reduces, scales, rounds, measures and stores in one pass.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/operation.h"

namespace gradbus {

// The client library's build neither casts nor accumulates, which makes it a third of the size.
#ifdef GRADBUS_KERNEL_WITHOUT_CASTS
inline constexpr bool kKernelCasts = false;
#else
inline constexpr bool kKernelCasts = true;
#endif

struct KernelArgs {
  OpSpec spec;
  // In rank order, at any alignment. A destination may be a source, but not overlap one otherwise.
  std::span<const std::byte* const> sources;
  std::span<std::byte* const> destinations;
  int first_source_rank = 0;  // Its index in OpStats::nonfinite_ranks.
  size_t count = 0;
  // The sum is added to what the one destination holds, in the output type. It is not measured.
  bool accumulates = false;
  // The results are partial sums. For an average of integers they are exact: `count` values that
  // hold all but the low 16 bits of each sum, and then `count` times those bits.
  bool makes_partials = false;
  // If the sources are partial sums, the number of values that went into them, or else zero.
  uint32_t terms = 0;
  // Empty, or each partial sum again, scaled down and not rounded to 16 bits. It stands in where
  // the source is not finite.
  std::span<const std::byte* const> scaled_sources{};  // NOLINT(readability-redundant-member-init)
  // The results are bfloat16 on their way to a wider type, so a finite one must stay finite.
  bool saturates = false;
  // Allows non-temporal stores, for results that would leave the cache before anyone reads them.
  bool bypass_cache = false;
  size_t cached_destinations = 0;  // So many of the first are about to be read even so.
  // Makes the sum of squares independent of the processor too, which is slower.
  bool portable_stats = false;
};

// Writes the results and adds what it saw to `stats`. The results do not depend on the processor.
void RunKernel(const KernelArgs& args, OpStats& stats);

// Returns the instruction set that RunKernel() uses on this processor.
const char* KernelTarget();

// For tests: returns the instruction sets that this processor has, and makes RunKernel() use one.
std::vector<std::string> KernelTargets();
void UseKernelTarget(std::string_view name);

}  // namespace gradbus
