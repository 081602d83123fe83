#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/limits.h"

namespace gradbus {

// The monotonic clock, less the time for which the daemon's event loop did not run.
//
// When a scheduler suspends a whole job, nobody is late, so no deadline may pass. The event loop
// therefore keeps saying when it will run next, and the clock stops there until it does. In other
// processes nobody says so, and this is the monotonic clock itself.
class Clock {
 public:
  using duration = std::chrono::steady_clock::duration;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  static constexpr bool is_steady = true;  // NOLINT(readability-identifier-naming): std names it.

  static time_point now() {
    // The limit is read first, since raising it publishes the time that was skipped before.
    const time_point limit = limit_.load(std::memory_order_acquire);
    return std::min(limit, Unlimited());
  }

  // Returns the time, and lets the clock run for that much longer. Only one thread may call it.
  static time_point RunFor(duration time) {
    const time_point unlimited = Unlimited();
    const time_point now = std::min(unlimited, limit_.load(std::memory_order_relaxed));
    if (unlimited > now) skipped_ = skipped_.load() + (unlimited - now);
    limit_.store(now + std::min(time, time_point::max() - now), std::memory_order_release);
    return now;
  }

 private:
  static time_point Unlimited() {
    const duration skipped = skipped_.load(std::memory_order_relaxed);
    return time_point(std::chrono::steady_clock::now().time_since_epoch() - skipped);
  }

  static inline std::atomic<time_point> limit_ = time_point::max();
  static inline std::atomic<duration> skipped_ = duration::zero();
};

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
