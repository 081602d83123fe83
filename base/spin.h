// Waiting without sleeping. Trainers and daemon may share cores, so the rule is to yield. But even
// a yield that finds nobody costs a microsecond, and one that switches costs several, so a thread
// spins when it knows that the answer is imminent and is coming from another core.
#pragma once

#include <chrono>

#include "base/clock.h"

namespace gradbus {

// The longest that a thread keeps its core for nothing.
inline constexpr std::chrono::microseconds kSpinTime{10};

// How long a thread goes on yielding before it sleeps, which is about what being woken costs.
inline constexpr std::chrono::microseconds kYieldTime{100};

inline void CpuRelax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace gradbus
