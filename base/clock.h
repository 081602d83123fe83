#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "base/limits.h"

namespace gradbus {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Milliseconds = std::chrono::milliseconds;

inline constexpr Time kNever = Time::max();

inline Milliseconds BoundedTimeout(uint64_t milliseconds) {
  return Milliseconds(std::min<uint64_t>(milliseconds, kMaxTimeout.count()));
}

// Returns the milliseconds until `deadline`, rounded up, as poll() and epoll_wait() take them.
inline int PollTimeout(Time deadline) {
  if (deadline == kNever) return -1;
  const int64_t left = std::chrono::ceil<Milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<int64_t>(left, 0, INT32_MAX));
}

// Returns the duration in seconds, for messages.
inline double Seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace gradbus
