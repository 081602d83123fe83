#pragma once

#include <sched.h>

#include <algorithm>
#include <span>

#include "base/clock.h"

namespace gradbus::client {

// Moves a rank's thread off a CPU that has more than its share of the group's ranks. Linux tends to
// wake threads on the waker's CPU, and is slow to part threads that yield to each other, so two
// ranks could otherwise take turns on one core while another is idle.
class CpuSpreader {
 public:
  // `cpus` says where each rank claims to run, and may hold anything. The calling thread keeps the
  // affinity that it had, and never leaves it.
  void Spread(std::span<const int> cpus, int rank) {
    const auto before = std::ranges::count(cpus.first(rank), cpus[rank]);
    if (before == 0) return;
    const Time now = Clock::now();
    if (now < next_attempt_) return;
    next_attempt_ = now + kAttemptInterval;

    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
    cpu_set_t better = allowed;
    for (const int cpu : cpus) {
      if (cpu >= 0 && cpu < CPU_SETSIZE && std::ranges::count(cpus, cpu) >= before)
        CPU_CLR(cpu, &better);
    }
    if (CPU_COUNT(&better) != 0 && sched_setaffinity(0, sizeof(better), &better) == 0)
      sched_setaffinity(0, sizeof(allowed), &allowed);
  }

 private:
  // A move costs some tens of microseconds.
  static constexpr Milliseconds kAttemptInterval{1};

  Time next_attempt_;
};

}  // namespace gradbus::client
