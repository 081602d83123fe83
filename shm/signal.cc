#include "shm/signal.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace gradbus::shm {

void Signal::Sleep(uint32_t seen, Time deadline) {
  const int64_t nanoseconds = std::chrono::nanoseconds(deadline.time_since_epoch()).count();
  const timespec until = {.tv_sec = nanoseconds / std::nano::den,
                          .tv_nsec = nanoseconds % std::nano::den};
  sleepers_.fetch_add(1, std::memory_order_seq_cst);
  // The bitset form takes an absolute time on CLOCK_MONOTONIC, which is steady_clock's.
  syscall(SYS_futex, &count_, FUTEX_WAIT_BITSET, seen, deadline == kNever ? nullptr : &until,
          nullptr, FUTEX_BITSET_MATCH_ANY);
  sleepers_.fetch_sub(1, std::memory_order_relaxed);
}

void Signal::WakeAll() { syscall(SYS_futex, &count_, FUTEX_WAKE, INT_MAX); }

}  // namespace gradbus::shm
