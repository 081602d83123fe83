#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/operation.h"
#include "daemon/engine/cuda/device.h"
#include "daemon/engine/cuda/launch.h"

namespace gradbus::engine::cuda {

// Work on one or more GPUs, which the event loop sees through by polling.
class Task {
 public:
  // Waits until no kernel of the task touches a client's memory.
  virtual ~Task() = default;

  // Returns whether it is done, and adds what it saw to `stats`. Throws if it failed.
  virtual bool Advance(OpStats& stats) = 0;
};

// Where `rank` stands among `source_ranks`. Kernels blame a source by that number.
inline uint32_t PlaceOf(int rank, std::span<const int> source_ranks) {
  return std::ranges::lower_bound(source_ranks, rank) - source_ranks.begin();
}

// Adds a tally to `stats`.
inline void Count(const Tally& tally, std::span<const int> source_ranks, OpStats& stats) {
  stats.sum_of_squares += tally.sum_of_squares;
  stats.nonfinite_count += tally.nonfinite_count;
  for (uint32_t source = 0; source < source_ranks.size(); ++source) {
    if (tally.Blames(source)) stats.nonfinite_ranks.set(source_ranks[source]);
  }
}

}  // namespace gradbus::engine::cuda
