#pragma once

#include <sched.h>

#include <algorithm>

#include "base/clock.h"

namespace gradbus::engine {

// Lets a busy thread yield its core to other jobs' ranks, within a budget of time. A rank that only
// has to take a result and submit again would otherwise wait milliseconds for the scheduler.
class YieldBudget {
 public:
  void Yield(Time now) {
    if (repaid_ - now > kRepaymentFactor * kMaxOwed) return;
    sched_yield();
    const Clock::duration away = Clock::now() - now;
    if (away > kBriefUse) repaid_ = std::max(repaid_, now) + (kRepaymentFactor * away);
  }

 private:
  // A rank that keeps the core for longer is computing, and that time counts against the budget.
  static constexpr Milliseconds kBriefUse{1};
  static constexpr int kRepaymentFactor = 20;
  static constexpr Milliseconds kMaxOwed{10};

  Time repaid_;  // When the time that was given away will have been earned back.
};

}  // namespace gradbus::engine
