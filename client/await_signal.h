#pragma once

#include <sched.h>

#include <algorithm>

#include "base/spin.h"
#include "shm/signal.h"

namespace gradbus::client {

// How often a thread looks at the work of a GPU stream, which signals nothing.
inline constexpr std::chrono::microseconds kStreamPollInterval{50};

// Yields, then sleeps, until `signal` differs from `seen` or `deadline` passes. May wake early.
inline void AwaitSignal(shm::Signal& signal, uint32_t seen, Time now, Time deadline,
                        int world_size) {
  // Where many ranks share a core, one yield outlasts kYieldTime, yet costs this thread no more.
  const int min_yields = world_size > 8 ? 10 : 1;
  for (int yields = 1; signal.Read() == seen; ++yields) {
    sched_yield();
    if (signal.Read() != seen) return;
    const auto yield_time = yields < min_yields ? min_yields * kYieldTime : kYieldTime;
    if (Clock::now() >= std::min(now + yield_time, deadline)) return signal.Sleep(seen, deadline);
  }
}

}  // namespace gradbus::client
