#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace gradbus::shm {

// An event counter in shared memory. A waiter calls Read(), checks its condition, then sleeps on
// the value it read; a notifier changes the condition, then calls Notify(). Garbage in it, or a
// sleeper that died, costs the notifier one futile system call and nothing more.
class Signal {
 public:
  uint32_t Read() const { return count_.load(std::memory_order_acquire); }

  void Notify() {
    // Orders this write of count_ before the read of sleepers_; Sleep() does the mirror image.
    count_.fetch_add(1, std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_seq_cst) != 0) WakeAll();
  }

  // Returns once the count differs from `seen`, at `deadline`, or for no reason.
  void Sleep(uint32_t seen, Time deadline);

 private:
  void WakeAll();

  std::atomic<uint32_t> count_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace gradbus::shm
