#pragma once

#include <sched.h>

#include "base/clock.h"

namespace gradbus {

// Keeps the event loop off its clients' cores while there is a core without any. Linux tends to
// wake a thread on the waker's core and is slow to part threads that yield to each other, so left
// alone each small operation would pay for the switches between daemon and trainer.
class CpuAffinity {
 public:
  // Returns whether the calling thread now has a core that is not among `taken`. It pins nothing.
  bool Avoid(const cpu_set_t& taken, Time now) {
    const int cpu = sched_getcpu();
    if (!CPU_ISSET(cpu, &taken)) return true;
    if (now < next_attempt_) return false;
    next_attempt_ = now + kAttemptInterval;

    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return false;
    cpu_set_t vacant;
    CPU_XOR(&vacant, &allowed, &taken);
    CPU_AND(&vacant, &vacant, &allowed);
    if (CPU_COUNT(&vacant) == 0 || sched_setaffinity(0, sizeof(vacant), &vacant) != 0) return false;
    sched_setaffinity(0, sizeof(allowed), &allowed);
    return true;
  }

 private:
  // A move costs some tens of microseconds.
  static constexpr Milliseconds kAttemptInterval{2};

  Time next_attempt_;
};

}  // namespace gradbus
