#pragma once

#include <sched.h>

#include <algorithm>

#include "base/clock.h"

namespace gradbus::engine {

// Offers a busy thread's core to the ranks of other jobs. One that only has to take a result and
// submit again would otherwise wait for the end of a time slice, which is milliseconds.
class Courtesy {
 public:
  void Offer(Time now) {
    if (repaid_ - now > kRepaymentFactor * kMaxOwed) return;
    sched_yield();
    const Clock::duration away = Clock::now() - now;
    if (away > kBriefUse) repaid_ = std::max(repaid_, now) + (kRepaymentFactor * away);
  }

 private:
  // A rank that keeps the core for longer is computing. Those get a twentieth of the time at most.
  static constexpr Milliseconds kBriefUse{1};
  static constexpr int kRepaymentFactor = 20;
  static constexpr Milliseconds kMaxOwed{10};

  Time repaid_;
};

}  // namespace gradbus::engine
