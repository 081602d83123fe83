// Totals since the daemon started. Their size is fixed, and adding to them allocates nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/clock.h"
#include "base/error.h"
#include "base/types.h"

namespace gradbus::queue {

struct Histogram {
  static constexpr auto kBounds = std::to_array<std::chrono::microseconds::rep>(
      {100, 300, 1'000, 3'000, 10'000, 30'000, 100'000, 300'000, 1'000'000, 3'000'000, 10'000'000,
       60'000'000});

  void Add(Clock::duration duration) {
    const auto microseconds = std::chrono::ceil<std::chrono::microseconds>(duration).count();
    ++counts.at(std::ranges::lower_bound(kBounds, microseconds) - kBounds.begin());
    seconds += Seconds(duration);
  }

  std::array<uint64_t, kBounds.size() + 1> counts{};  // The last is above all bounds.
  double seconds = 0;
};

struct Statistics {
  struct OfKind {
    uint64_t operations = 0;
    uint64_t bytes = 0;
    Histogram waiting;  // From the first rank's arrival to the last's.
    Histogram running;  // From then to the fence.
  };

  std::array<OfKind, static_cast<size_t>(OpKind::kReceive) + 1> kinds{};
  std::array<uint64_t, static_cast<size_t>(ErrorCode::kGpuFailed) + 1> failures{};
  uint64_t nonfinite_gradients = 0;
};

}  // namespace gradbus::queue
