#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "daemon/queue/status.h"

namespace gradbus::queue {

struct Straggler {
  int rank = 0;
  uint32_t late_operations = 0;
  uint32_t operations = 0;     // How many were examined.
  Clock::duration lateness{};  // The median over the operations for which it was late.
  double share = 0;            // Its lateness as a fraction of the time that those operations span.
};

// Returns the ranks that keep a group waiting again and again. A rank is late for an operation if
// it comes a millisecond after half of the ranks. It straggles if it is late 8 times, in three
// quarters of the operations that anyone is late for, and for a tenth of the time. So one long
// pause makes no straggler, and neither do ranks that take turns at being last.
std::vector<Straggler> FindStragglers(std::span<const OpRecord> history);

}  // namespace gradbus::queue
