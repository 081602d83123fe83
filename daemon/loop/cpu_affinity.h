#pragma once

#include <sched.h>

#include "base/clock.h"

namespace gradbus {

// Keeps the event loop off its clients' cores while there is a core without any. Linux tends to
// wake a thread on the waker's core and is slow to part threads that yield to each other, so left
// alone each small operation would pay for the switches between daemon and trainer. It also keeps
// the loop on its clients' NUMA nodes, since it runs their small operations itself.
class CpuAffinity {
 public:
  // Returns whether the calling thread now has a core that is not among `taken`. It prefers one
  // among `near`, and pins nothing.
  bool Avoid(const cpu_set_t& taken, const cpu_set_t& near, Time now) {
    const int cpu = sched_getcpu();
    const bool alone = !CPU_ISSET(cpu, &taken);
    if ((alone && CPU_ISSET(cpu, &near)) || now < next_attempt_) return alone;
    next_attempt_ = now + kAttemptInterval;

    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return alone;
    cpu_set_t vacant;
    CPU_XOR(&vacant, &allowed, &taken);
    CPU_AND(&vacant, &vacant, &allowed);
    cpu_set_t best;
    CPU_AND(&best, &vacant, &near);
    if (CPU_COUNT(&best) == 0 && !alone) best = vacant;
    if (CPU_COUNT(&best) == 0 || sched_setaffinity(0, sizeof(best), &best) != 0) return alone;
    sched_setaffinity(0, sizeof(allowed), &allowed);
    return true;
  }

 private:
  // A move costs some tens of microseconds.
  static constexpr Milliseconds kAttemptInterval{2};

  Time next_attempt_;
};

}  // namespace gradbus
